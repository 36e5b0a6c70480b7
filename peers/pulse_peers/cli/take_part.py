"""The volunteer's commands."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pulse_peers.cli import options as o

app = typer.Typer()
PANEL = "Take part"

Round = Annotated[int | None, typer.Option("--round", min=0, help="A sealed round, in place of the newest.")]
MaxGpuMemory = Annotated[str | None, typer.Option(metavar="SIZE", help="Cap on GPU memory: 20GB.")]


@app.command(rich_help_panel=PANEL)
def train(
    join: o.Join,
    home: o.HomeFolder = None,
    device: o.Device = None,
    seed: Annotated[
        int | None, typer.Option(help="Fixes this trainer's prompts; no two should share one.")
    ] = None,
    max_gpu_memory: MaxGpuMemory = None,
    outer_state: Annotated[
        Literal["device", "host", "disk"] | None,
        typer.Option(help="Where it lives. By default the first that fits."),
    ] = None,
    optimizer: Annotated[
        Literal["adamw", "adamw8bit"] | None, typer.Option(help="By default 8-bit on a GPU only.")
    ] = None,
    rollouts: Annotated[
        Literal["any", "local", "remote"],
        typer.Option(help="Whose samples to learn from: ours, or inference peers'."),
    ] = "any",
    listen: o.Listen = None,
    announce: o.Announce = None,
    upnp: o.Upnp = False,
    max_upload: o.MaxUpload = None,
    max_disk: o.MaxDisk = None,
    name: o.Name = "",
    metrics: o.MetricsFile = None,
    prometheus: o.Prometheus = None,
) -> None:
    """Join a run as a trainer."""
    network = o.network(listen, announce, upnp, max_upload, max_disk)
    config = o.peer_config(join, home, "trainer", network, o.reporting(name, metrics, prometheus))
    from pulse_peers.trainer import peer
    from pulse_peers.trainer.options import TrainerOptions
    from pulse_swarm.node import process

    limit = o.parse_bytes(max_gpu_memory, "--max-gpu-memory", "20GB")
    process.run(peer.train(config, TrainerOptions(device, seed, limit, outer_state, optimizer, rollouts)))


@app.command(rich_help_panel=PANEL)
def verify(
    join: o.Join,
    home: o.HomeFolder = None,
    device: o.Device = None,
    listen: o.Listen = None,
    announce: o.Announce = None,
    upnp: o.Upnp = False,
    max_upload: o.MaxUpload = None,
    max_disk: o.MaxDisk = None,
    name: o.Name = "",
    metrics: o.MetricsFile = None,
    prometheus: o.Prometheus = None,
) -> None:
    """Replay and attest each round, as one of the verifiers that the run names."""
    network = o.network(listen, announce, upnp, max_upload, max_disk)
    config = o.peer_config(join, home, "verifier", network, o.reporting(name, metrics, prometheus))
    from pulse_peers.trainer import peer
    from pulse_swarm.node import process

    process.run(peer.verify(config, device))


@app.command(rich_help_panel=PANEL)
def serve(
    join: o.Join,
    home: o.HomeFolder = None,
    device: o.Device = None,
    host: Annotated[str, typer.Option(help="Where the HTTP API listens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Its port; 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="PULSE_SWARM_API_KEY", help="Require this bearer token.")
    ] = None,
    round: Round = None,
    evaluate_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Score the held-out set every N rounds.")
    ] = None,
    rollouts: Annotated[
        bool, typer.Option("--rollouts", help="Also generate for the run's trainers.")
    ] = False,
    max_gpu_memory: MaxGpuMemory = None,
    listen: o.Listen = None,
    announce: o.Announce = None,
    upnp: o.Upnp = False,
    max_upload: o.MaxUpload = None,
    max_disk: o.MaxDisk = None,
    name: o.Name = "",
    metrics: o.MetricsFile = None,
    prometheus: o.Prometheus = None,
) -> None:
    """Serve the run's newest sealed model over an OpenAI-compatible API."""
    network = o.network(listen, announce, upnp, max_upload, max_disk)
    config = o.peer_config(join, home, "inference", network, o.reporting(name, metrics, prometheus))
    from pulse_peers.inference import serving
    from pulse_swarm.node import process

    limit = o.parse_bytes(max_gpu_memory, "--max-gpu-memory", "20GB")
    duties = serving.Duties(round, evaluate_every, rollouts)
    process.run(serving.serve(config, serving.Endpoint(host, port, api_key), duties, device, limit))


@app.command(rich_help_panel=PANEL)
def follow(
    join: o.Join,
    out: o.Out,
    on_update: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A shell command to run after each switch.")
    ] = None,
    home: o.HomeFolder = None,
    listen: o.Listen = None,
    announce: o.Announce = None,
    upnp: o.Upnp = False,
    max_upload: o.MaxUpload = None,
    max_disk: o.MaxDisk = None,
    name: o.Name = "",
    metrics: o.MetricsFile = None,
    prometheus: o.Prometheus = None,
) -> None:
    """Keep a Hugging Face folder at the newest sealed version."""
    network = o.network(listen, announce, upnp, max_upload, max_disk)
    config = o.peer_config(join, home, "follower", network, o.reporting(name, metrics, prometheus))
    from pulse_peers.inference import serving
    from pulse_swarm.node import process

    process.run(serving.follow(config, out, on_update))


@app.command(rich_help_panel=PANEL)
def export(
    join: Annotated[
        str,
        typer.Argument(metavar="JOIN", help="A join code or its file; or, offline, a run folder or home."),
    ],
    out: o.Out,
    round: Round = None,
    home: Annotated[
        Path | None, typer.Option(help="Join with this stopped peer's identity and payloads.")
    ] = None,
) -> None:
    """Write a sealed version as a Hugging Face folder."""
    import os

    from pulse_peers.organiser import exporting
    from pulse_swarm.node import process
    from pulse_swarm.node.config import PeerConfig, read_join
    from pulse_swarm.storage.home import Home, HomeInUse

    if os.path.isdir(join):
        try:
            print(exporting.export_from_home(Home(Path(join)), out, round))
            return
        except HomeInUse:
            if not Home(Path(join)).join_file.exists():
                raise HomeInUse(
                    f"a peer is running in {join}; stop it, or export with the join code"
                ) from None
    print(process.completed(exporting.export_from_swarm(PeerConfig(read_join(join), home), out, round)))


@app.command("id", rich_help_panel=PANEL)
def identify(home: Annotated[Path, typer.Option(help="The peer's home; it is made if need be.")]) -> None:
    """Print a home's peer id, for the organiser to name as a voter or verifier."""
    from pulse_swarm.protocol.identity import peer_name
    from pulse_swarm.storage.home import Home

    folder = Home(home)
    if not (folder.exists() and folder.key.exists()):
        with folder.locked():
            pass
    print(peer_name(folder.identity().id))
