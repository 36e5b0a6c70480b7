"""`serve` and `follow`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pulse_peers.cli import options as o
from pulse_swarm.errors import PulseError

if TYPE_CHECKING:
    from pulse_swarm.net.options import Options
    from pulse_swarm.telemetry.metrics import Metrics

app = typer.Typer()


@app.command(rich_help_panel=o.TAKE_PART)
@o.peer_options
def serve(
    join: o.Join,
    vllm_options: Annotated[
        list[str] | None, typer.Argument(metavar="[-- VLLM_OPTIONS]", help="Passed on to `vllm serve`.")
    ] = None,
    engine: Annotated[
        Literal["builtin", "vllm"], typer.Option(help="What runs the model. vLLM is installed separately.")
    ] = "builtin",
    home: o.HomeFolder = None,
    device: o.Device = None,
    host: Annotated[str, typer.Option(help="Where the HTTP API listens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Its port; 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="PULSE_SWARM_API_KEY", help="Require this bearer token.")
    ] = None,
    round: o.Round = None,
    evaluate_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Score the held-out set every N rounds.")
    ] = None,
    rollouts: Annotated[
        bool, typer.Option("--rollouts", help="Also generate for the run's trainers.")
    ] = False,
    max_gpu_memory: o.MaxGpuMemory = None,
    *,
    network: "Options",
    metrics: "Metrics",
) -> None:
    """Serve the run's newest sealed model over an OpenAI-compatible API."""
    from pulse_swarm.node.config import peer_config

    if engine == "builtin" and vllm_options:
        raise PulseError(f"{vllm_options[0]!r} would be passed on to vLLM; drop it, or add --engine vllm")
    if engine == "vllm" and (device or max_gpu_memory):
        raise PulseError(
            "vLLM takes neither --device nor --max-gpu-memory; "
            "set CUDA_VISIBLE_DEVICES, or end the command with `-- --gpu-memory-utilization 0.5`"
        )
    config = peer_config(join, home, "inference", network, metrics)
    from pulse_peers.inference import engines, serving
    from pulse_swarm.listening import Listener
    from pulse_swarm.models.driver import avoid_fragmentation
    from pulse_swarm.node import process
    from pulse_swarm.node.flags import parse_bytes

    if engine != "vllm":  # which manages its own memory
        avoid_fragmentation()
    limit = parse_bytes(max_gpu_memory, "--max-gpu-memory", "20GB")
    options = serving.ServeOptions(
        Listener(host, port, "--host or --port"), api_key, round, evaluate_every, rollouts
    )
    kind = engines.Vllm(vllm_options or [], rollouts) if engine == "vllm" else engines.BuiltIn(device, limit)
    process.run(serving.serve(config, options, kind))


@app.command(rich_help_panel=o.TAKE_PART)
@o.peer_options
def follow(
    join: o.Join,
    out: o.Out,
    on_update: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A shell command to run after each switch.")
    ] = None,
    home: o.HomeFolder = None,
    *,
    network: "Options",
    metrics: "Metrics",
) -> None:
    """Keep a Hugging Face folder at the newest sealed version."""
    from pulse_swarm.node.config import peer_config

    config = peer_config(join, home, "follower", network, metrics)
    from pulse_peers.inference import serving
    from pulse_swarm.node import process

    process.run(serving.follow(config, out, on_update))
