"""A trainer's duty as a holder. It runs beside the trainer's steps, on a thread of its own."""

import asyncio
import logging
import shutil
from collections import Counter
from collections.abc import Callable

from pulse_swarm.concurrency import BackgroundTasks, Notice, Signal, race
from pulse_swarm.errors import PulseError
from pulse_swarm.loco.slices import Slicing
from pulse_swarm.net.interfaces import ServerAccess
from pulse_swarm.node.disk_needs import HOLDER_BYTES_PER_PARAMETER
from pulse_swarm.node.process import outer_step
from pulse_swarm.protocol.records import Commit, Entry, Version
from pulse_swarm.protocol.requests import Done, Refusal
from pulse_swarm.protocol.round_deadline import HEARTBEAT_SECONDS, MAX_OFFERS
from pulse_swarm.protocol.slices import MAX_RECEIPTS, Deliver, Noted, Piece, Pieces, Receipts
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.slices.parts import Parts, key_of
from pulse_swarm.slices.stepping import Stepping, WeightsAt

log = logging.getLogger(__name__)

SPACING_SECONDS = 0.05  # between two reports to a voter, at least
AHEAD_SECONDS = 1.0  # for our log to catch up with a trainer's


class Holder:
    def __init__(
        self, swarm: ServerAccess, parts: Parts, slicing: Callable[[], Slicing], weights_at: WeightsAt
    ) -> None:
        self._swarm, self._chain, self._parts, self._slicing = swarm, swarm.chain, parts, slicing
        self._stepping = Stepping(swarm, parts, weights_at)
        self._stepping.arrived.listeners.append(self._note_arrivals)
        self._round = 0  # the open one, which the next three are of
        self._offers: Counter[bytes] = Counter()
        self._awaited: set[bytes] = set()
        self._receipts: list[bytes] = []
        self._pieces = Pieces(round=0, pieces=())
        self._held: list[int] = []
        self._news, self._trouble = Signal(), Notice("slices can be held again")
        swarm.store.in_use.append(lambda: [ref for _, ref in self._pieces.pieces if ref])
        swarm.router.route(Deliver, self.take, need="inference")

    async def run(self) -> None:
        chain, reports = self._chain, BackgroundTasks()
        try:
            while True:
                stage = chain.round, chain.awaits_seal
                self._parts.prune()
                voters = chain.voters if chain.slices else ()
                reports.cancel(unless=voters.__contains__)
                for voter in voters:
                    reports.start(voter, self._keep_telling, voter)
                if not (work := await race(self._serve_stage(), self._moved_on(stage))).cancelled():
                    work.result()
                await self._moved_on(stage)
        finally:
            await reports.close()
            await self._stepping.close()

    async def _moved_on(self, stage: tuple[int, bool]) -> None:
        await self._swarm.changed.until(lambda: stage != (self._chain.round, self._chain.awaits_seal))

    async def _serve_stage(self) -> None:
        """Whatever goes wrong here costs our slices one round, and must not stop the trainer."""
        chain, table = self._chain, self._chain.sealed
        commit = self._swarm.history.commit(chain.round) if chain.slices and chain.awaits_seal else None
        if commit and not commit.entries:
            self._stepping.stop_fetching()
            self._swarm.presence.update(room=self._room())
            return
        pieces: dict[int, Ref] = {}
        held = table.held_by(self._swarm.identity.id) if table and chain.slices else []
        try:
            if table and held:
                await self._stepping.prepare(table, held, self._slicing())
                pieces = await self._step(commit, table) if commit else {}
            else:
                self._stepping.states.clear()
            self._trouble.set(None)
        except (PulseError, OSError, MemoryError) as error:
            self._trouble.set(f"this trainer cannot hold its slices: {str(error) or repr(error)}")
        if len(held) != len(self._held):
            log.info("holding %d of the outer step's %d slices", len(held), chain.slices)
        self._held = held
        self._swarm.presence.update(room=self._room())
        if commit and held:
            self._pieces = Pieces(
                round=commit.round, pieces=tuple((index, pieces.get(index)) for index in held)
            )
            self._news.fire()

    def _room(self) -> int:
        """The slices that we have, and as many more as fit half of the free disk."""
        if not self._chain.slices:
            return 0
        each = HOLDER_BYTES_PER_PARAMETER * max(1, *self._slicing().sizes)
        more = shutil.disk_usage(self._swarm.home.path).free // 2 // each
        return min(self._chain.slices, len(self._stepping.states) + more)

    async def _step(self, commit: Commit, table: Version) -> dict[int, Ref]:
        pieces = await self._stepping.step(commit, table, self._slicing())

        def store(piece: Piece) -> Ref:
            return self._swarm.store.add(lambda file: file.write(piece.encode()))[0]

        return await outer_step(lambda: {index: store(piece) for index, piece in pieces.items()})

    # Before the commit

    def _wanted(self) -> list[int]:
        """The slices whose parts we take for the open round."""
        chain, table = self._chain, self._chain.sealed
        if self._round != chain.round + 1:
            self._round, self._receipts, self._awaited = chain.round + 1, [], set()
            self._offers.clear()
        return (
            table.held_by(self._swarm.identity.id) if table and chain.slices and not chain.awaits_seal else []
        )

    async def take(self, _: bytes, request: Deliver) -> Done | Refusal:
        chain, trainer, offer = self._chain, request.offer.signer, request.offer.body
        await self._swarm.changed.until(lambda: chain.sealed_round >= offer.round - 1, AHEAD_SECONDS)
        presence, slices = self._swarm.roster.get(trainer), self._wanted()
        if not slices or offer.round != self._round or not offer.parts:
            return Refusal(code="missing", text="that peer holds no slice in that round")
        if not request.offer.holds(chain.run.id) or offer.payload.size > chain.run.spec.max_contribution:
            return Refusal(code="malformed", text="the offer is forged or too large")
        if chain.refusal(trainer, presence.shown if presence else None, "trainer"):
            return Refusal(code="missing", text="that trainer is not known to be in the run")
        key = key_of(entry := Entry(peer=trainer, payload=offer.payload, parts=offer.parts))
        if key not in self._awaited and key not in self._receipts and self._offers[trainer] < MAX_OFFERS:
            self._offers[trainer] += 1
            self._awaited.add(key)
            self._stepping.fetch(entry, offer.round, {trainer: slices}, self._slicing())
            self._note_arrivals()
        return Done()

    def _note_arrivals(self) -> None:
        slices = self._wanted()
        arrived = [key for key in self._awaited if slices and not self._parts.lacking(key, slices)]
        if arrived:
            self._awaited.difference_update(arrived)
            self._receipts += arrived[: MAX_RECEIPTS - len(self._receipts)]
            self._news.fire()

    async def _keep_telling(self, voter: bytes) -> None:
        """Each piece of news at once, and then again ever more slowly, since a voter may be behind or start again."""
        voting, noted, pause = self._swarm.voting, (0, 0), SPACING_SECONDS
        while True:
            known = self._pieces, self._round, len(self._receipts)
            if self._chain.awaits_seal and self._pieces.round == self._chain.round:
                await voting.tell(voter, self._pieces)
            elif self._wanted() and self._receipts:
                round, start = self._round, noted[1] if noted[0] == self._round else 0
                reply = await voting.tell(
                    voter, Receipts(round=round, start=start, keys=tuple(self._receipts[start:]))
                )
                if isinstance(reply, Noted):
                    noted = round, min(reply.receipts, len(self._receipts))
            await asyncio.sleep(SPACING_SECONDS)
            news = await self._has_news(known, pause)
            pause = SPACING_SECONDS if news else min(HEARTBEAT_SECONDS, 4 * pause)

    async def _has_news(self, known: tuple[Pieces, int, int], seconds: float) -> bool:
        return await self._news.until(
            lambda: known != (self._pieces, self._round, len(self._receipts)), seconds
        )
