"""The commands that look at a run or a machine, and change nothing."""

import json
import math
import os
import re
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from pulse_peers.cli import options as o
from pulse_swarm.errors import PulseError

app = typer.Typer()
PANEL = "Watch and plan"

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Role(StrEnum):
    trainer = "trainer"
    inference = "inference"
    bootstrap = "bootstrap"


@app.command(rich_help_panel=PANEL)
def status(
    join: o.Join,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it current until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a run's rounds, voters and peers."""
    from pulse_peers.monitor.watching import table
    from pulse_swarm.node import process
    from pulse_swarm.node.config import PeerConfig, read_join

    config = PeerConfig(read_join(join), None)
    if watch:
        process.run(table.watch(config, as_json))
    else:
        process.completed(table.show(config, as_json))


@app.command(rich_help_panel=PANEL)
def dashboard(
    join: o.Join,
    host: Annotated[str, typer.Option(help="Where the page listens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Its port; 0 takes a free one.")] = 8080,
) -> None:
    """Show a run as a live web page."""
    from pulse_peers.monitor.watching.dashboard import serve_dashboard
    from pulse_swarm.node import process
    from pulse_swarm.node.config import PeerConfig, read_join
    from pulse_swarm.node.listening import Listener, is_loopback, url_of

    config = PeerConfig(read_join(join), None)
    with Listener(host, port, "--host or --port").bind() as listening:
        print(f"The dashboard is at {url_of(listening)}", flush=True)
        if not is_loopback(listening.getsockname()[0]):
            print("It has no password: anyone who can reach that port sees the run.", flush=True)
        process.run(serve_dashboard(config, listening))


@app.command(rich_help_panel=PANEL)
def observe(join: o.Join) -> None:
    """Print each commit and seal, checked by a light peer on py-libp2p."""
    from pulse_swarm.node.config import read_join

    code = read_join(join)
    if not find_spec("libp2p"):
        raise PulseError(
            "observe needs py-libp2p; install the observer extra, as `scripts/setup observer` does"
        )
    from pulse_peers.monitor.observer.node import observe

    observe(code)


@app.command(rich_help_panel=PANEL)
def doctor(
    join: Annotated[
        str | None,
        typer.Argument(metavar="[JOIN]", help="Also check the way to this run, and the room for it."),
    ] = None,
    role: Annotated[Role, typer.Option(help="The peer that you mean to start.")] = Role.trainer,
    home: o.HomeFolder = None,
    device: o.Device = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="A port that you have opened for the peer.")
    ] = None,
) -> None:
    """Check that this machine can take part, and say what to do if not."""
    from pulse_peers.monitor.doctor.running import Doctor, Patient
    from pulse_swarm.node import process
    from pulse_swarm.node.config import default_home, read_join

    code = None if join is None else read_join(join)
    if code and not home:
        is_run_folder = role.value == "bootstrap" and join and os.path.isdir(join)
        home = Path(str(join)) if is_run_folder else default_home(code, role.value)
    patient = Patient(code, role.value, home, device, port)
    verdicts = process.completed(Doctor(patient).examine())
    if failures := verdicts["FAIL"]:
        raise PulseError(f"{failures} of the checks failed; each has its fix above")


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


@app.command(rich_help_panel=PANEL)
def plan(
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
    as_json: AsJson = False,
) -> None:
    """Predict a run's bytes, round time, disk and monthly traffic."""
    from pulse_peers.monitor.planning.report import make_plan, show

    result = make_plan(
        {
            "parameters": _count(parameters),
            "trainers": trainers,
            "inference_peers": inference_peers,
            "inner_steps": inner_steps,
            "step_seconds": step_seconds,
            "coding_seconds": coding_seconds,
            "upload": o.parse_bytes(upload, "--upload", "20Mbit"),
            "download": o.parse_bytes(download, "--download", "100Mbit"),
            "bootstrap_link": o.parse_bytes(bootstrap_link, "--bootstrap-link", "1Gbit"),
            "sent": sent,
            "changed": changed,
        }
    )
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(result)
