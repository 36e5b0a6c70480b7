"""A publisher's rounds: each offers one patch from the sealed version to the newest weights."""

import logging
import threading
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pulse_swarm import sync
from pulse_swarm.concurrency import Notice, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.net.interfaces import PayloadAccess
from pulse_swarm.node.averager import SparseAverager
from pulse_swarm.node.base_model import BaseModel
from pulse_swarm.node.follower import RETRY_SECONDS, Follower
from pulse_swarm.node.held_weights import PlainWeights
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.records import Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class Publishing:
    """`stage` is for the training loop's thread, and the rest for the peer's."""

    def __init__(
        self, swarm: PayloadAccess, base: BaseModel, metrics: Metrics, notify: Callable[[], None]
    ) -> None:
        self._swarm, self._chain, self._notify = swarm, swarm.chain, notify
        self._sealed = PlainWeights(base.weights(), swarm.run.spec.model.digest)
        self._follower = Follower(swarm, base, self._sealed, metrics)
        self._newest = {name: torch.empty_like(tensor) for name, tensor in self._sealed.weights.items()}
        self._staging = threading.Lock()
        self._disk = Notice("patches can be stored again")
        self.staged = self.published = 0  # counts of calls to `stage`
        self.is_torn = (
            False  # a `stage` is under way or has failed, and a mixture of versions must not go out
        )
        self.round = 0  # the one that sealed the weights last published

    @torch.no_grad()
    def stage(self, weights: Mapping[str, Tensor]) -> None:
        with self._staging:
            self.is_torn = True
            for name, tensor in self._newest.items():
                tensor.copy_(weights[name].to(torch.bfloat16))
            self.staged, self.is_torn = self.staged + 1, False

    @property
    def _has_news(self) -> bool:
        return self.staged > self.published and not self.is_torn

    async def run(self, averager: SparseAverager) -> None:
        """Publish until the run ends."""
        chain, sealed = self._chain, self._sealed
        while not chain.ended:
            await self._follower.reach_newest()
            await self._swarm.changed.until(
                lambda: self._has_news or chain.sealed_round > sealed.round or chain.ended
            )
            if chain.sealed_round == sealed.round and not chain.ended:
                await self._publish(averager)

    async def _publish(self, averager: SparseAverager) -> None:
        chain, swarm = self._chain, self._swarm

        def full(error: Exception) -> None:
            self._disk.set(f"a patch cannot be stored ({error}); trying again")

        made = await retry(lambda: compute(self._make_patch), OSError, seconds=RETRY_SECONDS, on_error=full)
        self._disk.set(None)
        if made is None or chain.ended:
            return
        count, patch, digest = made
        round = chain.round + 1
        commit = await averager.agree(Offer(round=round, payload=patch, full=True))
        if others := [entry.peer for entry in commit.entries if entry.peer != swarm.identity.id]:
            raise PulseError(f"peer {short_name(others[0])} also publishes in this run; stop one of the two")
        # The round may have closed on an amendment, or on a patch of ours from before a restart.
        ours = [entry.payload for entry in commit.entries] == [patch]
        if not ours or chain.round != round or chain.sealed_round != self._sealed.round:
            return
        version = Version(round=round, digest=digest, state=digest, base=self._sealed.round, patch=patch)
        averager.attest(version)
        await swarm.changed.until(lambda: chain.seal or chain.round > round)
        if swarm.history.version(round) == version:
            self.round, self.published = round, count
            self._notify()

    def _make_patch(self) -> tuple[int, Ref, bytes] | None:
        with self._staging:
            if not self._has_news:
                return None
            count = self.staged
            patch = sync.diff(self._sealed.weights, self._newest, base_digest=self._sealed.digest)
        self._swarm.store.require(len(patch.data))
        return count, self._swarm.store.add(lambda file: file.write(patch.data))[0], patch.result
