"""What a volunteer decides about a trainer. None leaves the choice to the trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pulse_swarm.rl.arrangement import Arrangement


@dataclass(frozen=True)
class TrainerOptions:
    device: str | None = None
    seed: int | None = None
    max_gpu_memory: int | None = None
    outer_state: Literal["device", "host", "disk"] | None = None
    optimizer: Literal["adamw", "adamw8bit"] | None = None
    rollouts: Literal["any", "local", "remote"] = "any"
    arrangement: Arrangement | None = None
    sharers: int = 1  # of the memory and disk that are free: this trainer, and those that start after it
    when_loaded: Callable[[], None] = lambda: None
