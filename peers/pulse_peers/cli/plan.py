"""`plan`."""

import json
import math
import re
from pathlib import Path
from typing import Annotated

import typer

from pulse_peers.cli import options as o
from pulse_swarm.errors import PulseError

app = typer.Typer()


def _count(text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,13}(?:\.\d+)?)([kmbt]?)", text.lower().replace(",", "").replace("_", ""))
    count = round(float(match[1]) * 1000 ** " kmbt".index(match[2] or " ")) if match else 0
    if count < 1000:
        raise PulseError(f"--parameters cannot be {text!r}; give 1k or more, like 135M or 1.5B")
    return count


def _positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and 1e-9 <= value <= 1e9):
        raise typer.BadParameter("give a number above 0")
    return value


@app.command(rich_help_panel=o.WATCH)
def plan(
    context: typer.Context,
    source: Annotated[
        str | None,
        typer.Argument(metavar="[CONFIG_OR_JOIN]", help="A .toml config or a run, to take the figures from."),
    ] = None,
    parameters: Annotated[str | None, typer.Option(metavar="N", help="The model's size: 135M, 1.5B.")] = None,
    trainers: Annotated[int | None, typer.Option(min=1, max=1024, help="How many train.")] = None,
    inference_peers: Annotated[
        int | None, typer.Option(min=0, max=10**6, help="How many take each patch.")
    ] = None,
    inner_steps: Annotated[
        int | None, typer.Option(min=1, max=4096, help="H: local steps in a round.")
    ] = None,
    step_seconds: Annotated[float | None, typer.Option(callback=_positive, help="One local step.")] = None,
    coding_seconds: Annotated[
        float | None, typer.Option(callback=_positive, help="A round's coding and applying, together.")
    ] = None,
    upload: Annotated[str | None, typer.Option(metavar="RATE", help="A volunteer's uplink: 20Mbit.")] = None,
    download: Annotated[str | None, typer.Option(metavar="RATE", help="A volunteer's downlink.")] = None,
    bootstrap_link: Annotated[
        str | None, typer.Option(metavar="RATE", help="The bootstrap's, each way.")
    ] = None,
    sent: Annotated[
        float | None, typer.Option(max=1, callback=_positive, help="The share of entries in a contribution.")
    ] = None,
    changed: Annotated[
        float | None,
        typer.Option(max=1, callback=_positive, help="The share of weights that a round changes."),
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """Predict a run's bytes, round time, disk and monthly traffic."""
    from pulse_peers.monitor.planning.report import make_plan, show
    from pulse_swarm.node.flags import parse_bytes

    parsed = {
        "parameters": _count(parameters),
        "upload": parse_bytes(upload, "--upload", "20Mbit"),
        "download": parse_bytes(download, "--download", "100Mbit"),
        "bootstrap_link": parse_bytes(bootstrap_link, "--bootstrap-link", "1Gbit"),
    }
    read = {}
    if source:
        from pulse_peers.monitor.planning.reading import from_config, from_run

        read = from_config(Path(source)) if source.lower().endswith(".toml") else from_run(source)
    given = {name: value for name, value in context.params.items() if name not in ("as_json", "source")}
    result = make_plan(given | parsed, read)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(result)
