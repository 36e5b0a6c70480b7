"""Payloads between peers: the downloads under way, and serving what is held or arriving."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from pulse_swarm.concurrency import BackgroundTasks, Notice, Signal, cancel_all, retry
from pulse_swarm.net.limits import MAX_UPLOAD_BACKLOG_SECONDS, Bucket
from pulse_swarm.net.transfer.donor import Donors
from pulse_swarm.net.transfer.download import Download, Unavailable, bitmap
from pulse_swarm.net.transport.rpc import Client
from pulse_swarm.protocol.requests import Chunk, GetChunk, Have, Holding, Refusal
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.payloads import PASSING_ERRORS, Store, chunk_count, chunk_size, is_chunk

log = logging.getLogger(__name__)

MAX_DOWNLOADS = 32
PATIENCE_SECONDS = 20.0
WAIT_SECONDS = 1.0  # that a Have waits for a wanted chunk
FAIR_PACE = 1_000_000  # bytes a second; a bootstrap is spared while other donors give this much
SPREAD_SECONDS = 30.0  # of no demand for a payload, after which its chunks are offered afresh
PROGRESS_SECONDS = 5.0
_MISSING = Refusal(code="missing")
_CAPPED = Refusal(code="busy", text="the uplink is at its cap")


class _Served(NamedTuple):
    once: int = 0
    twice: int = 0
    at: float = 0.0


class Transfer:
    """A volunteer offers each chunk twice and then leaves it to those who got it, unless asked to insist.
    A bootstrap (`generous`) offers everything always and is asked last. It also super-seeds: it assigns each
    chunk to one peer, which passes it on to the others."""

    def __init__(
        self, store: Store, client: Client, peers: Donors, generous: bool, max_upload: float | None
    ) -> None:
        self._store, self._client, self._peers, self._generous = store, client, peers, generous
        self._uplink = Bucket(max_upload, burst=0.25) if max_upload else None
        self._shortfall = Bucket(FAIR_PACE, burst=0.25)
        self._downloads: dict[Ref, tuple[Download, asyncio.Task[None]]] = {}
        self._waiters: Counter[Ref] = Counter()
        self._room = asyncio.Semaphore(MAX_DOWNLOADS)
        self._arrivals: WeakValueDictionary[Ref, Signal] = WeakValueDictionary()
        self._served: dict[Ref, _Served] = {}
        self._assigned: dict[Ref, tuple[int, float]] = {}  # the chunks, and when the last was asked for
        self._background = BackgroundTasks()
        self.uploaded: Counter[Ref] = Counter()
        self.sent = 0  # bytes of payloads and of parts
        self.progress = ""  # of a download that is taking a while
        self.stored = Signal()
        self.disk = Notice("there is room on the disk again")

    @property
    def busy_with(self) -> Iterable[Ref]:
        return self._waiters.keys()

    def is_in_demand(self, ref: Ref) -> bool:
        return bool(self._lately(ref).once)

    def forget_dropped(self) -> None:
        for ref in [ref for ref in self._served if not self._store.holds(ref) and ref not in self._downloads]:
            del self._served[ref], self.uploaded[ref]

    async def close(self) -> None:
        await self._background.close()
        await cancel_all(task for _, task in self._downloads.values())

    # Fetching

    async def fetch(
        self,
        ref: Ref,
        hints: Iterable[bytes] = (),
        background: bool = False,
        patience: float = PATIENCE_SECONDS,
    ) -> None:
        """Return once the store holds the payload. Raises Unavailable if nothing arrives for `patience`
        seconds, or OSError if it does not fit; the good chunks are kept either way."""
        self._waiters[ref] += 1
        try:
            while not self._store.holds(ref):
                if ref not in self._downloads:
                    download = Download(
                        ref, self._store, self._client, self._peers, self._shortfall, self._gained
                    )
                    task = asyncio.create_task(self._download(download))
                    task.add_done_callback(lambda _: self._downloads.pop(ref))
                    self._downloads[ref] = (download, task)
                download, task = self._downloads[ref]
                download.hints |= frozenset(hints)
                download.background &= background
                await asyncio.wait([task], timeout=patience / 4)
                if task.done() and not task.cancelled():
                    task.result()
                elif not task.done() and download.stalled() > patience:
                    raise Unavailable(f"no peer that is online supplies payload {ref.id.hex()[:12]}")
        finally:
            self._waiters[ref] -= 1
            if not self._waiters[ref]:
                del self._waiters[ref]
                if ref in self._downloads:
                    self._downloads[ref][1].cancel()

    async def _download(self, download: Download) -> None:
        try:
            async with self._room:
                await download.run()
            self.disk.set(None)
        except OSError as error:
            self.disk.set(error.strerror or str(error))
            raise
        finally:
            self._gained(download.ref)
            self.stored.fire()

    async def fetch_all(self, wanted: Sequence[tuple[Ref, Iterable[bytes]]], what: str) -> None:
        """Fetch payloads that are about to be read, and check those that were already on disk."""
        refs = {ref for ref, _ in wanted}
        room = asyncio.Semaphore(MAX_DOWNLOADS // 2)

        async def fetch(ref: Ref, hints: Iterable[bytes]) -> None:
            async with room:
                if self._store.holds(ref):
                    await asyncio.to_thread(self._store.verify, ref)
                await self.fetch(ref, hints)

        tasks = [asyncio.create_task(fetch(*pair)) for pair in wanted]
        progress = asyncio.create_task(self._report(refs, what))
        try:
            await asyncio.gather(*tasks)
        finally:
            await cancel_all([*tasks, progress])
            self.progress = ""

    def received(self, ref: Ref) -> int:
        return min(ref.size, self._offered(ref, insist=True).bit_count() * chunk_size(ref.size))

    async def _report(self, refs: set[Ref], what: str) -> None:
        total, done = sum(ref.size for ref in refs), sum(map(self.received, refs))
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            before, done = done, sum(map(self.received, refs))
            rate = (done - before) / PROGRESS_SECONDS
            left = f"{(total - done) / rate:.0f} s left" if rate > 0 else "looking for a donor"
            self.progress = f"fetching {what}: {done / 1e6:.1f} of {total / 1e6:.1f} MB, {left}"
            log.info("%s", self.progress)

    def want(self, purpose: str, wanted: dict[Ref, frozenset[bytes]], background: bool = False) -> None:
        """Fetch these unattended, and stop fetching what was wanted for this purpose before."""
        self._background.cancel(unless=lambda key: key[0] != purpose or key[1] in wanted)
        for ref, hints in wanted.items():
            if not self._store.holds(ref):
                fetch = partial(self.fetch, ref, hints, background)
                self._background.start((purpose, ref), retry, fetch, Unavailable, OSError)

    # Serving

    def _gained(self, ref: Ref) -> None:
        if signal := self._arrivals.get(ref):
            signal.fire()

    def _offered(self, ref: Ref, insist: bool) -> int:
        if self._store.holds(ref):
            chunks = (1 << chunk_count(ref.size)) - 1
        else:
            chunks = self._downloads[ref][0].have if ref in self._downloads else 0
        return chunks if insist or self._generous else chunks & ~self._lately(ref).twice

    def _lately(self, ref: Ref) -> _Served:
        served = self._served.get(ref)
        return served if served and time.monotonic() - served.at < SPREAD_SECONDS else _Served()

    async def _hashes(self, ref: Ref) -> bytes | None:
        if not self._store.holds(ref):
            return self._downloads[ref][0].hashes if ref in self._downloads else None
        if self._store.cached_hashes(ref) is None:
            self._background.start(("verify", ref), self._verify, ref)
            await self.stored.until(
                lambda: self._store.cached_hashes(ref) is not None or not self._store.holds(ref)
            )
        return self._store.cached_hashes(ref)

    async def _verify(self, ref: Ref) -> None:
        await retry(partial(asyncio.to_thread, self._store.verify, ref), OSError, seconds=WAIT_SECONDS)
        self.stored.fire()

    def is_capped(self) -> bool:
        return self._uplink is not None and self._uplink.backlog() > MAX_UPLOAD_BACKLOG_SECONDS

    async def _pace(self, size: int) -> None:
        if self._uplink:
            self._uplink.spend(size)
            await asyncio.sleep(self._uplink.backlog())

    async def send(self, size: int) -> None:
        """Wait until the uplink has room for so many bytes of a payload or a part."""
        self.sent += size
        await self._pace(size)

    async def answer_have(self, _: bytes, request: Have) -> Holding | Refusal:
        ref, wanted = request.payload, int.from_bytes(request.wanted, "little")
        signal = self._arrivals.setdefault(ref, Signal())
        if not await signal.until(lambda: self._offered(ref, request.insist) & wanted, WAIT_SECONDS):
            return Holding()
        hashes = await self._hashes(ref) if request.hashes else None
        if hashes:
            if self.is_capped():
                return _CAPPED
            await self._pace(len(hashes))
        offered = self._offered(ref, request.insist) & wanted
        assigned = self._assign(ref, offered, request.assign) if request.assign and offered else 0
        return Holding(chunks=bitmap(offered), hashes=hashes, assigned=bitmap(assigned))

    def _assign(self, ref: Ref, offered: int, count: int) -> int:
        """The first `count` of the offered chunks that have not lately been assigned to anyone."""
        now = time.monotonic()
        self._assigned = {
            ref: known for ref, known in self._assigned.items() if now - known[1] < SPREAD_SECONDS
        }
        taken, chosen = self._assigned.get(ref, (0, now))[0], 0
        left = offered & ~taken
        while left and chosen.bit_count() < count:
            chosen, left = chosen | left & -left, left & left - 1
        self._assigned[ref] = (taken | chosen, now)
        return chosen

    async def answer_chunk(self, _: bytes, request: GetChunk) -> Chunk | Refusal:
        ref, index = request.payload, request.index
        hashes = await self._hashes(ref)
        if not hashes or not self._offered(ref, request.insist) >> index & 1:
            return _MISSING
        if self.is_capped():
            return _CAPPED
        data = self._read(ref, index)
        if data is None:
            return _MISSING
        if not is_chunk(data, hashes, index):
            if self._store.holds(ref):
                self._store.discard(ref)
            return _MISSING
        once, twice, _at = self._lately(ref)
        self._served[ref] = _Served(once | 1 << index, twice | once & 1 << index, time.monotonic())
        self.uploaded[ref] += len(data)
        await self.send(len(data))
        return Chunk(data=data)

    def _read(self, ref: Ref, index: int) -> bytes | None:
        """None if the file cannot be read for now."""
        try:
            if not self._store.holds(ref):
                return self._downloads[ref][0].read(index)
            with self._store.path(ref).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), chunk_size(ref.size), index * chunk_size(ref.size))
        except OSError as error:
            return None if error.errno in PASSING_ERRORS else b""
