"""One payload, pulled in checked chunks from several donors at once."""

import asyncio
import errno
import logging
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from pulse_swarm.concurrency import Signal, cancel_all
from pulse_swarm.errors import PulseError
from pulse_swarm.net.limits import Bucket
from pulse_swarm.net.transfer.donor import Donor, Donors, on_offer
from pulse_swarm.net.transport.rpc import Client, PeerFailure, Refused
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.requests import MAX_ASSIGNED, Chunk, GetChunk, Have, Holding
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.payloads import (
    HASH,
    Store,
    chunk_count,
    chunk_size,
    hash_chunks,
    is_chunk,
    name_payload,
)

log = logging.getLogger(__name__)

MAX_DONORS = 14  # all direct links, and two bootstraps
FIRST_SHARE = 2
CHUNK_SECONDS = 30.0  # and a second more for each SLOWEST bytes
SLOWEST = 50_000
SECOND_TRY_SECONDS = 1.0  # a chunk in flight for this long may also be asked of another donor
INSIST_SECONDS = 1.0
STUCK_SECONDS = 5.0  # without a chunk, after which every peer is worth asking
HEAD_START_SECONDS = 0.05  # for other donors to say what they hold before a bootstrap is used
SPARE_SECONDS = 0.5  # for them to show their pace before a bootstrap makes up for it
# A chunk that is assigned to another peer takes some hops to come, so larger payloads wait longer for it.
GRACE_SECONDS_PER_CHUNK, MAX_GRACE_SECONDS = 0.1, 2.5
THRIFTY_GRACE_SECONDS = 8.0  # where the bootstrap has to send each chunk only once
MIN_ASSIGNED_CHUNKS = 4  # a smaller payload is not worth the hops
IDLE_SECONDS = 2.0  # after which a donor with nothing to offer gives way to another
REST_SECONDS = 0.5
TICK_SECONDS = 0.1
SURVEY_SECONDS = 0.25
FRAMING = 1024  # bytes of a reply around its data


class Unavailable(PulseError):
    """No connected peer supplied the payload."""


def bitmap(chunks: int) -> bytes:
    return chunks.to_bytes((chunks.bit_length() + 7) // 8, "little")


class Download:
    """`shortfall` fills at the pace that a peer should get in all. While other donors deliver, a bootstrap
    is asked only for the chunks that it assigns to us, and for what they fall short of that pace."""

    def __init__(
        self,
        ref: Ref,
        store: Store,
        client: Client,
        peers: Donors,
        shortfall: Bucket,
        gained: Callable[[Ref], None],
    ) -> None:
        self.ref = ref
        self.hints: frozenset[bytes] = frozenset()
        self.background = True
        self.hashes: bytes | None = None
        self.have = 0
        self._store, self._client, self._peers = store, client, peers
        self._shortfall, self._gained = shortfall, gained
        self._chunk, self._count = chunk_size(ref.size), chunk_count(ref.size)
        self._all = (1 << self._count) - 1
        self._donors: dict[bytes, Donor] = {}
        self._rested: dict[bytes, float] = {}
        self._asked_at: dict[int, float] = {}
        self._insisting = False
        self._changed = Signal()
        self._found = b""  # chunk hashes of what an earlier attempt left
        self._file = -1
        self._started = self._fed_at = 0.0  # fed by a donor that is no bootstrap
        self._grace = SPARE_SECONDS + min(MAX_GRACE_SECONDS, GRACE_SECONDS_PER_CHUNK * self._count)
        self._thrifty = peers.is_thrifty()
        self._grace += THRIFTY_GRACE_SECONDS * self._thrifty
        self._progressed: float | None = None

    def read(self, index: int) -> bytes:
        return os.pread(self._file, self._chunk, index * self._chunk)

    def stalled(self) -> float:
        """Seconds for which donors have given nothing. Waiting for a turn or for the disk does not count."""
        if self._progressed is None:
            return 0.0
        turns = [donor.link.delivered_at for donor in self._donors.values() if donor.queued]
        return time.monotonic() - max([self._progressed, *turns])

    async def run(self) -> None:
        resumable = self._store.has_partial(self.ref)
        path = self._store.partial(self.ref)
        self._found = await asyncio.to_thread(hash_chunks, path) if resumable else b""
        if name_payload(self.ref.size, self._found) == self.ref:
            self.hashes, self.have = self._found, self._all
        self._file = os.open(path, os.O_RDWR)
        try:
            await self._gather()
            await self._adopt(path)
        finally:
            self.have = 0
            os.close(self._file)

    def _is_whole(self) -> bool:
        return self.hashes is not None and self.have == self._all

    async def _gather(self) -> None:
        self._started = self._fed_at = self._progressed = time.monotonic()
        try:
            while not self._is_whole():
                self._recruit()
                offered = any(donor.offered & ~self.have for donor in self._donors.values())
                self._insisting |= self.stalled() > INSIST_SECONDS * (4 if offered else 1)
                for donor in self._donors.values():
                    if donor.offered & ~self.have:
                        donor.changed.fire()  # chunks fall overdue or free, and head starts end
                await self._changed.until(self._is_whole, TICK_SECONDS)
        finally:
            self._progressed = None
            tasks = [donor.task for donor in self._donors.values()]
            await cancel_all(tasks)

    async def _adopt(self, path: Path) -> None:
        moving = asyncio.create_task(asyncio.to_thread(self._store.adopt, path, self.ref, self.hashes or b""))
        try:
            await asyncio.shield(moving)
        finally:
            await moving  # even when cancelled, or the next attempt would open the file as it moves

    def _recruit(self) -> None:
        """Keep up to MAX_DONORS at work, and trade those that have nothing for others."""
        now = time.monotonic()
        for donor in [donor for donor in self._donors.values() if donor.task.done()]:
            del self._donors[donor.peer]
            self._rested[donor.peer] = now + REST_SECONDS
            if not donor.task.cancelled():
                donor.task.result()
        waiting = [
            peer
            for peer in self._peers.donors(self.hints, self.stalled() > STUCK_SECONDS)
            if peer not in self._donors and self._rested.get(peer, 0) < now
        ]
        waiting.sort(key=lambda peer: self._rested.get(peer, 0))
        for peer in waiting:
            if len(self._donors) >= MAX_DONORS:
                idle = [donor for donor in self._others() if not donor.offered & ~self.have]
                oldest = min(idle, key=lambda donor: donor.useful_at, default=None)
                if oldest and now - oldest.useful_at > IDLE_SECONDS:
                    oldest.task.cancel()
                break
            donor = self._donors[peer] = Donor(peer, self._peers.link(peer), self._peers.is_spared(peer))
            donor.task = asyncio.create_task(self._use(donor))

    def _others(self) -> list[Donor]:
        return [donor for donor in self._donors.values() if not donor.spared]

    def _super_seeds(self, donor: Donor) -> bool:
        return donor.spared and (self._thrifty or self._count >= MIN_ASSIGNED_CHUNKS) and bool(self._others())

    def _is_starved(self) -> bool:
        """Whether other donors have gone quiet: their links have died, or they do not fetch this payload."""
        waits = [donor.link.delivered_at for donor in self._others() if donor.queued]
        return time.monotonic() - max([self._fed_at, *waits]) > self._grace

    async def _use(self, donor: Donor) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._survey(donor))
                await self._pull(donor, group)
        except ExceptionGroup as failures:
            for error in failures.exceptions:
                if not isinstance(error, PeerFailure):
                    raise error from None
        finally:
            donor.offered = 0

    async def _survey(self, donor: Donor) -> None:
        while True:
            lacking, stock = self._all & ~self.have, donor.offered & ~self.have & ~donor.asking
            if self._super_seeds(donor) and not stock & donor.assigned and lacking & ~donor.settled:
                # Shares start small, or the first peer to ask would become the only source of the others.
                share = min(MAX_ASSIGNED, FIRST_SHARE + donor.delivered // 2)
                await self._ask(donor, lacking & ~donor.settled, share)
            elif lacking & ~donor.offered and not (
                stock.bit_count() > donor.link.window and self._is_in_swarm(donor)
            ):
                await self._ask(donor, lacking & ~donor.offered)
            else:
                await donor.changed.wait()
                continue
            await asyncio.sleep(SURVEY_SECONDS if donor.asking and self._is_in_swarm(donor) else 0.02)

    def _is_in_swarm(self, donor: Donor) -> bool:
        """Such a donor keeps gaining chunks, and asking after each would take more requests than they do."""
        return not donor.spared and any(map(self._super_seeds, self._donors.values()))

    async def _ask(self, donor: Donor, wanted: int, assign: int = 0) -> None:
        """Find out which of the wanted chunks the donor offers, and have it assign up to `assign` of them to us."""
        request = Have(
            payload=self.ref,
            wanted=bitmap(wanted),
            hashes=not self.hashes,
            insist=self._insisting,
            assign=assign,
        )
        limit = FRAMING + (HASH + 1) * self._count
        holding = await self._client.call(donor.peer, request, Holding, _seconds(limit), limit)
        if holding.hashes and not self.hashes:
            self._learn(donor, holding.hashes)
        offered = int.from_bytes(holding.chunks, "little") & wanted
        if not (self.hashes and offered):
            return
        donor.offered |= offered
        if assign:
            ours = int.from_bytes(holding.assigned, "little") & offered
            donor.assigned |= ours
            donor.settled |= ours if ours.bit_count() == assign else offered
        donor.changed.fire()

    def _learn(self, donor: Donor, hashes: bytes) -> None:
        if len(hashes) != HASH * self._count or name_payload(self.ref.size, hashes) != self.ref:
            raise self._liar(donor)
        self.hashes, self._progressed = hashes, time.monotonic()
        for index in range(len(self._found) // HASH):
            span = slice(index * HASH, (index + 1) * HASH)
            self.have |= (self._found[span] == hashes[span]) << index
        self._changed.fire()

    def _liar(self, donor: Donor) -> PeerFailure:
        log.warning("peer %s sent wrong bytes; using other donors", short_name(donor.peer))
        self._peers.distrust(donor.peer)
        return PeerFailure("wrong bytes")

    def _choose(self, donor: Donor, take: bool) -> int | None:
        now = time.monotonic()
        chunks = fresh = donor.offered & ~self.have & ~donor.asking
        # The first donor to answer must not be given all of a small payload before the others have spoken.
        if not chunks or (
            len(self._donors) > 1 and donor.asking.bit_count() >= FIRST_SHARE + donor.delivered
        ):
            return None
        for other in self._donors.values():
            fresh &= ~other.asking
        if fresh and donor.spared:
            fresh = self._spare(donor, fresh, now - self._started, take)
        if fresh:
            # A random start spreads different chunks to different peers, who then serve each other.
            offset = random.randrange(fresh.bit_length())
            rest = fresh >> offset
            return offset + (rest & -rest).bit_length() - 1
        return self._overdue(donor, chunks)

    def _overdue(self, donor: Donor, chunks: int) -> int | None:
        """If our own link is the slow one, asking twice only slows it more. So a second try goes to an idle
        donor, which gets more at once only as they prove quicker than the first."""
        if donor.asking.bit_count() > donor.won:
            return None
        usual = donor.link.seconds or max(other.link.seconds for other in self._donors.values())
        before = time.monotonic() - max(SECOND_TRY_SECONDS, 2 * usual)
        if self._super_seeds(donor) and not self._is_starved():
            before -= self._grace
        return next(
            (index for index, at in self._asked_at.items() if at < before and chunks >> index & 1), None
        )

    def _spare(self, donor: Donor, chunks: int, age: float, take: bool) -> int:
        """Those of a bootstrap's chunks that it may be asked for now."""
        others = self._others()
        if others and age < HEAD_START_SECONDS:
            return 0
        unique = free = chunks & ~on_offer(others)
        if super_seeds := self._super_seeds(donor):
            if self._is_starved():
                return unique or chunks
            free = unique & donor.assigned
            donor.assigned &= unique | ~chunks  # one that a link offers is on its way round already
            if self._thrifty:
                return free
        if free or age < (self._grace if super_seeds else SPARE_SECONDS) or self._shortfall.backlog():
            return free
        if take:
            self._shortfall.spend(self._chunk)
        return unique or chunks

    async def _pull(self, donor: Donor, group: asyncio.TaskGroup) -> None:
        while True:
            if self._choose(donor, take=False) is None:
                await donor.changed.wait()
                continue
            donor.queued = True
            await donor.link.acquire(self.background)
            donor.queued = False
            if (index := self._choose(donor, take=True)) is None:
                donor.link.release()
                continue
            again = index in self._asked_at
            donor.asking |= 1 << index
            self._asked_at[index] = time.monotonic()
            group.create_task(self._fetch(donor, index, again)).add_done_callback(self._settler(donor, index))

    def _settler(self, donor: Donor, index: int) -> Callable[[object], None]:
        def settle(_: object) -> None:  # a callback, since a task can be cancelled before it starts
            donor.link.release()
            donor.asking &= ~(1 << index)
            if not any(other.asking >> index & 1 for other in self._donors.values()):
                self._asked_at.pop(index, None)
            donor.changed.fire()
            self._changed.fire()

        return settle

    async def _fetch(self, donor: Donor, index: int, again: bool) -> None:
        request = GetChunk(payload=self.ref, index=index, insist=self._insisting)
        asked, limit = time.monotonic(), self._chunk + FRAMING
        try:
            data = (await self._client.call(donor.peer, request, Chunk, _seconds(limit), limit)).data
        except Refused as refusal:
            if refusal.code != "missing":
                raise
            donor.offered &= ~(1 << index)
            return
        assert self.hashes
        offset = index * self._chunk
        if len(data) != min(self._chunk, self.ref.size - offset) or not is_chunk(data, self.hashes, index):
            raise self._liar(donor)
        if os.pwrite(self._file, data, offset) != len(data):
            raise OSError(errno.ENOSPC, "the disk is full; free some space")
        if again and not self.have >> index & 1:
            donor.won += 1
        self.have |= 1 << index
        donor.delivered += 1
        self._progressed = donor.useful_at = time.monotonic()
        donor.link.record(self._progressed - asked, full=len(data) == self._chunk)
        self._peers.count_received(donor.peer, len(data))
        if not donor.spared:
            self._fed_at = self._progressed
            if self._shortfall.backlog() < MAX_GRACE_SECONDS:
                self._shortfall.spend(len(data))
        self._gained(self.ref)


def _seconds(size: int) -> float:
    return CHUNK_SECONDS + size / SLOWEST
