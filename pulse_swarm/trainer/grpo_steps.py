"""Local steps taken by the built-in GRPO learner."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from pulse_swarm.concurrency import Notice
from pulse_swarm.node.cores import CoreShare
from pulse_swarm.node.process import compute
from pulse_swarm.rl.grpo import GrpoLearner, RewardsMissing, StepFailed
from pulse_swarm.rl.rollouts import Group
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.trainer.interfaces import Step
from pulse_swarm.trainer.remote_groups import RemoteGroups

log = logging.getLogger(__name__)

MAX_FAILED_STEPS = 10
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 10.0


class GrpoSteps:
    def __init__(self, learner: GrpoLearner, metrics: Metrics) -> None:
        self._learner, self._metrics = learner, metrics
        self._cores = CoreShare()
        self._failures = 0
        self._unscored = Notice("the rewards are back")
        self._pause = SHORTEST_PAUSE_SECONDS
        self.taken = 0
        self.remote: RemoteGroups | None = None
        self.before_step: Callable[[], Awaitable[None]] | None = None

    @property
    def weights(self) -> Mapping[str, Tensor]:
        return self._learner.weights

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._learner.load(weights)

    def begin_round(self, lr: float) -> None:
        self._learner.set_lr(lr)

    async def take(self, give_up: Callable[[], bool]) -> Step | None:
        while True:
            if self.before_step:  # also between tries, since an amendment may replace a reward that fails
                await self.before_step()
            if (groups := await self.remote.collect(give_up) if self.remote else []) is None:
                return None
            try:
                step = await compute(self._learn, groups)
            except RewardsMissing as error:
                step = None
                await self._wait_for_rewards(error)
            if step or give_up():
                return step

    async def _wait_for_rewards(self, error: RewardsMissing) -> None:
        """A reward may call a service, and no volunteer should have to restart because that was down."""
        self._unscored.set(f"waiting, and trying again: {error}")
        await asyncio.sleep(self._pause)
        self._pause = min(LONGEST_PAUSE_SECONDS, 2 * self._pause)

    def _learn(self, groups: list[Group]) -> Step | None:
        self._cores.apply()
        try:
            stats = self._learner.step(groups)
        except RewardsMissing:
            raise
        except StepFailed as error:
            self._failures += 1
            if self._failures >= MAX_FAILED_STEPS:
                raise
            log.warning("%s", error)
            return None
        self.taken, self._failures = self.taken + 1, 0
        self._pause = SHORTEST_PAUSE_SECONDS
        self._unscored.set(None)
        self._metrics.stepped(stats)
        return Step(stats.reward, len(groups))

    async def hand_over(self) -> None:
        pass

    def save_optimizer(self, file: BinaryIO) -> None:
        self._learner.save_optimizer(file)

    def load_optimizer(self, path: Path) -> None:
        self._learner.load_optimizer(path)
