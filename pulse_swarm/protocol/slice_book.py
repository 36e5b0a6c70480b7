"""One voter's view of a sliced run: which contributions have reached their holders, which pieces they agree on,
and who is to hold the slices next."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

from pulse_swarm.protocol.attesting import agreed
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.holders import Candidate, appoint
from pulse_swarm.protocol.memory import Memory, merged
from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.rate_scale import RateScale, median_scale
from pulse_swarm.protocol.records import Version
from pulse_swarm.protocol.round_deadline import LIVE_SECONDS, Heard, Holds
from pulse_swarm.protocol.slices import MAX_RECEIPTS, Noted, Pieces, Receipts, delivery_key, largest_piece
from pulse_swarm.protocol.spec import Ref

SLOWEST_HOLDER = 3  # times as long as half of the holders have taken, for which the rest are waited for
BARRED_ROUNDS = 4  # for a holder's first failure, and twice as many for each further one
MOST_DOUBLINGS = 8
RESTART_ROUNDS = 16  # the least between two fresh starts that only an auditor or a newcomer needs


class SliceBook:
    def __init__(self, chain: Chain, heard: Mapping[bytes, Heard], holds: Holds, now: float) -> None:
        self._chain, self._heard, self._holds, self._started = chain, heard, holds, now
        self._failed_in: dict[bytes, set[int]] = {}
        self._barred_until: dict[bytes, int] = {}
        self._now = now
        self._open(now)

    def _open(self, now: float) -> None:
        self._round, self._opened = self._chain.round, now
        self._receipts: dict[bytes, set[bytes]] = {}  # by holder, for the open round
        self._listed: Counter[bytes] = Counter()
        self._complete: set[bytes] = set()  # deliveries that every holder who was up has
        self._claims: dict[int, dict[bytes, Ref | None]] = {}  # by slice and holder, for the newest commit
        self._reported: dict[bytes, float] = {}
        self._agreed: dict[int, tuple[Ref, float]] = {}
        self.gathered_at: float | None = None  # when no further piece was worth waiting for

    def observe(self, now: float) -> None:
        self._now = now
        if self._round != self._chain.round:
            self._open(now)

    def _is_up(self, peer: bytes) -> bool:
        """A voter that has just started gives the benefit of the doubt."""
        if peer in self._chain.revoked:
            return False
        if (heard := self._heard.get(peer)) is None:
            return self._now - self._started < LIVE_SECONDS
        return self._now - heard.at < LIVE_SECONDS and heard.presence.state in ("ready", "catching up")

    # The open round

    @property
    def _table(self) -> Version | None:
        """The version that names the open round's holders."""
        version = self._chain.sealed
        return version if version and version.slices and not self._chain.awaits_seal else None

    def hear_receipts(self, holder: bytes, message: Receipts, now: float) -> Noted:
        self.observe(now)
        table = self._table
        if not table or message.round != self._chain.round + 1 or holder not in table.holders:
            return Noted(receipts=0)
        keys = self._receipts.setdefault(holder, set())
        if message.start <= self._listed[holder]:
            keys.update(message.keys[: max(0, MAX_RECEIPTS - len(keys))])
            self._listed[holder] = message.start + len(message.keys)
        return Noted(receipts=self._listed[holder])

    def has_reached_all(self, trainer: bytes, offer: Offer) -> bool:
        key, table = delivery_key(trainer, offer.parts or b""), self._table
        if table and key not in self._complete:
            lacking = (peer for peer in table.holders if key not in self._receipts.get(peer, ()))
            if not any(map(self._is_up, lacking)) and self.can_be_listed(trainer, offer):
                self._complete.add(key)
        return key in self._complete

    def can_be_listed(self, trainer: bytes, offer: Offer) -> bool:
        """Whether some holder of each slice has it, from whom the other can fetch it. A slice that will be missed
        anyway does not count, so holders that take no parts cannot keep a trainer out."""
        key, table, found = delivery_key(trainer, offer.parts or b""), self._table, False
        if key in self._complete or not table:
            return key in self._complete
        for holders in map(table.holders_of, range(len(table.slices))):
            taken = [keys for peer in holders if (keys := self._receipts.get(peer))]
            if any(key in keys for keys in taken):
                found = True
            elif taken and all(map(self._is_up, holders)):
                return False
        return found

    def needs_holders(self) -> bool:
        """Whether most slices lack a holder that is up, and a round with no contributions could appoint one."""
        chain, table = self._chain, self._table
        if not chain.slices or chain.ended or chain.awaits_seal:
            return False
        if not table:
            return len(self._candidates()) >= (
                1 if chain.contributed else chain.run.spec.settings.start_trainers
            )
        seated = [holders for holders in map(table.holders_of, range(len(table.slices))) if holders]
        return 2 * sum(all(map(self._is_up, each)) for each in seated) < max(1, len(seated)) and bool(
            self._candidates()
        )

    # The newest commit

    @property
    def _stepping(self) -> Version | None:
        """The version that names the holders who are to step the newest commit, if it has anything to step."""
        chain = self._chain
        return (
            chain.base if chain.slices and chain.contributors and chain.base and chain.base.slices else None
        )

    def hear_pieces(self, holder: bytes, message: Pieces, now: float) -> None:
        """A holder's first word on a slice is the one that counts."""
        self.observe(now)
        table, chain = self._stepping, self._chain
        if not table or message.round != chain.round or holder not in table.holders or self.gathered_at:
            return
        self._reported.setdefault(holder, now)
        told, largest = dict(message.pieces), largest_piece(chain.run.spec.model, len(table.slices))
        for index in table.held_by(holder):
            piece, claims = told.get(index), self._claims.setdefault(index, {})
            claims.setdefault(holder, piece if piece and piece.size <= largest else None)
            if piece := agreed(claims, table.holders_of(index)):
                self._agreed.setdefault(index, (piece, now))

    def wanted(self) -> Iterator[tuple[Ref, frozenset[bytes]]]:
        if (table := self._stepping) and self._chain.awaits_seal:
            for index, (piece, _) in self._agreed.items():
                yield piece, frozenset(table.holders_of(index))

    def gather(self, patience: Callable[[Ref], float]) -> None:
        """Set `gathered_at` once every slice has its piece here, or is given up. `patience` is for an upload."""
        table, now = self._stepping, self._now
        if self.gathered_at or not (self._chain.slices and self._chain.awaits_seal):
            return
        for index in range(len(table.slices)) if table else ():
            assert table
            holders = table.holders_of(index)
            if index in self._agreed:
                piece, at = self._agreed[index]
                # A holder's uplink may have to carry many pieces.
                all_pieces = Ref(id=piece.id, size=sum(each.size for each, _ in self._agreed.values()))
                coming = any(map(self._is_up, holders)) and now < at + LIVE_SECONDS + patience(all_pieces)
                if coming and not self._holds(piece):
                    return
            else:
                claims = self._claims.get(index, {})
                silent = [peer for peer in holders if peer not in claims]
                if (
                    silent
                    and all(claims.values())
                    and all(map(self._is_up, silent))
                    and now < self._due(table)
                ):
                    return
        self.gathered_at = now

    def _due(self, table: Version) -> float:
        settings, times = self._chain.run.spec.settings, list(self._reported.values())
        seconds, half = settings.max_round_seconds, (sum(map(self._is_up, table.holders)) + 1) // 2
        if len(times) >= half > 0:
            pace = times[half - 1] - self._opened
            seconds = min(seconds, SLOWEST_HOLDER * pace + settings.slack_seconds + LIVE_SECONDS)
        return self._opened + seconds

    def pieces(self) -> dict[int, Ref]:
        """By slice, those that more than half of its holders name, and that are here."""
        return {index: piece for index, (piece, _) in self._agreed.items() if self._holds(piece)}

    def version(self, digest: bytes, patch: Ref, taken: Mapping[int, tuple[RateScale, Memory]]) -> Version:
        """The newest round's version, given the patch that was made of the slices in `taken`."""
        chain, table, base = self._chain, self._stepping, self._chain.base
        missed = [index for index in range(chain.slices) if index not in taken]
        if table:
            self._bar_failures(table, missed)
        # With nothing to step, the holders go on as they were only after an amendment that changed nothing for them.
        idle = chain.amended == chain.round and base and base.round == chain.round - 1 >= chain.fresh.round
        before = base if base and base.slices and (table or idle) else None
        restarted = {*(missed if table else ()), *self._audited(before)}
        candidates = self._candidates(before.holders if before else ())
        holders, slices = appoint(
            chain.slices, chain.round, before, restarted, candidates, chain.head + digest
        )
        scale, memory = (base.scale, base.memory) if base else (RateScale(), Memory())
        if taken:
            scales, memories = zip(*taken.values(), strict=True)
            scale, memory = median_scale(scales), merged(memories)
        return Version(
            round=chain.round,
            digest=digest,
            state=digest,
            base=base.round if base else 0,
            patch=patch,
            scale=scale,
            memory=memory,
            holders=holders,
            slices=slices,
            missed=tuple(missed),
        )

    def _audited(self, before: Version | None) -> list[int]:
        """The slices that an auditor can check only after a fresh start."""
        asked = [
            heard.presence.restart
            for peer, heard in self._heard.items()
            if heard.presence.restart and heard.presence.role == "verifier" and self._is_up(peer)
        ]
        older = min(max(asked, default=0), self._chain.round - RESTART_ROUNDS + 1)
        return [index for index, each in enumerate(before.slices if before else ()) if each.since < older]

    def _bar_failures(self, table: Version, missed: Collection[int]) -> None:
        """Where two holders differ, there is no telling which is wrong. But one that lies or has a faulty machine
        fails in all its slices, and its partners only in those that they share with it."""
        round, failed = self._chain.round, Counter[bytes]()
        for index in missed:
            holders, claims = table.holders_of(index), self._claims.get(index, {})
            lacking = [peer for peer in holders if not claims.get(peer)]
            failed.update(lacking or holders)
        for peer, count in failed.items():
            left = peer in self._heard and self._heard[peer].presence.state in ("leaving", "paused")
            if not left and 4 * count > 3 * len(table.held_by(peer)):
                # One that is seated for want of others counts too, or a liar would rank no lower than its partners.
                self._failed_in[peer] = rounds = {
                    *sorted(self._failed_in.get(peer, ()))[-MOST_DOUBLINGS:],
                    round,
                }
                self._barred_until[peer] = round + (BARRED_ROUNDS << len(rounds) - 1)

    def _candidates(self, seated: Collection[bytes] = ()) -> dict[bytes, Candidate]:
        """Those that are `seated` stay even if this voter has yet to hear from them."""
        found = {
            peer: Candidate(self._chain.slices, False)
            for peer in seated
            if peer not in self._heard and self._is_up(peer)
        }
        for peer, heard in self._heard.items():
            own = heard.presence
            able = own.role == "trainer" and own.room and (own.state == "ready" or peer in seated)
            if able and self._is_up(peer) and not self._chain.refusal(peer, own.shown, "trainer"):
                found[peer] = Candidate(own.room, bool(own.reachable), self._barred_until.get(peer, 0))
        return found
