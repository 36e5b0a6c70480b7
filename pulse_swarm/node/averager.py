"""SparseAverager: trainers offer sparse contributions, and all receive the same committed list of them."""

from contextlib import suppress
from pathlib import Path

from pulse_swarm.net.limits import GOSSIP_PER_SECOND, Rates
from pulse_swarm.net.transfer.download import Unavailable
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.presence import Offer, SignedOffer, State
from pulse_swarm.protocol.records import MAX_ENTRIES, Commit, Version
from pulse_swarm.protocol.spec import Ref, topic
from pulse_swarm.protocol.wire import BadMessage, decode
from pulse_swarm.storage.catch_up import CatchUpPlan, plans


class SparseAverager:
    """Takes the place of Hivemind's DecentralizedAverager, whose groups split and whose sums differ from
    peer to peer. It only moves and agrees on bytes; whoever takes the outer step does the same arithmetic on them.

    A bootstrap runs one too, with no offers of its own, to store and forward for peers behind NAT.
    """

    def __init__(self, swarm: Swarm) -> None:
        self._swarm, self._chain = swarm, swarm.chain
        self.history, self.store = swarm.history, swarm.store
        self._topic = topic(swarm.run.id, "offers")
        self._rates = Rates(GOSSIP_PER_SECOND)
        self._overheard: dict[tuple[int, bytes], Ref] = {}
        self._gathered: list[Ref] = []
        swarm.store.in_use += [self._overheard.values, lambda: self._gathered]

    def overhear_offers(self) -> None:
        """For a peer that will need every contribution."""
        self._swarm.spawn(self._swarm.daemon.subscribe(self._topic, self._overhear))

    async def agree(self, offer: Offer) -> Commit:
        """The voters hear of the offer by heartbeat, and others by gossip."""
        self._swarm.presence.update(state="ready", offer=offer)
        with suppress(PeerFailure):
            signed = SignedOffer.by(self._swarm.identity, self._swarm.run.id, offer)
            await self._swarm.daemon.publish(self._topic, signed.encode())
        return await self.commit(offer.round)

    def deadline(self, round: int) -> float:
        return 0.0 if self._chain.round >= round else self._swarm.heartbeats.deadline(round)

    async def commit(self, round: int) -> Commit:
        await self._swarm.changed.until(lambda: self._chain.round >= round)
        return self._swarm.history.commit(round)

    async def gather(self, commit: Commit) -> list[tuple[bytes, Path]]:
        self._gathered = [entry.payload for entry in commit.entries]
        wanted = [(entry.payload, [entry.peer]) for entry in commit.entries]
        await self._swarm.transfer.fetch_all(wanted, f"round {commit.round}")
        return [(entry.peer, self._swarm.store.path(entry.payload)) for entry in commit.entries]

    def prefetch(self, commit: Commit | None) -> None:
        entries = commit.entries if commit else ()
        self._swarm.transfer.want("replay", {entry.payload: frozenset([entry.peer]) for entry in entries})

    async def fetch(self, ref: Ref, what: str) -> None:
        await self._swarm.transfer.fetch_all([(ref, ())], what)

    async def fetch_version(self, round: int) -> CatchUpPlan:
        if not (choices := plans(self.history, self.store, 0, round)):
            self.ask_for_restart(True)
            raise Unavailable(f"the patches that lead to round {round} have been pruned")
        self._gathered = [ref for plan in choices for ref in plan.payloads]
        return await self._swarm.fetch_plan(choices, round)

    def announce(self, state: State, round: int, digest: bytes) -> None:
        self._swarm.presence.update(state=state, round=round, digest=digest)
        if self._is_far_behind():
            self._swarm.transfer.want("offers", {})

    def _is_far_behind(self) -> bool:
        """Such a peer needs all of its link for older rounds. A bootstrap fetches for others."""
        return self._swarm.presence.current.state == "catching up" and self._swarm.role != "bootstrap"

    def is_attester(self) -> bool:
        return self._swarm.identity.id in self._chain.attesters

    def attest(self, version: Version | None) -> None:
        if version:
            self._swarm.presence.update(version=version)

    def ask_for_restart(self, needed: bool) -> None:
        # Cut off from the voters, a peer can fetch nothing, and that is no reason for the others to start again.
        if not needed or self._swarm.heartbeats.heads():
            self._swarm.presence.update(restart=self._chain.fresh.round + 1 if needed else 0)

    def report_trouble(self, text: str | None) -> None:
        self._swarm.presence.update(trouble=(text or "")[:300])

    async def _overhear(self, origin: bytes, data: bytes) -> None:
        """Start on a contribution before its commit, so that the exchange overlaps the vote."""
        chain = self._chain
        if len(data) > 1024 or not self._rates.allow(origin) or origin == self._swarm.identity.id:
            return
        if self._is_far_behind():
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
            and not offer.parts
            and offer.payload.size <= chain.run.spec.max_contribution
            and len(self._overheard) < MAX_ENTRIES
            and signed.holds(chain.run.id)
            and not chain.refusal(signed.signer, presence.shown if presence else None, "trainer")
        ):
            self._overheard.setdefault((offer.round, signed.signer), offer.payload)
            wanted = {ref: frozenset([peer]) for (_, peer), ref in self._overheard.items()}
            self._swarm.transfer.want("offers", wanted)
