"""Keeping a set of weights, in an engine or in a folder, at the run's sealed version."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pulse_swarm.concurrency import Notice, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.net.interfaces import PayloadAccess
from pulse_swarm.node.anchors import built
from pulse_swarm.node.base_model import BaseModel
from pulse_swarm.node.held_weights import Holder
from pulse_swarm.node.lag import Lag
from pulse_swarm.node.process import Worker, compute
from pulse_swarm.protocol.presence import State
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.catch_up import CatchUpPlan, digest_at, local_plan, plans, require_plans
from pulse_swarm.sync import PatchError
from pulse_swarm.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2.0, 16.0


class Follower:
    """Fetches the patches of each sealed round and applies them to `holder`. If its weights turn out to be
    damaged, or the patches have been pruned, it replaces them whole.

    With no `metrics`, the weights are not those of the peer's own role, and it says nothing of their progress.
    """

    def __init__(
        self,
        swarm: PayloadAccess,
        base: BaseModel,
        holder: Holder,
        metrics: Metrics | None,
        worker: Worker = compute,
    ) -> None:
        self._swarm, self._base, self._holder, self._metrics = swarm, base, holder, metrics
        self._worker = worker
        self._history, self._store = swarm.history, swarm.store
        self._suspect = False  # a patch has failed on the holder's weights
        self._local_path: set[Ref] = set()  # rebuilds the holder's version with no network
        self.trouble = Notice("following again")
        self._lag = Lag()
        self._under_way: list[Ref] = []
        swarm.store.preferred.append(lambda: self._local_path)
        swarm.store.in_use.append(lambda: self._under_way)

    async def run(self) -> None:
        chain = self._swarm.chain
        while True:
            await self._swarm.changed.until(lambda: chain.sealed_round > self._holder.round)
            await self.reach_newest()

    async def reach_newest(self) -> None:
        """Keep trying until the holder has reached what was then the newest sealed round."""
        await retry(
            lambda: self.reach(self._swarm.chain.sealed_round),
            until=bool,
            seconds=RETRY_SECONDS,
            longest=LONGEST_RETRY_SECONDS,
        )

    async def reach(self, round: int) -> bool:
        """Whether the holder is at the round now. If not, it is as it was, and the log says why."""
        holder, digest = self._holder, digest_at(self._history, round)
        try:
            if moves := (holder.round, holder.digest) != (round, digest):
                await self._move(round, digest)
            self._suspect = False
            if self._metrics and moves:
                log.info("at round %d, digest %s", round, digest.hex()[:8])
                self._lag.note(self._swarm.chain.sealed_round - round)
            if self._metrics:
                self._metrics.write("applied", round=round, digest=holder.digest.hex())
            plan = local_plan(self._history, self._store, round)
            self._local_path = set(plan.payloads if plan else ())
        except (PulseError, OSError) as error:
            self._suspect |= isinstance(error, PatchError)
            self.trouble.set(f"staying at round {holder.round} for now: {error}")
        else:
            self.trouble.set(None)
        self._under_way = []
        reached = holder.round == round
        if self._metrics:
            state: State = "ready" if reached else "catching up"
            self._swarm.presence.update(state=state, round=holder.round, digest=holder.digest)
        return reached

    async def fetch_next(self, prepare: Callable[[Sequence[Path], bytes], None]) -> None:
        """Wait for a newer version than the holder's, and get what leads to it. `reach` reports any failure.

        Patches from the holder's version go to `prepare` with their digest, on a thread of its own.
        """
        chain = self._swarm.chain
        await self._swarm.changed.until(lambda: chain.sealed_round > self._holder.round)
        with suppress(PulseError, OSError):
            plan, onward = await self._fetch(round := chain.sealed_round)
            if onward:
                await asyncio.to_thread(prepare, self._paths(plan), digest_at(self._history, round))

    async def _fetch(self, round: int) -> tuple[CatchUpPlan, bool]:
        """The plan whose payloads are now at hand, and whether it starts from the holder's weights."""
        onward = [] if self._suspect else plans(self._history, self._store, self._holder.round, round)
        choices = onward or require_plans(self._history, self._store, round)
        self._local_path.update(ref for plan in choices for ref in plan.payloads)
        self._under_way = choices[0].payloads
        plan = await self._swarm.fetch_plan(choices, round)
        self._under_way = plan.payloads
        return plan, bool(onward and plan.anchor is None and plan.versions)

    async def _move(self, round: int, digest: bytes) -> None:
        plan, onward = await self._fetch(round)
        if onward:
            await self._worker(self._holder.apply, self._paths(plan), round, digest)
        else:
            await self._worker(self._replace, plan, round, digest)

    def _paths(self, plan: CatchUpPlan) -> list[Path]:
        return list(map(self._store.path, plan.patches))

    def _replace(self, plan: CatchUpPlan, round: int, digest: bytes) -> None:
        # As one file, so that the holder never goes back to an older version on the way.
        with built(self._store, self._swarm.home, self._base.weights, plan) as weights:
            self._holder.replace(weights, round, digest)
