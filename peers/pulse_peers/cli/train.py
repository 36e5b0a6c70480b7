"""`train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pulse_peers.cli import options as o
from pulse_peers.cli.tracking import ReportDir, ReportTo
from pulse_swarm.rl.arrangement import Arrangement

if TYPE_CHECKING:
    from pulse_swarm.net.options import Options
    from pulse_swarm.telemetry.metrics import Metrics

app = typer.Typer()


@app.command(rich_help_panel=o.TAKE_PART)
@o.peer_options
def train(
    join: o.Join,
    home: o.HomeFolder = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="Such as cpu, cuda:1, or cuda:0,cuda:1 for a trainer on each. By default CUDA, if any."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Makes the prompts repeatable from a copy of this home.")
    ] = None,
    max_gpu_memory: o.MaxGpuMemory = None,
    arrangement: Annotated[
        Arrangement | None,
        typer.Option(help="How much of the training state leaves the GPU. By default the first that fits."),
    ] = None,
    outer_state: Annotated[
        Literal["device", "host", "disk"] | None,
        typer.Option(help="Where the exchange keeps its state. By default the first that fits."),
    ] = None,
    optimizer: Annotated[
        Literal["adamw", "adamw8bit"] | None, typer.Option(help="By default 8-bit on a GPU only.")
    ] = None,
    rollouts: Annotated[
        Literal["any", "local", "remote"],
        typer.Option(help="Whose samples to learn from: ours, or inference peers'."),
    ] = "any",
    samples: Annotated[
        Path | None,
        typer.Option(
            help="Append prompts, completions and rewards as JSON lines.", rich_help_panel="Reporting"
        ),
    ] = None,
    report_to: ReportTo = None,
    report_dir: ReportDir = Path("reports"),
    *,
    network: "Options",
    metrics: "Metrics",
) -> None:
    """Join a run as a trainer."""
    from pulse_swarm.models.driver import avoid_fragmentation
    from pulse_swarm.node.config import peer_config
    from pulse_swarm.telemetry.trackers import Trackers

    avoid_fragmentation()
    metrics.samples, metrics.trackers = samples, Trackers(report_to or (), report_dir)
    config = peer_config(join, home, "trainer", network, metrics)
    from pulse_peers.trainer import peer, several
    from pulse_swarm.node import process
    from pulse_swarm.node.flags import parse_bytes, split_devices

    limit = parse_bytes(max_gpu_memory, "--max-gpu-memory", "20GB")
    choices = peer.TrainerOptions(device, seed, limit, outer_state, optimizer, rollouts, arrangement)
    if device and "," in device:
        several.train_on_each(config, choices, split_devices(device))
    else:
        process.run(peer.train(config, choices))
