"""A trainer's round."""

import asyncio
import logging
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from statistics import fmean

from pulse_swarm.net.interfaces import Averager
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.rate_scale import RateScale
from pulse_swarm.protocol.records import Commit
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.trainer.interfaces import Exchange, Step, Steps
from pulse_swarm.trainer.outbox import Outbox

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0


@dataclass
class RoundTotals:
    started: float = field(default_factory=time.monotonic)
    steps: list[Step] = field(default_factory=list)
    step_seconds: float = 0.0
    stepped_at: float = 0.0
    sent: float = 0.0
    size: int = 0


class Trainer:
    def __init__(self, averager: Averager, steps: Steps, exchange: Exchange, metrics: Metrics) -> None:
        self._averager, self._chain, self._metrics = averager, averager.history.chain, metrics
        self.steps, self.exchange = steps, exchange
        self.outbox = Outbox(self._chain, averager.store, steps, exchange)
        self._totals = RoundTotals()
        self.rate_scale = RateScale()
        self.step_seconds = 0.0  # the mean of the last round that took any
        self.after_round: Callable[[], Awaitable[None]] | None = None

    async def run(self) -> None:
        """Train until the run ends."""
        averager, outbox, exchange = self._averager, self.outbox, self.exchange
        if outbox.offer:  # from before a stop
            await compute(outbox.settle, await averager.agree(outbox.offer))
        await self._advance()
        while not (self._chain.ended and exchange.round == self._chain.round):
            round = exchange.round + 1
            await self._take_steps(round)
            offer = await self._contribute(round)
            if commit := await self._stepping_through(asyncio.create_task(self._agree(offer))):
                await compute(outbox.settle, commit)
            await self._advance()
            self._report(round)
            if self.after_round:
                await self.after_round()

    async def _take_steps(self, round: int) -> None:
        """Up to H steps in all: at least one, and no more than leave time to code them by the deadline."""
        outbox = self.outbox
        self._totals = RoundTotals()
        self._metrics.start_round()
        scale = self._averager.history.rate_scale(round)
        if scale.guard < self.rate_scale.guard:
            log.warning("round %d: %s", round, scale.describe_guard())
        self.rate_scale = scale
        with self._metrics.phase("applying"):
            await compute(outbox.begin_round, self._chain.lr(round) * scale.factor)

        def out_of_time() -> bool:
            done_at = time.monotonic() + self.step_seconds + outbox.coding_seconds
            return bool(outbox.fresh) and done_at > self._averager.deadline(round)

        def give_up() -> bool:
            return out_of_time() or self._chain.round >= round

        while outbox.wants_steps and not self._chain.ended and not out_of_time():
            if not await self._step(give_up):
                break
        await self.steps.hand_over()
        self._totals.stepped_at = time.time()

    async def _contribute(self, round: int) -> Offer | None:
        if self._chain.round >= round:
            await compute(self.outbox.keep)
            return None
        with self._metrics.phase("coding"):
            made = await compute(self.outbox.contribute, round)
        if made is None:
            await asyncio.sleep(RETRY_SECONDS)
            return None
        offer, report = made
        self._totals.sent, self._totals.size = report.sent / report.total, offer.payload.size
        return offer

    async def _agree(self, offer: Offer | None) -> Commit | None:
        commit = await self._averager.agree(offer) if offer else None
        await self.exchange.fetch()
        return commit

    async def _stepping_through(self, waiting: asyncio.Task[Commit | None]) -> Commit | None:
        """Where the exchange allows it, the next round's steps fill the wait, unless this round is the last."""

        def give_up() -> bool:
            return waiting.done() or 0 < self._chain.last_round <= self.exchange.round + 1

        try:
            while self.outbox.can_step_ahead and not give_up():
                await self._step(give_up)
            await self.steps.hand_over()
            with self._metrics.phase("waiting"):
                return await waiting
        finally:
            waiting.cancel()

    async def _step(self, give_up: Callable[[], bool]) -> bool:
        totals, started = self._totals, time.monotonic()
        inner_steps, number = self._chain.run.spec.settings.inner_steps, self.outbox.fresh + 1
        with self._metrics.phase("steps", f"step {number}" + f" of {inner_steps}" * (number <= inner_steps)):
            step = await self.steps.take(give_up)
        if step is not None:
            totals.steps.append(step)
            self._metrics.activity.steps += 1
            self.outbox.note_reward(step.reward)
            totals.step_seconds += time.monotonic() - started
            self.step_seconds = totals.step_seconds / len(totals.steps)
        return step is not None

    async def _advance(self) -> None:
        self._averager.attest(await self.exchange.advance())
        await compute(self.outbox.drop_outdated)
        self._averager.announce("ready", self.exchange.round, self.exchange.digest)

    def _report(self, round: int) -> None:
        totals = self._totals
        rewards = [step.reward for step in totals.steps if step.reward is not None]
        reward, seconds = fmean(rewards) if rewards else None, time.monotonic() - totals.started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self._metrics.write(
            "trained",
            round=round,
            steps=len(totals.steps),
            reward=reward,
            lr=self._chain.lr(round) * self.rate_scale.factor,
            remote_groups=sum(step.remote_groups for step in totals.steps),
            sent=totals.sent,
            contribution_bytes=totals.size,
            seconds=seconds,
            step_seconds=totals.step_seconds,
            stepped_at=totals.stepped_at,
            peak_memory_bytes=peak,
        )
        if reward is not None:
            log.info(
                "round %d: reward %.2f, sent %.1f%% of entries in %.2f MB, %.1f s, digest %s",
                *(
                    round,
                    reward,
                    100 * totals.sent,
                    totals.size / 1e6,
                    seconds,
                    self.exchange.digest.hex()[:8],
                ),
            )
