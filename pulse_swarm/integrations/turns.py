"""Local steps taken by someone else's loop, on another thread.

The loop and the peer take turns with the weights: the loop has them from a grant until it hands them back.
"""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, Literal

from torch import Tensor

from pulse_swarm.integrations.masters import Masters
from pulse_swarm.trainer.interfaces import Step


class Turns:
    """A trainer's `Steps`, each of which is one step of the loop. The loop keeps its own rate and optimizer."""

    def __init__(self, masters: Masters, notify: Callable[[], None]) -> None:
        self._masters, self._notify = masters, notify
        self._handed_back = asyncio.Event()
        self._step = Step()
        self.grants = self.taken = self._gathered_at = 0
        self.task: Literal["step", "gather"] = "step"  # what the newest grant is for
        self.touched = False  # whether the peer may have changed the weights since the loop's last turn

    @property
    def weights(self) -> Mapping[str, Tensor]:
        return self._masters.weights

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._masters.load(weights)
        self.touched = True

    def begin_round(self, lr: float) -> None:
        self.touched = True

    async def take(self, give_up: Callable[[], bool]) -> Step:
        await self._grant("step")
        return self._step

    async def hand_over(self) -> None:
        if self._masters.is_sharded and self.taken > self._gathered_at:
            await self._grant("gather")
            self._gathered_at = self.taken
        self.touched = True

    async def _grant(self, task: Literal["step", "gather"]) -> None:
        self._handed_back.clear()
        self.task = task
        self.grants += 1
        self._notify()
        await self._handed_back.wait()

    def hand_back(self, reward: float | None = None) -> None:
        """For the peer's thread, once the loop has done what the grant was for."""
        self.taken += self.task == "step"
        self._step = Step(reward)
        self._handed_back.set()

    def forget_ungathered(self) -> None:
        """Steps that are still in the shards are lost at a stop, so the next contribution must not claim them."""
        if self._masters.is_sharded:
            self.taken = self._gathered_at

    def save_optimizer(self, file: BinaryIO) -> None:
        file.write(b"none")

    def load_optimizer(self, path: Path) -> None:
        pass
