"""A trainer's round."""

import asyncio
import logging
import resource
import sys
import time
from dataclasses import dataclass, field
from statistics import fmean

from pulse_swarm.errors import PulseError
from pulse_swarm.loco import ErrorBuffer, NonFiniteError
from pulse_swarm.net.averager import SparseAverager
from pulse_swarm.net.swarm import Swarm
from pulse_swarm.node.cores import CoreShare
from pulse_swarm.node.metrics import Metrics
from pulse_swarm.node.process import compute
from pulse_swarm.node.trainer.outer_state import OuterState
from pulse_swarm.protocol.presence import Offer
from pulse_swarm.rl.learner import Learner, StepFailed, StepStats

log = logging.getLogger(__name__)

MAX_FAILED_STEPS = 10


@dataclass
class RoundTally:
    """One round's figures."""

    started: float = field(default_factory=time.monotonic)
    rewards: list[float] = field(default_factory=list)
    step_seconds: float = 0.0
    stepped_at: float = 0.0
    sent: float = 0.0
    size: int = 0
    remote_groups: int = 0


class Trainer:
    def __init__(
        self,
        swarm: Swarm,
        averager: SparseAverager,
        shared: OuterState,
        learner: Learner,
        metrics: Metrics,
    ) -> None:
        self._swarm, self._averager, self._metrics = swarm, averager, metrics
        self.shared, self.learner = shared, learner
        self.errors = ErrorBuffer(shared.replica)
        self._inner_steps = swarm.run.spec.settings.inner_steps
        self._cores = CoreShare()
        self._failures = 0
        self._stepped = 0  # steps in the learner's weights that are not in the error buffer yet
        self.carried = 0  # steps in the error buffer that no commit has counted
        self.offer: Offer | None = None

    async def run(self) -> None:
        """Train until the run ends."""
        chain, shared = self._swarm.chain, self.shared
        if self.offer:
            await self._exchange(self.offer)
        await shared.catch_up()
        while not chain.ended:
            round, work = shared.round + 1, RoundTally()
            self._metrics.start_round()
            if not self.carried:  # late work goes out first, or a slow trainer would always be late
                await self._take_steps(round, work)
            if chain.round >= round:
                await compute(self.carry)
            elif offer := await compute(self._contribute, round, work):
                await self._exchange(offer)
            else:
                await asyncio.sleep(1)
            await shared.catch_up()
            self._report(round, work)

    async def _take_steps(self, round: int, work: RoundTally) -> None:
        """Up to H steps from theta: at least one, and no more than fit before the deadline."""
        with self._metrics.phase("applying"):
            await compute(self._start_round, round)
        while self._stepped < self._inner_steps:
            started = time.monotonic()
            if self._stepped and started + work.step_seconds / self._stepped > self._averager.deadline(round):
                break
            with self._metrics.phase("steps"):
                if not await self._prepare_step(round):
                    break
                await self._step(work)
            work.step_seconds += time.monotonic() - started
        work.stepped_at = time.time()

    def _start_round(self, round: int) -> None:
        self.learner.load(self.shared.replica.theta)
        self.learner.set_lr(self._swarm.chain.lr(round))

    async def _prepare_step(self, round: int) -> bool:
        """Wait for what a step needs. False gives up the rest of the round's steps."""
        return True

    async def _step(self, work: RoundTally) -> None:
        """Try one step, and count it in `_stepped` if it was taken."""
        await compute(self._learn, work)

    def _learn(self, work: RoundTally) -> None:
        self._cores.apply()
        try:
            stats = self._take_step(work)
        except StepFailed as error:
            self._failures += 1
            if self._failures >= MAX_FAILED_STEPS:
                raise
            log.warning("%s", error)
        else:
            work.rewards.append(stats.reward)
            self._metrics.stepped(stats)
            self._stepped, self._failures = self._stepped + 1, 0

    def _take_step(self, work: RoundTally) -> StepStats:
        return self.learner.step()

    def carry(self) -> None:
        """Keep steps that missed their round, to be gated afresh against the next base."""
        steps, self._stepped = self._stepped, 0
        try:
            if steps:
                self.errors.absorb(self.learner.weights)
                self.carried += steps
        except NonFiniteError as error:
            log.warning("%s", error)

    def _contribute(self, round: int, work: RoundTally) -> Offer | None:
        store, settings = self._swarm.store, self.shared.settings(round)
        fresh, self._stepped = self._stepped, 0
        steps, local = min(self._inner_steps, fresh + self.carried), self.learner.weights if fresh else None
        try:
            store.require(0)
            with self._metrics.phase("coding"):
                ref, report = store.add(
                    lambda file: self.errors.contribute(file, round, steps, settings, local)
                )
        except (NonFiniteError, OSError) as error:
            log.warning("nothing is sent in round %d: %s", round, error)
            return None
        work.sent, work.size, self.carried = report.sent / report.total, ref.size, steps
        self.offer = Offer(round=round, payload=ref, full=fresh == self._inner_steps)
        return self.offer

    async def _exchange(self, offer: Offer) -> None:
        """Only the round's certificate says whether the offer counted; until then it stays out of the buffer."""
        self._swarm.update(state="ready")
        with self._metrics.phase("waiting"):
            await self._averager.offer(offer)
            commit = await self._averager.commit(offer.round)
        counted = any(entry.payload == offer.payload for entry in commit.entries)
        await compute(self._settle, offer, counted)

    def _settle(self, offer: Offer, counted: bool) -> None:
        self.offer = None
        if counted:
            self.carried = 0
        elif self._swarm.store.verify(offer.payload):
            log.info("round %d closed without our contribution, which goes into the next", offer.round)
            try:
                self.errors.refund(self._swarm.store.path(offer.payload))
            except PulseError as error:
                log.warning("%s", error)

    def _report(self, round: int, work: RoundTally) -> None:
        reward = fmean(work.rewards) if work.rewards else None
        seconds = time.monotonic() - work.started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self._metrics.write(
            "trained",
            round=round,
            steps=len(work.rewards),
            reward=reward,
            remote_groups=work.remote_groups,
            sent=work.sent,
            contribution_bytes=work.size,
            seconds=seconds,
            step_seconds=work.step_seconds,
            stepped_at=work.stepped_at,
            peak_memory_bytes=peak,
        )
        if reward is not None:
            log.info(
                "round %d: reward %.2f, sent %.1f%% of entries in %.2f MB, %.1f s, digest %s",
                *(
                    round,
                    reward,
                    100 * work.sent,
                    work.size / 1e6,
                    seconds,
                    self.shared.replica.digest.hex()[:8],
                ),
            )
