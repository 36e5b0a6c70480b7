"""Local steps taken by someone else's loop, on another thread.

The loop and the peer take turns with the weights: the loop has them from a grant until it hands them back.
"""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from pulse_swarm.node.trainer.parts import Step
from pulse_swarm.own_loop.masters import Masters


class Turns:
    """The loop keeps its own learning rate, and saves its own optimizer."""

    def __init__(self, masters: Masters, notify: Callable[[], None]) -> None:
        self._masters, self._notify = masters, notify
        self._handed_back = asyncio.Event()
        self.grants = self.taken = 0

    @property
    def weights(self) -> Mapping[str, Tensor]:
        return self._masters.weights

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._masters.load(weights)

    def begin_round(self, lr: float) -> None:
        self._masters.write_back()
        self._masters.synchronize()

    async def take(self, give_up: Callable[[], bool]) -> Step:
        self._handed_back.clear()
        self.grants += 1
        self._notify()
        await self._handed_back.wait()
        return Step()

    def hand_back(self) -> None:
        """For the peer's thread, once the loop has taken a step."""
        self.taken += 1
        self._handed_back.set()

    def save_optimizer(self, file: BinaryIO) -> None:
        file.write(b"none")

    def load_optimizer(self, path: Path) -> None:
        pass
