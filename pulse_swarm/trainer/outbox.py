"""Keeps track of a trainer's steps, from when they are taken until a commit counts them."""

import logging
import math
import time
from statistics import fmean

from pulse_swarm.concurrency import Notice
from pulse_swarm.loco import NonFiniteError
from pulse_swarm.loco.error_buffer import ContributionReport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.rate_scale import MAX_MEAN_REWARD
from pulse_swarm.protocol.records import Commit
from pulse_swarm.storage.payloads import Store
from pulse_swarm.trainer.interfaces import Exchange, Steps
from pulse_swarm.trainer.stop_record import StopRecord

log = logging.getLogger(__name__)

MAX_AGE_ROUNDS = 32  # older work was done for weights that the run has long left
CODING_SECONDS_PER_PARAMETER = 3e-8  # a slow machine's, until this one has coded a contribution


class Outbox:
    """A step is *fresh* until it is offered or misses its round, and then *carried* until a commit counts it.

    Methods run on the compute thread, between steps.
    """

    def __init__(self, chain: Chain, store: Store, steps: Steps, exchange: Exchange) -> None:
        self._chain, self._store, self._steps, self._exchange = chain, store, steps, exchange
        spec = chain.run.spec
        self._followed = exchange.round  # up to which rollbacks have been heeded
        self._inner_steps = spec.settings.inner_steps
        self._accounted = 0  # of the steps taken, those that are no longer fresh
        self._since = 0  # the round of the weights from which the oldest unsent step was taken
        self._trouble = Notice("contributions can be stored again")
        self._rewards: list[float] = []  # of the steps since the last offer
        self.carried = 0
        self.offer: Offer | None = None
        self.coding_seconds = CODING_SECONDS_PER_PARAMETER * spec.model.parameters

    @property
    def fresh(self) -> int:
        return self._steps.taken - self._accounted

    @property
    def _is_late(self) -> bool:
        """Late work goes out before any more is done, or a slow trainer would always be late."""
        return self.carried > 0 and self.offer is None

    @property
    def wants_steps(self) -> bool:
        return not self._is_late and self.fresh < self._inner_steps

    @property
    def can_step_ahead(self) -> bool:
        return self._exchange.overlaps and self.offer is not None and self.fresh < self._exchange.most_steps

    def note_reward(self, reward: float | None) -> None:
        if reward is not None and math.isfinite(reward):
            self._rewards.append(max(-MAX_MEAN_REWARD, min(MAX_MEAN_REWARD, float(reward))))

    def drop_outdated(self) -> None:
        """Forget work that was for weights which the run has given up, or for a very different learning rate."""
        before, self._followed = self._followed, self._exchange.round
        if before < self._chain.rolled_back <= self._followed or self._exchange.is_stale:
            self.drop()

    def begin_round(self, lr: float) -> None:
        age = self._exchange.round - self._since
        if (self.fresh or self.carried) and age > MAX_AGE_ROUNDS:
            log.warning("dropping %d steps that are %d rounds old", self.fresh + self.carried, age)
            self.drop()
        if not self.fresh and not self.carried:
            self._since = self._exchange.round
        self._exchange.begin_round()
        self._steps.begin_round(lr)

    def drop(self) -> None:
        self._exchange.drop()
        self._take_fresh()
        self.carried, self._rewards = 0, []

    def contribute(self, round: int) -> tuple[Offer, ContributionReport] | None:
        fresh, started = self.fresh, time.monotonic()
        steps = min(self._exchange.most_steps, fresh + self.carried)
        if not steps:
            return None
        reports: list[ContributionReport] = []
        try:
            self._store.require(0)
            payload, _ = self._store.add(
                lambda file: reports.append(self._exchange.contribute(file, round, steps, fresh > 0))
            )
        except NonFiniteError as error:
            log.warning("nothing is sent in round %d: %s", round, error)
            if self._exchange.overlaps:  # all unsent work was in the spoilt weights, carried steps included
                self.drop()
            self._take_fresh()
            return None
        except OSError as error:
            if reports:  # the exchange has parted with what the lost file held
                log.warning("the contribution was lost as it was stored, and its steps with it: %s", error)
                self.drop()
                return None
            self._trouble.set(f"the contribution cannot be stored, so its steps wait: {error}")
            self.keep()
            return None
        self._trouble.set(None)
        self._take_fresh()
        self.carried, self.coding_seconds = steps, time.monotonic() - started
        reward, self._rewards = fmean(self._rewards) if self._rewards else None, []
        self.offer = Offer(round=round, payload=payload, full=fresh >= self._inner_steps, reward=reward)
        return self.offer, reports[0]

    def keep(self) -> None:
        """Carry the fresh steps, which make no offer in this round."""
        try:
            if steps := self._take_fresh():
                self._exchange.keep()
                self.carried += steps
        except NonFiniteError as error:
            log.warning("%s", error)

    def settle(self, commit: Commit) -> None:
        """Only the round's certificate says whether the offer counted."""
        offer, self.offer = self.offer, None
        assert offer
        counted = any(entry.payload == offer.payload for entry in commit.entries)
        if counted:
            self.carried, self._since = 0, self._exchange.round
        elif commit.entries or not (commit.amendment or self._chain.slices):
            log.info("round %d closed without our contribution, which goes into the next", offer.round)
        self._exchange.settle(offer.payload, counted)

    def _take_fresh(self) -> int:
        fresh, self._accounted = self.fresh, self._steps.taken
        return fresh

    def save(self) -> StopRecord:
        self.drop_outdated()
        if not self._exchange.overlaps:  # its local weights are not saved
            self.keep()
        optimizer, _ = self._store.add(self._steps.save_optimizer)
        return self._exchange.save(optimizer, self.carried, self.offer, self.fresh)

    def resume(self, record: StopRecord) -> None:
        self._exchange.resume(record)
        self._accounted = self._steps.taken - record.fresh_steps
        self.carried, self.offer, self._since = record.carried, record.offer, record.round
        self._followed = record.round
