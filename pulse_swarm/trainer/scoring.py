"""A trainer's share of the held-out prompts, which it answers in a small part of its time."""

import logging
import math
import time
from collections.abc import Callable, Mapping

from torch import Tensor

from pulse_swarm.net.interfaces import Membership
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import RunTask
from pulse_swarm.protocol.held_out import share_of
from pulse_swarm.protocol.reports import FULL_MARK, MAX_HELD_OUT, HeldOutMarks
from pulse_swarm.rl.grpo import GrpoLearner, StepFailed
from pulse_swarm.telemetry.held_out import scorers
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.trainer.trainer import Trainer

log = logging.getLogger(__name__)

# Of a trainer's time. A run's last round is scored in any case, since there is nothing else to do.
MOST_TIME = 0.05
USUAL_TIME = 0.04  # which leaves some over, so that no trainer has to skip a round that the others score


class Scoring:
    """Each trainer scores every 2**k-th round, for the least k that it can afford. So a slower one's rounds are
    among a faster one's, with no word between them."""

    def __init__(
        self,
        swarm: Membership,
        trainer: Trainer,
        tasks: RunTask,
        learner: GrpoLearner,
        base: Callable[[], Mapping[str, Tensor]],
        metrics: Metrics,
    ) -> None:
        self._swarm, self._chain, self._trainer, self._tasks = swarm, swarm.chain, trainer, tasks
        self._learner, self._base, self._metrics = learner, base, metrics
        self._started, self._rounds, self._spent = time.monotonic(), 0, 0.0
        self._measured: tuple[int, float] | None = None  # the last share's prompts and seconds
        self._owes_base = True

    async def after_round(self) -> None:
        exchange, chain = self._trainer.exchange, self._chain
        self._rounds += 1
        is_last = chain.ended and exchange.round == chain.round
        self._owes_base = self._owes_base and not await self._score(0, chain.run.spec.model.digest, is_last)
        if not self._owes_base:
            await self._score(exchange.round, exchange.digest, is_last)

    def _seconds(self, prompts: int) -> float:
        """Sampling takes as long for a few prompts as for a batch."""
        settings = self._tasks.spec.settings
        known, seconds = self._measured or (
            settings.prompts_per_step * settings.group_size,
            self._trainer.step_seconds,
        )
        return seconds * max(1.0, prompts / known)

    def _can_afford(self, round: int, prompts: int) -> bool:
        elapsed, cost = time.monotonic() - self._started, self._seconds(prompts)
        rounds = cost / (USUAL_TIME * (elapsed - self._spent) / self._rounds)
        interval = 1 << math.ceil(math.log2(max(1.0, rounds)))
        return round % interval == 0 and self._spent + cost <= MOST_TIME * (elapsed + cost)

    async def _score(self, round: int, digest: bytes, regardless: bool) -> bool:
        """False if there was no time for it."""
        spec, ours = self._chain.spec_at(round), self._tasks.spec
        if (spec.settings.task, spec.task and spec.task.examples) != (
            ours.settings.task,
            ours.task and ours.task.examples,
        ):
            return True
        examples = (await compute(self._tasks.task.held_out))[:MAX_HELD_OUT]
        dealt = scorers(self._swarm.history, round)
        if not (share := [examples[n] for n in share_of(self._swarm.identity.id, dealt, len(examples))]):
            return bool(dealt)
        if not (regardless or self._can_afford(round, len(share))):
            return False
        started, exchange = time.monotonic(), self._trainer.exchange

        def answer() -> list[float]:
            weights = exchange.version_weights(round, digest) if round else self._base()
            return self._learner.marks_under(weights, share) if weights else []

        try:
            with self._metrics.activity.doing(f"answering {len(share)} held-out prompts for round {round}"):
                marks = await compute(answer)
        except StepFailed as error:
            log.warning("round %d is not scored: %s", round, error)
            marks = []
        self._measured = len(share), (seconds := time.monotonic() - started)
        self._spent += seconds
        if marks:
            sources = list(dict.fromkeys(example.source for example in share))
            report = HeldOutMarks(
                round=round,
                digest=digest,
                prompts=len(examples),
                marks=bytes(int(0.5 + FULL_MARK * min(1.0, max(0.0, mark))) for mark in marks),
                sources=tuple(sources),
                places=bytes(sources.index(example.source) for example in share),
            )
            self._metrics.scored(report, seconds)
        return True
