"""`keep` and `recover`: guarding a run against accidents."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_peers.cli import options as o

if TYPE_CHECKING:
    from pulse_swarm.net.options import Options

app = typer.Typer()


@app.command(rich_help_panel=o.ORGANISE)
def keep(
    folder: o.RunFolder,
    every: Annotated[
        int | None, typer.Option(min=0, max=2**31, metavar="N", help="Keep every Nth round; 0 stops that.")
    ] = None,
    pin: Annotated[list[int] | None, typer.Option(min=1, max=2**31, help="Keep this round for good.")] = None,
    unpin: Annotated[list[int] | None, typer.Option(help="Let a pinned round go.")] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Disk for kept versions on each server: 50GB, or 0.")
    ] = None,
) -> None:
    """Choose which old versions the run keeps, and list them."""
    from pulse_peers.monitor.watching.kept import describe_kept
    from pulse_peers.organiser.owner import Owner
    from pulse_swarm.node import process
    from pulse_swarm.node.flags import parse_bytes

    size = 0 if budget == "0" else parse_bytes(budget, "--budget", "50GB")
    status = process.completed(Owner(folder).keep(every, pin or [], unpin or [], size))
    print(*describe_kept(status), sep="\n")


@app.command(rich_help_panel=o.ORGANISE)
@o.grouped(network=o.network)
def recover(
    folder: Annotated[
        Path, typer.Argument(metavar="RUN_DIR", help="The voter's folder, or its unpacked backup.")
    ],
    member: Annotated[
        Path | None,
        typer.Option("--from", metavar="HOME", help="Any member's home. After a fork, its history is kept."),
    ] = None,
    wait: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="At most, for peers with a newer log to come.")
    ] = 30.0,
    accept_loss: Annotated[
        bool,
        typer.Option(
            "--accept-loss", help="Go on even though something is lost; without this, it says what."
        ),
    ] = False,
    *,
    network: "Options",
) -> None:
    """Rebuild a lone voter that is lost, or one that has stopped at a fork."""
    from pulse_peers.organiser.recovery import recover
    from pulse_swarm.node import process

    print(process.completed(recover(folder, member, wait, accept_loss, network)))
