"""The organiser's commands."""

import shutil
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from pulse_peers.cli import options as o
from pulse_swarm.errors import PulseError

app = typer.Typer()
PANEL = "Organise a run"

Voters = Annotated[
    str | None,
    typer.Option(metavar="ID,...", help="1, 3 or 5 peer ids; `bootstrap` is the run folder's own."),
]
Verifiers = Annotated[str | None, typer.Option(metavar="ID,...", help="Peers that alone seal.")]
Rate = Annotated[float | None, typer.Option("--lr", help="The learning rate.")]
Rounds = Annotated[int | None, typer.Option(help="The last round; 0 means no end.")]


class Grant(StrEnum):
    trainer = "trainer"
    inference = "inference"


def _split(names: str | None) -> list[str] | None:
    return None if names is None else names.replace(",", " ").split()


@app.command(rich_help_panel=PANEL)
def init(
    folder: o.RunFolder,
    config: Annotated[Path | None, typer.Option(help="A run.toml; the flags below override it.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A Hugging Face model name, a folder, or a safetensors file.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            help="A JSONL, CSV or Parquet file, a dataset, gym:NAME or external. By default the demo's."
        ),
    ] = None,
    reward: Annotated[
        str | None, typer.Option(help="exact, numeric, math, gym, or an installed one.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The longest completion; 256 by default.")
    ] = None,
    inner_steps: Annotated[int | None, typer.Option(help="H: local steps in a round.")] = None,
    lr: Rate = None,
    rounds: Rounds = None,
    exchange: Annotated[str | None, typer.Option(help="pulse, pulse-fp32, dense or publish.")] = None,
    voters: Voters = None,
    verifiers: Verifiers = None,
) -> None:
    """Found a run: pin its model and sign its settings."""
    from rich.filesize import decimal

    from pulse_peers.organiser.config import load_config
    from pulse_peers.organiser.founding import disk_needed, found_run

    given = {"model": model, "task": task, "inner_steps": inner_steps, "lr": lr, "rounds": rounds}
    chosen = {"exchange": exchange, "voters": _split(voters), "verifiers": _split(verifiers)}
    scored = {"rewards": None if reward is None else [{"name": reward}], "max_new_tokens": max_new_tokens}
    run = found_run(folder, load_config(config, given | chosen | scored))
    pinned, free = run.spec.model, shutil.disk_usage(folder).free
    print(f"Founded run {run.id.hex()[:12]} on {pinned.name} ({pinned.parameters:,} parameters).")
    print(f"Each voter needs about {decimal(disk_needed(run))} of disk; {decimal(free)} is free here.")
    print(f"Back up {folder / 'owner.key'}: only it can invite to the run or amend it.")
    print(f"Next: pulse-swarm bootstrap {folder}")


@app.command(rich_help_panel=PANEL)
def bootstrap(
    folder: o.RunFolder,
    join: Annotated[
        str | None, typer.Option(help="Be a further bootstrap of the run with this code.")
    ] = None,
    listen: o.Listen = None,
    announce: o.Announce = None,
    upnp: o.Upnp = False,
    max_upload: o.MaxUpload = None,
    max_disk: o.MaxDisk = None,
    name: o.Name = "",
    metrics: o.MetricsFile = None,
    prometheus: o.Prometheus = None,
) -> None:
    """Run the entry point of a run, and write RUN_DIR/join.txt."""
    from pulse_peers.bootstrap import bootstrap
    from pulse_swarm.node import process
    from pulse_swarm.node.config import read_join

    options = o.network(listen, announce, upnp, max_upload, max_disk)
    reporting = o.reporting(name, metrics, prometheus)
    process.run(bootstrap(folder, read_join(join) if join else None, options, reporting))


@app.command(rich_help_panel=PANEL)
def invite(
    folder: o.RunFolder,
    role: Annotated[Grant, typer.Option(help="A trainer may also host inference.")] = Grant.trainer,
    uses: Annotated[
        int, typer.Option(min=0, max=2**31, help="Peers that it admits; 0 means any number.")
    ] = 1,
) -> None:
    """Print a new join code."""
    from pulse_peers.organiser.owner import Owner

    print(Owner(folder).invite("trainer" if role is Grant.trainer else "inference", uses).encode())


@app.command(rich_help_panel=PANEL)
def revoke(
    folder: o.RunFolder,
    target: Annotated[
        str, typer.Argument(metavar="JOIN_OR_PEER", help="A join code, its file, or a peer id.")
    ],
) -> None:
    """Stop a join code from admitting more peers, or remove a peer."""
    from pulse_peers.organiser.owner import Owner

    _amend(folder, revoke=Owner(folder).key_of(target))


@app.command(rich_help_panel=PANEL)
def amend(
    folder: o.RunFolder,
    voters: Voters = None,
    verifiers: Verifiers = None,
    lr: Rate = None,
    rounds: Rounds = None,
    end: Annotated[bool, typer.Option("--end", help="End the run at the next commit.")] = False,
) -> None:
    """Change the voters, the verifiers, the learning rate or the end of a run."""
    from pulse_peers.organiser.config import load_config, parse_verifiers, parse_voters
    from pulse_peers.organiser.owner import Owner

    if (voters, verifiers, lr, rounds, end) == (None, None, None, None, False) or (
        end and rounds is not None
    ):
        raise PulseError("say what to change: --voters, --verifiers, --lr, and either --rounds or --end")
    if _split(verifiers) == []:
        raise PulseError("--verifiers names no peer; give one or more peer ids")
    checked = load_config(None, {"lr": lr, "rounds": rounds, "verifiers": _split(verifiers)})
    sealers = parse_verifiers(checked.verifiers) or None
    names = _split(voters)
    seats = None if names is None else parse_voters(names, Owner(folder).home.identity().id)
    _amend(folder, voters=seats, verifiers=sealers, lr=lr, rounds=1 if end else rounds)


def _amend(folder: Path, **changes: Any) -> None:
    from pulse_peers.organiser.owner import Owner
    from pulse_swarm.node import process

    round = process.run(Owner(folder).amend(**changes))
    if round is None:
        raise PulseError(
            "stopped before a commit carried the change; it may yet take effect, so check `status`"
        )
    print(f"In effect after round {round}.")
