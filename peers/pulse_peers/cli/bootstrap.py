"""`bootstrap`, `verify` and `id`: the peers that a run names."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_peers.cli import options as o

if TYPE_CHECKING:
    from pulse_swarm.net.options import Options
    from pulse_swarm.node.metrics import Metrics

app = typer.Typer()


@app.command(rich_help_panel=o.ORGANISE)
@o.peer_options
def bootstrap(
    folder: o.RunFolder,
    join: Annotated[
        str | None, typer.Option(help="Be a further bootstrap of the run with this code.")
    ] = None,
    *,
    network: "Options",
    metrics: "Metrics",
) -> None:
    """Run the entry point of a run, and write RUN_DIR/join.txt."""
    from pulse_peers.bootstrap import bootstrap
    from pulse_swarm.node import process
    from pulse_swarm.node.config import read_join

    process.run(bootstrap(folder, read_join(join) if join else None, network, metrics))


@app.command(rich_help_panel=o.TAKE_PART)
@o.peer_options
def verify(
    join: o.Join,
    home: o.HomeFolder = None,
    device: o.Device = None,
    *,
    network: "Options",
    metrics: "Metrics",
) -> None:
    """Replay and attest each round, as one of the verifiers that the run names."""
    from pulse_swarm.node.config import peer_config

    config = peer_config(join, home, "verifier", network, metrics)
    from pulse_peers.trainer import peer
    from pulse_swarm.node import process

    process.run(peer.verify(config, device))


@app.command("id", rich_help_panel=o.TAKE_PART)
def identify(home: Annotated[Path, typer.Option(help="The peer's home; it is made if need be.")]) -> None:
    """Print a home's peer id, for the organiser to name as a voter or verifier."""
    from pulse_swarm.protocol.identity import peer_name
    from pulse_swarm.storage.home import Home

    folder = Home(home)
    if not (folder.exists() and folder.key.exists()):
        with folder.locked():
            pass
    print(peer_name(folder.identity().id))
