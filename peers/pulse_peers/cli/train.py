"""`train`, and the commands that act on a volunteer's trainer."""

import functools
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from pulse_peers.cli import options as o
from pulse_peers.cli.tracking import ReportDir, ReportTo
from pulse_swarm.rl.arrangement import Arrangement

if TYPE_CHECKING:
    from pulse_swarm.net.options import Options
    from pulse_swarm.telemetry.metrics import Metrics

app = typer.Typer()

TrainersHome = Annotated[
    Path | None, typer.Option("--home", help="The trainer's. With one, it can be left out.")
]
_leaving = functools.partial(typer.Option, rich_help_panel="Leaving it running")


def _remembering(command: o.Command) -> o.Command:
    """Fills in the join code, and the options that were given at an earlier start, from the trainer's home."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        from pulse_peers.client import homes
        from pulse_swarm.node.config import default_home, read_join

        context, join = given["context"], given["join"]
        if join is None:
            given["home"] = homes.the_home(given["home"]).path
            given["join"] = str(given["home"])
        home = given["home"] or default_home(read_join(join), "trainer")
        named = (key for key in homes.REMEMBERED if context.get_parameter_source(key).name != "DEFAULT")
        context.obj = ({} if given["forget_options"] else homes.recall(home)) | {
            key: given[key] for key in named
        }
        command(**given | context.obj)

    return wrapper


@app.command(rich_help_panel=o.TAKE_PART)
@_remembering
@o.peer_options
def train(
    context: typer.Context,
    join: Annotated[
        str | None, o.join_argument(help="A join code or its file. The home remembers it.")
    ] = None,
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
    hours: Annotated[
        str | None, _leaving(metavar="22:00-07:30", help="Train only then, by the local time.")
    ] = None,
    yield_gpu: Annotated[
        bool, _leaving("--yield-gpu", help="Pause while another program uses a GPU.")
    ] = False,
    wait: Annotated[
        bool | None,
        _leaving(
            "--wait/--no-wait", help="Wait for a run that is down or has ended. By default in a terminal."
        ),
    ] = None,
    install_service: Annotated[
        bool, _leaving("--install-service", help="Run in the background, as a systemd user service.")
    ] = False,
    forget_options: Annotated[
        bool, _leaving("--forget-options", help="Drop the name and options of earlier starts.")
    ] = False,
    *,
    network: "Options",
    metrics: "Metrics",
) -> None:
    """Join a run as a trainer."""
    from pulse_peers.client.breaks import Breaks, Hours
    from pulse_peers.client.display import is_terminal
    from pulse_swarm.models.driver import avoid_fragmentation
    from pulse_swarm.node.config import peer_config
    from pulse_swarm.telemetry.trackers import Trackers

    avoid_fragmentation()
    metrics.samples, metrics.trackers = samples, Trackers(report_to or (), report_dir)
    config = peer_config(str(join), home, "trainer", network, metrics)
    from pulse_peers.trainer import peer, several
    from pulse_swarm.node.flags import parse_bytes, split_devices

    assert config.home
    limit = parse_bytes(max_gpu_memory, "--max-gpu-memory", "20GB")
    breaks, waits = (
        Breaks(config.home, Hours.parse(hours) if hours else None, yield_gpu),
        is_terminal() if wait is None else wait,
    )
    choices = peer.TrainerOptions(
        breaks, device, seed, limit, outer_state, optimizer, rollouts, arrangement, waits, context.obj
    )
    if install_service:
        from pulse_peers.client import service

        print(service.install(config, context.obj))
    elif device and "," in device:
        several.train_on_each(config, choices, split_devices(device))
    elif peer.run(config, choices, is_terminal()):
        sys.stdout.flush()
        os.execv(sys.executable, [sys.executable, "-m", "pulse_peers", *sys.argv[1:]])


@app.command(rich_help_panel=o.TAKE_PART)
def pause(home: TrainersHome = None) -> None:
    """Have a running trainer save its work and give the machine back."""
    from pulse_peers.client import homes, pausing

    print(pausing.pause(homes.the_home(home)))


@app.command(rich_help_panel=o.TAKE_PART)
def resume(home: TrainersHome = None) -> None:
    """Have a paused trainer go on."""
    from pulse_peers.client import homes, pausing

    print(pausing.resume(homes.the_home(home)))


@app.command(rich_help_panel=o.TAKE_PART)
def remove_service(home: TrainersHome = None) -> None:
    """Stop and remove the service that `train --install-service` made."""
    from pulse_peers.client import homes, service

    print(service.remove(homes.the_home(home)))
