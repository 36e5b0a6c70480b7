"""`doctor`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from pulse_peers.cli import options as o
from pulse_swarm.errors import PulseError

app = typer.Typer()


Role = Literal["trainer", "inference", "verifier", "bootstrap"]


@app.command(rich_help_panel=o.WATCH)
def doctor(
    join: Annotated[
        str | None, o.join_argument(help="Also check the way to this run, and the room for it.")
    ] = None,
    role: Annotated[Role, typer.Option(help="The peer that you mean to start.")] = "trainer",
    home: o.HomeFolder = None,
    device: o.Device = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="A port that you have opened for the peer.")
    ] = None,
) -> None:
    """Check that this machine can take part, and say what to do if not."""
    from pulse_peers.monitor.doctor.running import Doctor, PlannedPeer
    from pulse_swarm.node import process
    from pulse_swarm.node.config import default_home, read_join

    code = None if join is None else read_join(join)
    if code and not home:
        is_run_folder = role == "bootstrap" and join and os.path.isdir(join)
        home = Path(str(join)) if is_run_folder else default_home(code, role)
    peer = PlannedPeer(code, role, home, device, port)
    verdicts = process.completed(Doctor(peer).examine())
    if failures := verdicts["FAIL"]:
        raise PulseError(f"{failures} of the checks failed; each has its fix above")
