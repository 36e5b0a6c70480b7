"""All that a trainer's round knows of what takes its local steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, Protocol

from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.rl.figures.learning import StepStats

__all__ = ["Learner", "StepFailed", "StepStats"]


class StepFailed(PulseError):
    """A step gave NaN or ran out of memory. Weights and optimizer are as they were before it."""


class Learner(Protocol):
    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The local weights `w`, by the run's names."""

    def load(self, theta: Mapping[str, Tensor]) -> None:
        """Set w = theta. The optimizer's state stays."""

    def set_lr(self, lr: float) -> None: ...

    def step(self) -> StepStats:
        """Take one local step, or raise StepFailed and change nothing."""

    def save_optimizer(self, file: BinaryIO) -> None: ...

    def load_optimizer(self, path: Path) -> None:
        """Raises PulseError, and changes nothing, if the file does not fit."""
