"""SparseAverager: trainers offer sparse contributions, and all receive the same committed list of them."""

from contextlib import suppress
from pathlib import Path

from pulse_swarm.net.limits import GOSSIP_PER_SECOND, Rates
from pulse_swarm.net.log.replication import topic
from pulse_swarm.net.swarm import Swarm
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.protocol.presence import Offer, SignedOffer
from pulse_swarm.protocol.records import MAX_ENTRIES, Commit
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.wire import BadMessage, decode


class SparseAverager:
    """Takes the place of Hivemind's DecentralizedAverager, whose groups split and whose sums differ from
    peer to peer. It only moves and agrees on bytes; every trainer then does the same arithmetic on them.

    A bootstrap runs one too, with no offers of its own, to store and forward for peers behind NAT.
    """

    def __init__(self, swarm: Swarm) -> None:
        self._swarm, self._chain = swarm, swarm.chain
        self._topic = topic(swarm.run.id, "offers")
        self._rates = Rates(GOSSIP_PER_SECOND)
        self._overheard: dict[tuple[int, bytes], Ref] = {}
        self._gathered: list[Ref] = []
        swarm.archive.pins += [self._overheard.values, lambda: self._gathered]
        swarm.spawn(swarm.daemon.subscribe(self._topic, self._overhear))

    async def offer(self, offer: Offer) -> None:
        """Announce a stored contribution: to the voters by check-in, and to other trainers by gossip."""
        self._swarm.update(offer=offer)
        with suppress(PeerFailure):
            signed = SignedOffer.by(self._swarm.identity, self._swarm.run.id, offer)
            await self._swarm.daemon.publish(self._topic, signed.encode())

    def deadline(self, round: int) -> float:
        """The monotonic time by which local steps should end; the past, once the round has closed."""
        return 0.0 if self._chain.round >= round else self._swarm.check_ins.deadline(round)

    async def commit(self, round: int) -> Commit:
        await self._swarm.changed.until(lambda: self._chain.round >= round)
        return self._swarm.history.commit(round)

    async def gather(self, commit: Commit) -> list[tuple[bytes, Path]]:
        """The commit's contributions as (peer, checked file). Raises Unavailable if no peer supplies one."""
        self._gathered = [entry.payload for entry in commit.entries]
        wanted = [(entry.payload, [entry.peer]) for entry in commit.entries]
        await self._swarm.transfer.fetch_all(wanted, f"round {commit.round}")
        return [(entry.peer, self._swarm.store.path(entry.payload)) for entry in commit.entries]

    async def _overhear(self, origin: bytes, data: bytes) -> None:
        """Start on a contribution before its commit, so that the exchange overlaps the vote."""
        chain = self._chain
        if len(data) > 1024 or not self._rates.allow(origin) or origin == self._swarm.identity.id:
            return
        try:
            signed = decode(data, SignedOffer)
        except BadMessage:
            return
        offer, presence = signed.body, self._swarm.roster.get(signed.signer)
        for key in [key for key in self._overheard if key[0] < chain.round]:
            del self._overheard[key]
        if (
            offer.round - chain.round in (1, 2)
            and offer.payload.size <= chain.run.spec.max_contribution
            and len(self._overheard) < MAX_ENTRIES
            and signed.holds(chain.run.id)
            and not chain.refusal(signed.signer, presence.shown if presence else None, "trainer")
        ):
            self._overheard.setdefault((offer.round, signed.signer), offer.payload)
            wanted = {ref: frozenset([peer]) for (_, peer), ref in self._overheard.items()}
            self._swarm.transfer.want("offers", wanted)
