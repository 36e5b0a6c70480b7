"""When a round closes, and with which contributions."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.presence import Offer, Presence
from pulse_swarm.protocol.records import COPIES, Entry
from pulse_swarm.protocol.spec import Ref

HEARTBEAT_SECONDS = 2.0  # for a trainer; other peers take twice as long
LIVE_SECONDS = 10.0
SLOWEST_UPLINK = 125_000  # bytes a second that an upload is waited for at
SLOWEST_PROGRESS = 40_000  # and at which one that keeps arriving is; a far, lossy link moves about 100,000
USUAL_SHARE = 1 / 16  # of the largest legal contribution; an upload of this size is always waited for
DEADLINE_FACTOR = 1.5
MAX_MISSES = 2
LATE_SHARE = 1 / 4  # of the last round's pace; a trainer that comes back later than this is not waited for
RETRY_ROUNDS = 16  # how often the upload of a trainer that keeps missing is waited for again
MAX_OFFERS = 3  # from one trainer in one round; only a restart makes a second

Holds = Callable[[Ref], bool]


@dataclass(frozen=True, slots=True)
class Heard:
    presence: Presence
    at: float


class Deliveries(Protocol):
    """How far an offer's parts have got, where they go to holders and not to the voters."""

    def has_reached_all(self, trainer: bytes, offer: Offer) -> bool: ...

    def can_be_listed(self, trainer: bytes, offer: Offer) -> bool: ...


@dataclass(frozen=True, slots=True)
class _Arrival:
    offer: Offer
    at: float
    number: int


class RoundDeadline:
    """One voter's view of the open round. Times are the voter's own monotonic seconds."""

    def __init__(
        self, chain: Chain, heard: Mapping[bytes, Heard], holds: Holds, deliveries: Deliveries, now: float
    ) -> None:
        self._chain, self._heard, self._holds, self._deliveries = chain, heard, holds, deliveries
        self._settings = chain.run.spec.settings
        self._misses: dict[bytes, int] = {}
        self._last_pace = 0.0
        self.arrived: Callable[[Ref], int] = lambda _: 0  # bytes of a payload that this voter has so far
        self._open(now)

    def _open(self, now: float) -> None:
        self.opened = now
        self._start = now  # of the work: the clock stands still while there is no trainer
        self._arrivals: dict[bytes, _Arrival] = {}
        self._awaited: set[bytes] = set()
        self._ever_awaited: set[bytes] = set()
        self._pace = 0.0
        self._paced = False

    def next_round(self, contributors: frozenset[bytes] | None, now: float) -> None:
        """Open the round after a commit; `contributors` is None if this voter missed that commit's round."""
        if contributors:
            self._last_pace = self._pace or self._last_pace
            for peer in self._ever_awaited - contributors:
                self._misses[peer] = self._misses.get(peer, 0) + 1
            self._misses = {
                peer: count
                for peer, count in self._misses.items()
                if peer in self._heard and peer not in contributors
            }
        self._open(now)

    def observe(self, now: float) -> None:
        """Take in what trainers have said since the last call."""
        chain = self._chain
        if not self._ever_awaited and not self._arrivals:
            self._start = now
        self._awaited = set()
        if chain.ended or chain.awaits_seal:
            return
        if now - self.opened < LIVE_SECONDS:
            # A voter that has just started must not close the round on the first trainer that it hears.
            self._awaited.update(chain.contributors.difference(self._heard, chain.revoked))
        for peer, heard in self._heard.items():
            presence = heard.presence
            if presence.role != "trainer" or chain.refusal(peer, presence.shown, "trainer"):
                continue
            if presence.offer:
                self._note(peer, presence.offer, now)
            if presence.state == "ready" and now - heard.at < LIVE_SECONDS and self._merits_wait(peer, heard):
                self._awaited.add(peer)
                self._ever_awaited.add(peer)
        self._measure_pace()

    def _merits_wait(self, peer: bytes, heard: Heard) -> bool:
        if self._is_returning(peer, heard):
            return False
        misses = self._misses.get(peer, 0)
        if misses >= MAX_MISSES:
            return peer in self._arrivals and self._chain.round % RETRY_ROUNDS == 0
        return not misses or heard.at > self.opened

    def _is_returning(self, peer: bytes, heard: Heard) -> bool:
        """Whether a trainer that missed the last round is still behind, or came too late for this one.

        One that wakes from sleep says that it is ready, for a round long past. Its work counts if it arrives in
        time, and otherwise goes out first in the next round.
        """
        chain = self._chain
        if (
            not self._last_pace
            or not chain.contributors
            or peer in chain.contributors
            or peer in self._arrivals
        ):
            return False
        if heard.presence.round < chain.round - 1:
            return True
        return (
            peer not in self._ever_awaited
            and heard.at > self._start + LATE_SHARE * self._last_pace + HEARTBEAT_SECONDS
        )

    def _note(self, peer: bytes, offer: Offer, now: float) -> None:
        if offer.round != self._chain.round + 1 or offer.payload.size > self._chain.run.spec.max_contribution:
            return
        if bool(offer.parts) != bool(self._chain.slices):
            return
        known = self._arrivals.get(peer)
        if known is None:
            self._arrivals[peer] = _Arrival(offer, now, 1)
        elif (
            known.offer.payload.id != offer.payload.id
            and known.number < MAX_OFFERS
            and not self._can_be_listed(peer, known.offer)
        ):
            self._arrivals[peer] = _Arrival(offer, known.at, known.number + 1)

    def _can_be_listed(self, peer: bytes, offer: Offer) -> bool:
        return self._deliveries.can_be_listed(peer, offer) if offer.parts else self._holds(offer.payload)

    def _is_in(self, peer: bytes) -> bool:
        """Whether there is nothing more to wait for from this trainer."""
        if (arrival := self._arrivals.get(peer)) is None:
            return False
        offer = arrival.offer
        return self._deliveries.has_reached_all(peer, offer) if offer.parts else self._holds(offer.payload)

    def _measure_pace(self) -> None:
        """The pace is the time by which half of the trainers have taken all H steps, so fewer than half
        can neither hurry a round nor hold it. It never falls within a round: trainers were told of it."""
        finished = [arrival.at for arrival in self._arrivals.values() if arrival.offer.full]
        working = len(self._awaited.difference(self._arrivals))
        self._paced = len(finished) >= max(1, working)
        if self._paced:
            self._pace = max(self._pace, finished[(len(finished) + working - 1) // 2] - self._start)

    def due(self) -> float:
        """When trainers should stop stepping. Only the cap holds until this round has shown its pace,
        so that a swarm which slows down as a whole is not held to its old one."""
        settings = self._settings
        seconds = settings.max_round_seconds
        if self._paced and self._has_quorum(len(self._arrivals)):
            typical = max(self._pace, self._last_pace)
            seconds = min(seconds, DEADLINE_FACTOR * typical + settings.slack_seconds)
        return max(self._start + seconds, self.opened + settings.min_round_seconds)

    def _has_quorum(self, contributions: int) -> bool:
        return self._chain.contributed or contributions >= self._settings.start_trainers

    def upload_seconds(self, payload: Ref | None, most: float = math.inf) -> float:
        """How long to wait for a payload, of which no more than `most` bytes buy time."""
        size, arrived = (payload.size, self.arrived(payload)) if payload else (0, 0)
        seconds = max(min(size, most) / SLOWEST_UPLINK, min(arrived, most) / SLOWEST_PROGRESS)
        if payload and self._chain.slices:  # each part goes out twice, perhaps by way of a relay
            seconds = COPIES * seconds + LIVE_SECONDS
        return min(self._settings.max_round_seconds, self._settings.slack_seconds + seconds)

    def offers(self) -> Iterator[tuple[bytes, Ref]]:
        """Those that the voters have to fetch."""
        return ((peer, each.offer.payload) for peer, each in self._arrivals.items() if not each.offer.parts)

    def has_offered(self, peer: bytes) -> bool:
        return peer in self._arrivals

    def _held(self) -> dict[bytes, Ref]:
        offers = ((peer, arrival.offer) for peer, arrival in self._arrivals.items())
        held = {peer: offer.payload for peer, offer in offers if self._can_be_listed(peer, offer)}
        return held if self._has_quorum(len(held)) else {}

    def entries(self) -> list[Entry]:
        """In order of arrival."""
        offers = ((peer, self._arrivals[peer].offer) for peer in self._held())
        return [Entry(peer=peer, payload=o.payload, reward=o.reward, parts=o.parts) for peer, o in offers]

    def is_idle(self, now: float, leaving: bytes | None) -> bool:
        """Whether no commit with contributions is on its way, or none but from a peer that is being revoked."""
        awaited = self._awaited - {leaving}
        if not self._chain.run.spec.exchange.has_outer_step:
            # A publisher may rest for any time, and loses no work by missing a round.
            awaited &= self._arrivals.keys()
        if not awaited or not self._has_quorum(len(self._awaited.union(self._arrivals))):
            return True
        payloads = [self._arrivals[peer].offer.payload for peer in awaited & self._arrivals.keys()]
        return now > self.due() + max(map(self.upload_seconds, [None, *payloads]))

    def is_fruitless(self, now: float) -> bool:
        """Whether offers have come, and none can be listed although their time is up."""
        offered = self._arrivals and self._has_quorum(len(self._arrivals))
        return bool(offered and self._awaited and self.is_idle(now, None) and not self._held())

    def is_ready(self, now: float) -> bool:
        held = self._held()
        if not held or now < self.opened + self._settings.min_round_seconds:
            return False
        # A size is only a claim until the bytes are here, so it buys no more time than is plausible.
        plausible = max(
            USUAL_SHARE * self._chain.run.spec.max_contribution, 2 * max(ref.size for ref in held.values())
        )
        due = self.due()
        for peer in (peer for peer in self._awaited if not self._is_in(peer)):
            # With no offer yet, the slack after `due` is for the step under way and for coding it.
            payload = self._arrivals[peer].offer.payload if peer in self._arrivals else None
            if now < due + self.upload_seconds(payload, plausible):
                return False
        return True
