"""A trainer whose local steps are taken by someone else's loop, on another thread.

The two take turns with the weights: the loop has them from a grant until it hands them back.
"""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NoReturn

from torch import Tensor

from pulse_swarm.net.averager import SparseAverager
from pulse_swarm.net.swarm import Swarm
from pulse_swarm.node.metrics import Metrics
from pulse_swarm.node.process import compute
from pulse_swarm.node.trainer.outer_state import OuterState
from pulse_swarm.node.trainer.trainer import RoundTally, Trainer
from pulse_swarm.own_loop.masters import Masters


class _LoopsWeights:
    """The loop keeps its own learning rate and saves its own optimizer."""

    def __init__(self, masters: Masters) -> None:
        self.weights = masters.weights
        self._masters = masters

    def load(self, theta: Mapping[str, Tensor]) -> None:
        self._masters.load(theta)

    def step(self) -> NoReturn:
        raise AssertionError("the loop takes the steps")

    def set_lr(self, lr: float) -> None:
        pass

    def save_optimizer(self, file: BinaryIO) -> None:
        file.write(b"none")

    def load_optimizer(self, path: Path) -> None:
        pass


class TurnTaker(Trainer):
    def __init__(
        self,
        swarm: Swarm,
        averager: SparseAverager,
        shared: OuterState,
        masters: Masters,
        metrics: Metrics,
        notify: Callable[[], None],
    ) -> None:
        super().__init__(swarm, averager, shared, _LoopsWeights(masters), metrics)
        self._notify = notify
        self._handed_back = asyncio.Event()
        self.grants = 0
        self.ended = False

    async def run(self) -> None:
        await super().run()
        await compute(self.learner.load, self.shared.replica.theta)
        self.ended = True
        self._notify()

    async def _step(self, work: RoundTally) -> None:
        self._handed_back.clear()
        self.grants += 1
        self._notify()
        await self._handed_back.wait()

    def hand_back(self) -> None:
        """For the peer's thread, once the loop has taken a step."""
        self._stepped += 1
        self._handed_back.set()
