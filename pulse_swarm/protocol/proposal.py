"""What a voter would put in the next commit: contributions, admissions, an anchor, an amendment."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pulse_swarm.protocol.attesting import Attestations
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.presence import Presence
from pulse_swarm.protocol.records import (
    MAX_ADMISSIONS,
    MAX_ENTRIES,
    Admission,
    Anchor,
    Commit,
    SignedAmendment,
    Version,
)
from pulse_swarm.protocol.round_deadline import LIVE_SECONDS, Heard, Holds, RoundDeadline
from pulse_swarm.protocol.slice_book import RESTART_ROUNDS, SliceBook
from pulse_swarm.protocol.spec import Ref

MAX_PEERS = 4096
FORGET_SECONDS = 60.0
HISTORY_LAG = 8  # rounds by which a new voter may trail; it fetches them before it accepts a commit
STALLED_SECONDS = 60.0  # for which a sliced round that has its pieces waits for a seal


class Proposal:
    def __init__(self, chain: Chain, holds: Holds, now: float) -> None:
        self._chain, self._holds, self._started = chain, holds, now
        self._heard: dict[bytes, Heard] = {}
        self._attestations = Attestations(chain, self._heard)
        self.slices = SliceBook(chain, self._heard, holds, now)
        self.deadline = RoundDeadline(chain, self._heard, holds, self.slices, now)
        self.version: Version | None = None
        # The voter's own work, which its caller does and sets here.
        self.anchor: Anchor | None = None
        self.assembled: Version | None = None  # of a sliced round's pieces
        self.amendment: SignedAmendment | None = None
        self._reopening: SignedAmendment | None = None  # the last that was taken from the chain
        self._proposer: frozenset[bytes] = frozenset()  # who sent the amendment, and may have its payloads

    def hear(self, peer: bytes, presence: Presence, now: float) -> None:
        if peer in self._heard or len(self._heard) < MAX_PEERS or self._is_named(peer):
            self._heard[peer] = Heard(presence, now)

    def _is_named(self, peer: bytes) -> bool:
        """Peers that the log or the owner names are heard however many others crowd in."""
        chain = self._chain
        named = (chain.voters, chain.verifiers, chain.contributors, self.candidates)
        return chain.members.get(peer) == "trainer" or any(peer in peers for peers in named)

    def holds_history(self, peer: bytes, round: int) -> bool:
        heard = self._heard.get(peer)
        return (
            heard is not None
            and heard.presence.holds_up_to is not None
            and heard.presence.holds_up_to >= round
        )

    def _up(self, peers: Iterable[bytes], now: float) -> dict[bytes, Presence]:
        heard = ((peer, self._heard.get(peer)) for peer in peers)
        return {
            peer: each.presence
            for peer, each in heard
            if each and now - each.at < LIVE_SECONDS and each.presence.state != "leaving"
        }

    def why_unsealed(self, now: float) -> str | None:
        """Why the run stands still, if it waits for a seal that is not on its way."""
        chain, named = self._chain, self._chain.attesters
        if not chain.awaits_seal or chain.slices or now - self._started < LIVE_SECONDS:
            return None
        if 2 * len(up := self._up(named, now)) <= len(named):
            return f"{len(up)} of {len(named)} verifiers are up, and a seal needs {len(named) // 2 + 1}"
        troubled = [f"verifier {short_name(peer)}: {own.trouble}" for peer, own in up.items() if own.trouble]
        if 2 * (len(up) - len(troubled)) <= len(named):
            return f"round {chain.round} is not sealed; {troubled[0]}"[:400]
        if self._attestations.disagree:
            return f"the verifiers differ on round {chain.round}, and will rebuild their state"
        return None

    def propose(self, amendment: SignedAmendment, sender: bytes | None = None) -> None:
        if self._chain.is_next(amendment):
            self.amendment, self._proposer = amendment, frozenset([sender] if sender else [])

    def observe(self, now: float) -> None:
        for peer in [peer for peer, heard in self._heard.items() if now - heard.at > FORGET_SECONDS]:
            if peer not in self._chain.contributors and not self.deadline.has_offered(peer):
                del self._heard[peer]
        if self.amendment and self.amendment.body.number <= self._chain.amendments:
            self.amendment = None
        if (reopening := self._chain.reopening) and self.amendment in (None, self._reopening):
            self.amendment = self._reopening = reopening
        self.slices.observe(now)
        self.slices.gather(self.deadline.upload_seconds)
        self.deadline.observe(now)
        own = self.assembled if self.assembled and self.assembled.round == self._chain.round else None
        self.version = own or self._attestations.version()

    def wanted(self) -> Iterator[tuple[Ref, frozenset[bytes]]]:
        """The open round's payloads, each with the peers that should have it."""
        for peer, ref in self.deadline.offers():
            yield ref, frozenset([peer])
        yield from self.slices.wanted()
        if self.version:
            yield self.version.patch, self._chain.attesters
        for ref in self.amendment.body.payloads() if self.amendment else ():
            yield ref, self._proposer

    def held_anchor(self) -> Anchor | None:
        anchor, due = self.anchor, self._chain.anchor_due
        return (
            anchor if anchor and due and anchor.round == due.round and self._holds(anchor.payload) else None
        )

    def _asking_to_restart(self, now: float) -> dict[bytes, Presence]:
        """Peers that take the outer step, and cannot rebuild its state from the contributions that are kept."""
        chain, exchange = self._chain, self._chain.run.spec.exchange
        asking = [peer for peer, heard in self._heard.items() if chain.fresh.round < heard.presence.restart]
        return {
            peer: own
            for peer, own in self._up(() if chain.slices else asking, now).items()
            if not chain.refusal(peer, own.shown, own.need)
            and (peer in chain.attesters or own.role == "verifier" or exchange.trainers_step)
        }

    def _is_restart_due(self, now: float, entries: bool) -> bool:
        """One that only a newcomer or an auditor needs is rationed, unless it costs no round its momentum."""
        chain, asking = self._chain, self._asking_to_restart(now)
        ripe = not entries or not chain.is_replayable or chain.round - chain.fresh.round >= RESTART_ROUNDS
        return bool(asking) and (ripe or not asking.keys().isdisjoint(chain.verifiers))

    def _awaits_restart(self, now: float) -> bool:
        """Whether the run cannot go on without one."""
        chain, asking = self._chain, self._asking_to_restart(now)
        if not asking or (chain.ended and chain.seal):
            return False
        if chain.run.spec.exchange.trainers_step:
            return any(own.role == "trainer" or peer in chain.attesters for peer, own in asking.items())
        up, half = self._up(chain.attesters, now).keys(), len(chain.attesters) // 2
        return chain.awaits_seal and not self.version and len(up) > half >= len(up - asking.keys())

    @property
    def candidates(self) -> tuple[bytes, ...]:
        return (self.amendment and self.amendment.body.voters) or ()

    def _ripe_amendment(self, now: float) -> SignedAmendment | None:
        """New voters take over only once most of them hold the history, so a mistyped id stops nothing."""
        if not self.amendment or not all(map(self._holds, self.amendment.body.payloads())):
            return None
        ready = sum(
            self.holds_history(peer, self._chain.round - HISTORY_LAG)
            and now - self._heard[peer].at < LIVE_SECONDS
            for peer in self.candidates
        )
        return self.amendment if not self.candidates or 2 * ready > len(self.candidates) else None

    def is_deadlocked(self, now: float, voters_split: bool) -> bool:
        """A dithered run whose verifiers disagree gets a further round with no contributions, in which they
        are asked again. The wait doubles each time, so that the log stays short if they go on disagreeing."""
        chain = self._chain
        if not chain.awaits_seal:
            return False
        factor, gathered = 1 << min(chain.round - chain.sealed_round - 1, 16), self.slices.gathered_at
        if voters_split or self._attestations.disagree:
            return now > (gathered or self.deadline.opened) + LIVE_SECONDS * factor
        return bool(gathered and self.version and now > gathered + STALLED_SECONDS * factor)

    def is_ready(self, now: float, owes_seal: bool) -> bool:
        """An amendment, or a version that only a commit can still seal, does not wait for absent trainers."""
        if self.deadline.is_ready(now):
            return True
        amendment = self._ripe_amendment(now)
        if amendment and amendment.body.rollback:  # it discards the round's work, so it waits for none
            return True
        if self.slices.needs_holders() or (self._chain.slices and self.deadline.is_fruitless(now)):
            return True
        if self._chain.slices and self._chain.awaits_seal and not owes_seal:
            # The holders' work would be lost, and a sliced round is always sealed in the end, unless we are at fault.
            gathered = self.slices.gathered_at
            return bool(amendment and gathered and now > gathered + STALLED_SECONDS)
        urgent = amendment not in (None, self._chain.reopening)  # which waits for trainers
        if not (owes_seal or urgent or self._awaits_restart(now)):
            return False
        settled = now > self.deadline.opened + self._chain.run.spec.settings.slack_seconds
        return settled and self.deadline.is_idle(now, amendment.body.revoke if amendment else None)

    def commit(self, sealed: Version | None, anchor: Anchor | None, now: float) -> Commit:
        chain = self._chain
        amendment = self._ripe_amendment(now)
        entries = [] if amendment and chain.discards_round(amendment.body) else self.deadline.entries()
        admissions = self._admissions({entry.peer for entry in entries})
        admitted = {admission.peer for admission in admissions if admission.ticket.grant == "trainer"}
        counted = [
            entry for entry in entries if entry.peer in admitted or chain.is_member(entry.peer, "trainer")
        ]
        return Commit(
            round=chain.round + 1,
            parent=chain.head,
            # The earliest count. Those cut off offer first in the next round, so no one is always cut off.
            # The order also tells verifiers which of two like contributions is the copy.
            entries=tuple(counted[:MAX_ENTRIES]),
            sealed=sealed,
            admissions=tuple(admissions),
            amendment=amendment,
            anchor=anchor,
            # Contributions that build on an unsealed round would not fit the state after a restart.
            restart=bool(sealed or not counted) and self._is_restart_due(now, bool(counted)),
        )

    def _admissions(self, contributors: set[bytes]) -> list[Admission]:
        chain = self._chain
        admissions: list[Admission] = []
        claimed: Counter[bytes] = Counter()
        for peer in sorted(self._heard, key=lambda peer: peer not in contributors):
            presence = self._heard[peer].presence
            if (
                presence.shown
                and not chain.is_member(peer, presence.need)
                and not chain.refusal(peer, presence.shown, presence.need)
                and chain.has_room(presence.shown.ticket, claimed[presence.shown.ticket.key])
            ):
                claimed[presence.shown.ticket.key] += 1
                admissions.append(Admission(peer=peer, ticket=presence.shown.ticket))
                if len(admissions) == MAX_ADMISSIONS:
                    break
        return admissions
