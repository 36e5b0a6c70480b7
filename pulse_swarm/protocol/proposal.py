"""What a voter would put in the next commit: contributions, admissions, a snapshot, an amendment."""

from collections import Counter
from collections.abc import Iterator

from pulse_swarm.protocol.attesting import Attestations
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.presence import Presence
from pulse_swarm.protocol.records import (
    MAX_ADMISSIONS,
    MAX_ENTRIES,
    Admission,
    Commit,
    SignedAmendment,
    Snapshot,
    Version,
)
from pulse_swarm.protocol.round_deadline import LIVE_SECONDS, Heard, Holds, RoundDeadline
from pulse_swarm.protocol.spec import Ref

MAX_PEERS = 4096
FORGET_SECONDS = 60.0
HISTORY_LAG = 8  # rounds by which a new voter may trail; it fetches them before it accepts a commit


class Proposal:
    def __init__(self, chain: Chain, holds: Holds, now: float) -> None:
        self._chain, self._holds, self._started = chain, holds, now
        self._heard: dict[bytes, Heard] = {}
        self._attestations = Attestations(chain, self._heard)
        self.deadline = RoundDeadline(chain, self._heard, holds, now)
        self.version: Version | None = None
        self.snapshot: Snapshot | None = None
        self.amendment: SignedAmendment | None = None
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

    def lack_of_verifiers(self, now: float) -> str | None:
        """Why the run stands still, if it waits for a seal that too few verifiers are up to give."""
        named, heard = self._chain.attesters, self._heard
        up = sum(
            now - heard[peer].at < LIVE_SECONDS and heard[peer].presence.state != "leaving"
            for peer in named & heard.keys()
        )
        if not self._chain.awaits_seal or 2 * up > len(named) or now - self._started < LIVE_SECONDS:
            return None
        return f"{up} of {len(named)} verifiers are up, and a seal needs {len(named) // 2 + 1}"

    def propose(self, amendment: SignedAmendment, sender: bytes | None = None) -> None:
        if self._chain.is_next(amendment):
            self.amendment, self._proposer = amendment, frozenset([sender] if sender else [])

    def observe(self, now: float) -> None:
        for peer in [peer for peer, heard in self._heard.items() if now - heard.at > FORGET_SECONDS]:
            if peer not in self._chain.contributors and not self.deadline.has_offered(peer):
                del self._heard[peer]
        if self.amendment and self.amendment.body.number <= self._chain.amendments:
            self.amendment = None
        self.deadline.observe(now)
        self.version = self._attestations.version()
        self.snapshot = self._attestations.snapshot()

    def wanted(self) -> Iterator[tuple[Ref, frozenset[bytes]]]:
        """The open round's payloads, each with the peers that should have it."""
        for peer, ref in self.deadline.offers():
            yield ref, frozenset([peer])
        if self.version:
            yield self.version.patch, self._chain.attesters
        for ref in self.amendment.body.payloads() if self.amendment else ():
            yield ref, self._proposer

    def held_snapshot(self) -> Snapshot | None:
        snapshot = self.snapshot
        return snapshot if snapshot and self._holds(snapshot.state) and self._holds(snapshot.anchor) else None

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
        if not chain.awaits_seal or not (voters_split or self._attestations.disagree):
            return False
        return now > self.deadline.opened + LIVE_SECONDS * (
            1 << min(chain.round - chain.sealed_round - 1, 16)
        )

    def is_ready(self, now: float, owes_seal: bool) -> bool:
        """An amendment, or a version that only a commit can still seal, does not wait for absent trainers."""
        if self.deadline.is_ready(now):
            return True
        amendment = self._ripe_amendment(now)
        if amendment and amendment.body.rollback:  # it discards the round's work, so it waits for none
            return True
        if not owes_seal and not amendment:
            return False
        settled = now > self.deadline.opened + self._chain.run.spec.settings.slack_seconds
        return settled and self.deadline.is_idle(now, amendment.body.revoke if amendment else None)

    def commit(self, sealed: Version | None, snapshot: Snapshot | None, now: float) -> Commit:
        chain = self._chain
        amendment = self._ripe_amendment(now)
        entries = [] if amendment and amendment.body.rollback else self.deadline.entries()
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
            snapshot=snapshot,
            admissions=tuple(admissions),
            amendment=amendment,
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
