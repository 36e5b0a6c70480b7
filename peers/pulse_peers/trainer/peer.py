"""Joining as a trainer. The run is reached first, since transformers takes long to import."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Literal

from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import RunTask, refuse_external, refuse_publishing
from pulse_swarm.rl.arrangement import Arrangement
from pulse_swarm.trainer.stop_record import parked_payloads


@dataclass(frozen=True)
class TrainerOptions:
    """What a volunteer decides about a trainer. None leaves the choice to the trainer."""

    device: str | None = None
    seed: int | None = None
    max_gpu_memory: int | None = None
    outer_state: Literal["device", "host", "disk"] | None = None
    optimizer: Literal["adamw", "adamw8bit"] | None = None
    rollouts: Literal["any", "local", "remote"] = "any"
    arrangement: Arrangement | None = None
    sharers: int = 1  # the trainers that share the free memory and disk: this one, and those yet to start
    when_loaded: Callable[[], None] = lambda: None


async def train(config: PeerConfig, choices: TrainerOptions) -> None:
    async with config.join("trainer") as swarm:
        swarm.store.in_use.append(lambda: parked_payloads(swarm.home))
        refuse_publishing(swarm.run.spec, "train")
        refuse_external(swarm.run.spec, "join with the organiser's training script")
        tasks = await RunTask.fetch(swarm)
        await compute(import_module, "pulse_peers.trainer.lifetime")
        from pulse_peers.trainer import lifetime

        await lifetime.train(swarm, config, tasks, choices)
