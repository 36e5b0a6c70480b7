"""`export`."""

from typing import Annotated

import typer

from pulse_peers.cli import options as o
from pulse_swarm.errors import PulseError

app = typer.Typer()


@app.command(rich_help_panel=o.TAKE_PART)
def export(
    join: Annotated[
        str,
        typer.Argument(metavar="JOIN", help="A join code or its file; or, offline, a run folder or home."),
    ],
    out: o.Out,
    round: o.Round = None,
    best: Annotated[bool, typer.Option("--best", help="The version with the best held-out score.")] = False,
    home: o.BorrowedHome = None,
) -> None:
    """Write a sealed version as a Hugging Face folder."""
    if best and round is not None:
        raise PulseError("--best and --round each choose a version; give one of them")
    from pulse_peers.organiser import exporting

    written = exporting.export(join, out, round, best, home)
    newer = f"; the newest sealed round is {written.newest}" if written.newest > written.round else ""
    print(f"wrote round {written.round} (digest {written.digest.hex()}) to {out}{newer}")
