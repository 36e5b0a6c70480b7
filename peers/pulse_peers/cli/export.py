"""`export`."""

import os
from pathlib import Path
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
    home: Annotated[
        Path | None, typer.Option(help="Join with this stopped peer's identity and payloads.")
    ] = None,
) -> None:
    """Write a sealed version as a Hugging Face folder."""
    if best and round is not None:
        raise PulseError("--best and --round each choose a version; give one of them")
    from pulse_peers.organiser import exporting
    from pulse_swarm.node import process
    from pulse_swarm.node.config import PeerConfig, read_join_to_look
    from pulse_swarm.storage.home import Home, HomeInUse

    if os.path.isdir(join):
        try:
            print(exporting.export_from_home(Home(Path(join)), out, round, best))
            return
        except HomeInUse:
            if not Home(Path(join)).join_file.exists():
                raise HomeInUse(
                    f"a peer is running in {join}; stop it, or export with the join code"
                ) from None
    print(
        process.completed(
            exporting.export_from_swarm(PeerConfig(read_join_to_look(join), home), out, round, best)
        )
    )
