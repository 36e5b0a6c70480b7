"""`bootstrap`, `verify` and `id`: the peers that a run names."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_peers.cli import options as o
from pulse_swarm.errors import PulseError

if TYPE_CHECKING:
    from pulse_swarm.net.options import Options
    from pulse_swarm.telemetry.metrics import Metrics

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

    code = read_join(join) if join else None
    if code:
        _spare_foreign_join_file(folder, code.run)
    process.run(bootstrap(folder, code, network, metrics))


def _spare_foreign_join_file(folder: Path, run: bytes) -> None:
    """Only a bootstrap writes join.txt. For other peers it is the user's, and often lies in their --home."""
    from pulse_swarm.node.config import read_join
    from pulse_swarm.storage.home import Home

    home = Home(folder)
    if home.exists() or not home.join_file.exists():
        return
    with suppress(PulseError):
        if read_join(str(home.join_file)).run == run:
            return
    raise PulseError(
        f"a bootstrap would replace {home.join_file}, which is not this run's; name a new folder"
    )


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
    """Replay each round: as a verifier if the run names this peer, and else to audit its seals."""
    from pulse_swarm.node.config import peer_config

    config = peer_config(join, home, "verifier", network, metrics)
    from pulse_peers.verifier import verify
    from pulse_swarm.node import process

    process.run(verify(config, device))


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
