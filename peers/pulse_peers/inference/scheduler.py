"""The one thread that touches the model: it batches requests, and changes the weights between two tokens.

A request ends on the version that it began on. If it is still running at an update, the entries that the update
overwrites are saved (a `Swap`). The weights then alternate between the old version and the new one, so neither
updates nor new requests wait for it.

transformers' own continuous batching has one seed for all requests and gives only the chosen token's
log-probability, so it can't serve `seed` or `top_logprobs`.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from pulse_peers.inference.batch import Batch, BatchRow, Job
from pulse_peers.inference.interface import (
    CLOSED,
    OUTLIVED,
    PATIENCE_SECONDS,
    QueueFullError,
    UnavailableError,
)
from pulse_peers.inference.swap import Swap
from pulse_swarm.node.held_weights import HeldVersion

_LEAST_TURN_SECONDS = 0.25
_TURN_PER_EXCHANGE = 8  # so that moving the weights takes a small share of the time
_IDLE_SECONDS = 0.02


@dataclass(frozen=True)
class Limits:
    batch: int = 32
    """Choices generated at once."""
    cache_tokens: int = 65_536
    """Choices in the batch times the longest that any of them may become."""
    queue: int = 64
    """Requests that wait for a place in the batch."""
    drain_seconds: float = 1.0
    """How long an update lets running requests go on before it sets them aside."""
    patience_seconds: float = PATIENCE_SECONDS
    """How long an update waits for requests that it can't set aside, before it ends them."""


@dataclass
class _Update:
    write: Callable[[], object]
    version: HeldVersion
    swap: Swap | None
    room: int
    done: Future[float] = field(default_factory=Future)
    since: float | None = None
    awaited: list[BatchRow] | None = None
    """The rows that were running when this update began to hold requests back."""

    def waited(self) -> float:
        self.since = self.since or time.monotonic()
        return time.monotonic() - self.since


class Scheduler:
    def __init__(
        self, new_batch: Callable[[HeldVersion], Batch], version: HeldVersion, limits: Limits
    ) -> None:
        self._new_batch, self._limits = new_batch, limits
        self._newest = new_batch(version)
        self._past: list[tuple[Batch, Swap]] = []  # oldest first, each with the way to the version after it
        self._turn, self._next_visit = _LEAST_TURN_SECONDS, 0.0
        self._moving, self._wanted_still = threading.Lock(), False
        self._changed = threading.Condition()
        self._waiting: list[Job] = []
        self._update: _Update | None = None
        self._closed = False
        self.failure: Exception | None = None
        """What has stopped the scheduler for good, if it was not closed."""
        self._thread = threading.Thread(target=self._run, name="pulse-engine", daemon=True)
        self._thread.start()

    @property
    def version(self) -> HeldVersion:
        return self._newest.version

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                raise UnavailableError(CLOSED)
            self._waiting = [other for other in self._waiting if not other.cancelled]
            if len(self._waiting) >= self._limits.queue and not job.batch:
                raise QueueFullError(f"{len(self._waiting)} requests are waiting already. Try again shortly.")
            self._waiting.append(job)
            self._changed.notify()

    def update(
        self, write: Callable[[], object], version: HeldVersion, swap: Swap | None = None, room: int = 0
    ) -> float:
        """Call `write` between tokens, and return the seconds it took. One caller at a time.

        `swap` makes the same change, and lets requests be set aside while all swaps fit in `room` bytes.
        """
        with self._changed:
            if self._closed:
                raise UnavailableError(CLOSED)
            update = self._update = _Update(write, version, swap, room)
            self._changed.notify()
        return update.done.result()

    @contextmanager
    def pinned(self) -> Iterator[Batch]:
        """Within the block, jobs may name the present version's batch. Don't enter it during an update."""
        batch = self._newest
        with self._changed:
            batch.pins += 1
        try:
            yield batch
        finally:
            with self._changed:
                batch.pins -= 1

    @contextmanager
    def holding_still(self) -> Iterator[None]:
        """Within the block the weights stay at the newest version, and may be read. One caller at a time."""
        self._wanted_still = True  # locks are not fair, so the scheduler has to stand back
        try:
            with self._moving:
                yield
        finally:
            self._wanted_still = False

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    @property
    def _batches(self) -> list[Batch]:
        return [*(batch for batch, _ in self._past), self._newest]

    @property
    def _rows(self) -> list[BatchRow]:
        return [row for batch in self._batches for row in batch.rows]

    def _run(self) -> None:
        try:
            with torch.inference_mode():
                while self._wait_for_work():
                    visited = self._visit_past()
                    # Waiting requests start between any two updates, so updates can't starve them.
                    longest = self._try_update(self._update) if self._update else None
                    if not self._advance(self._newest, longest) and not visited:
                        with self._changed:
                            self._changed.wait(_IDLE_SECONDS)
        except Exception as error:
            self.failure = error
        finally:
            with self._changed:
                self._closed = True
            for job in [*self._waiting, *(row.job for row in self._rows)]:
                job.tell(UnavailableError(CLOSED))
            if self._update:
                self._update.done.set_exception(UnavailableError(CLOSED))

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or self._newest.rows or self._past or self._waiting or self._update
            )
            return not self._closed

    def _advance(self, batch: Batch, longest: int | None = None) -> bool:
        """Start what fits, and add a token to each row. Returns whether there was anything to do."""
        jobs = self._admit(batch, longest)
        if not jobs and not batch.rows:
            return False
        batch.start(jobs)
        batch.step()
        return True

    def _visit_past(self) -> bool:
        """Give older versions' requests their turn, if it is due."""
        while self._past and not self._past[0][0].in_use:
            del self._past[0]
        busy = sum(bool(b.rows) or any(job.batch is b for job in self._waiting) for b, _ in self._past)
        due = not self._newest.rows or time.monotonic() >= self._next_visit
        if not (busy and due and not self._wanted_still and self._moving.acquire(blocking=False)):
            return False
        try:
            for batch, swap in reversed(self._past):
                swap.exchange()
                until = time.monotonic() + self._turn / busy
                while self._advance(batch) and time.monotonic() < until and not self._closed:
                    pass
            started = time.monotonic()
            for _, swap in self._past:
                swap.exchange()
        finally:
            self._moving.release()
        self._turn = max(_LEAST_TURN_SECONDS, _TURN_PER_EXCHANGE * (time.monotonic() - started))
        self._next_visit = time.monotonic() + self._turn
        return True

    def _try_update(self, update: _Update) -> int | None:
        """Switch if the time has come. Returns the most tokens that a job starting now may ask for, if limited."""
        newest, waited = self._newest, update.waited()
        spare = update.room - sum(swap.nbytes for _, swap in self._past)
        swap = update.swap if update.swap and update.swap.nbytes <= spare else None
        if not self._past and not newest.in_use:
            self._switch(update, None)
            return None
        if swap and (not newest.rows or waited >= self._limits.drain_seconds):
            self._switch(update, swap)
            return None
        if not swap and waited >= self._limits.patience_seconds and not any(b.pins for b in self._batches):
            update.since = None
            for row in self._batches[0].rows:
                row.job.tell(UnavailableError(OUTLIVED))
        if not swap and (self._past or newest.pins):
            return None  # holding new requests back would not make those end sooner
        # Only a job that must end before the awaited rows could may start. So traffic can't starve an
        # update, and one long request does not hold up all short ones.
        update.awaited = list(newest.rows) if update.awaited is None else update.awaited
        return max((row.choice.remaining for row in update.awaited if row.live), default=0)

    def _switch(self, update: _Update, swap: Swap | None) -> None:
        # If a write fails the weights are of no version, and the exception closes the engine for good.
        started = time.perf_counter()
        if swap:
            swap.exchange()
            self._past.append((self._newest, swap))
        update.write()
        self._newest, self._update = self._new_batch(update.version), None
        update.done.set_result(time.perf_counter() - started)

    def _admit(self, batch: Batch, longest: int | None) -> list[Job]:
        """The batch's waiting jobs that start now, in order of arrival."""
        others = [other for other in self._batches if other is not batch]
        free_rows = self._limits.batch - sum(len(other.rows) for other in others)
        free_tokens = self._limits.cache_tokens - sum(len(other.rows) * other.width for other in others)
        count, width, admitted = len(batch.rows), batch.width, []
        with self._changed:
            for job in self._waiting:
                if job.cancelled or (longest is not None and job.max_tokens > longest and not job.batch):
                    continue
                if (job.batch or self._newest) is not batch:  # it came first, so its room is kept
                    free_rows -= len(job.choices)
                    free_tokens -= len(job.choices) * job.width
                    continue
                count, width = count + len(job.choices), max(width, job.width)
                if count > free_rows or count * width > free_tokens:
                    break
                admitted.append(job)
            self._waiting = [job for job in self._waiting if not job.cancelled and job not in admitted]
        return admitted
