"""A dithered trainer's averager, which sends each contribution to the holders while the run is sliced."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from pulse_swarm.concurrency import race, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.loco.slices import Slicing
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.node.averager import SparseAverager
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.presence import Offer, SignedOffer
from pulse_swarm.protocol.records import Commit
from pulse_swarm.protocol.slices import Deliver
from pulse_swarm.slices.holder import Holder
from pulse_swarm.slices.parts import Parts
from pulse_swarm.slices.stepping import WeightsAt

log = logging.getLogger(__name__)

REMIND_SECONDS = 15.0  # a holder may have started again


class SlicingAverager(SparseAverager):
    """It also makes the peer a holder. `like` has the model's shapes, and `weights_at` gives its sealed weights."""

    def __init__(self, swarm: Swarm, like: Mapping[str, Tensor], weights_at: WeightsAt) -> None:
        super().__init__(swarm)
        self._like, self._slicing = like, Slicing(like, 1)
        self._parts = Parts(swarm)
        self._holder = Holder(swarm, self._parts, self.slicing, weights_at)
        swarm.spawn(self._holder.run())

    def slicing(self) -> Slicing:
        if self._slicing.count != max(1, self._chain.slices):
            self._slicing = Slicing(self._like, max(1, self._chain.slices))
        return self._slicing

    async def agree(self, offer: Offer) -> Commit:
        if not self._chain.slices or self._chain.round >= offer.round:
            return await super().agree(offer)
        try:
            path = self.store.path(offer.payload)
            parts = await asyncio.to_thread(self._parts.cut, path, offer.round, self.slicing())
        except (PulseError, OSError) as error:
            log.warning("the contribution cannot be cut into parts, so its steps wait: %s", error)
            return await self.commit(offer.round)
        offer = offer.model_copy(update={"parts": parts})
        self._swarm.presence.update(state="ready", offer=offer)
        request = Deliver(offer=SignedOffer.by(self._swarm.identity, self._swarm.run.id, offer))
        holders = self._chain.sealed.holders if self._chain.sealed else ()

        async def deliver() -> None:
            await asyncio.gather(*(self._keep_delivering(holder, request) for holder in holders))
            await asyncio.Future()

        committed = await race(self.commit(offer.round), deliver())
        return committed.result()

    async def _keep_delivering(self, holder: bytes, request: Deliver) -> None:
        own = holder == self._swarm.identity.id
        send = partial(self._holder.take if own else self._parts.relaying.call, holder, request)
        while True:
            await retry(send, PeerFailure, seconds=0.2, longest=4)
            await asyncio.sleep(REMIND_SECONDS)
