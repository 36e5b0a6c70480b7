"""The one thread that touches the model: it batches requests, and changes weights between them.

transformers' own continuous batching has one seed for all requests and gives only the chosen token's
log-probability, so it can't serve `seed` or `top_logprobs`.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pulse_peers.inference.choice import Choice
from pulse_peers.inference.interface import Listener, Piece, QueueFullError, UnavailableError
from pulse_swarm.models.loading import is_out_of_memory
from pulse_swarm.node.held_weights import HeldVersion
from pulse_swarm.rl.decoder import Decoder

logger = logging.getLogger(__name__)

_CLOSED = "The server is shutting down. Try again once it is back."


@dataclass(frozen=True)
class Limits:
    batch: int = 32
    """Choices generated at once."""
    cache_tokens: int = 65_536
    """Choices in the batch times the longest that any of them may become."""
    queue: int = 64
    """Requests that wait for a place in the batch."""


@dataclass(eq=False)
class Job:
    """A request. Its choices start together, which is what keeps them on one version."""

    prompts: Sequence[Sequence[int]]
    choices: Sequence[Choice]
    max_tokens: int
    listener: Listener
    cancelled: bool = False

    @property
    def width(self) -> int:
        return max(map(len, self.prompts)) + self.max_tokens

    def tell(self, event: Piece | Exception) -> None:
        if self.cancelled:
            return
        self.cancelled = isinstance(event, Exception)
        try:
            self.listener(event)
        except RuntimeError:  # The listener's event loop has closed.
            self.cancelled = True


@dataclass
class _Row:
    job: Job
    choice: Choice
    token: int = 0

    @property
    def live(self) -> bool:
        return self.choice.remaining > 0 and not self.job.cancelled


@dataclass
class _Update:
    write: Callable[[], object]
    version: HeldVersion
    done: Future[float] = field(default_factory=Future)
    awaited: list[_Row] | None = None
    """The rows that were running when the scheduler first saw this update."""


class Scheduler:
    def __init__(self, new_decoder: Callable[[], Decoder], version: HeldVersion, limits: Limits) -> None:
        self.version = version
        self._new_decoder, self._limits = new_decoder, limits
        self._decoder = new_decoder()
        self._rows: list[_Row] = []
        self._changed = threading.Condition()
        self._waiting: list[Job] = []
        self._update: _Update | None = None
        self._closed = False
        self.failure: Exception | None = None
        """What has stopped the scheduler for good, if it was not closed."""
        self._thread = threading.Thread(target=self._run, name="pulse-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job, always_queue: bool = False) -> None:
        with self._changed:
            if self._closed:
                raise UnavailableError(_CLOSED)
            self._waiting = [other for other in self._waiting if not other.cancelled]
            if len(self._waiting) >= self._limits.queue and not always_queue:
                raise QueueFullError(f"{len(self._waiting)} requests are waiting already. Try again shortly.")
            self._waiting.append(job)
            self._changed.notify()

    def update(self, write: Callable[[], object], version: HeldVersion) -> float:
        """Call `write` once no request is running, and return the seconds it took. One caller at a time."""
        with self._changed:
            if self._closed:
                raise UnavailableError(_CLOSED)
            update = self._update = _Update(write, version)
            self._changed.notify()
        return update.done.result()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        try:
            with torch.inference_mode():
                while self._wait_for_work():
                    update = self._update
                    if update and not self._rows:
                        self._switch(update)
                        # Whoever waits now goes before the next update, so updates can't starve traffic.
                        update = None
                    self._start(self._admit(update))
                    self._step()
        except Exception as error:
            self.failure = error
        finally:
            with self._changed:
                self._closed = True
            for job in [*self._waiting, *(row.job for row in self._rows)]:
                job.tell(UnavailableError(_CLOSED))
            if self._update:
                self._update.done.set_exception(UnavailableError(_CLOSED))

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._rows or self._waiting or self._update)
            return not self._closed

    def _switch(self, update: _Update) -> None:
        # If a write fails the weights are of no version, and the exception closes the engine for good.
        started = time.perf_counter()
        update.write()
        self._decoder = self._new_decoder()
        self.version, self._update = update.version, None
        update.done.set_result(time.perf_counter() - started)

    def _admit(self, update: _Update | None) -> list[Job]:
        """The waiting jobs that start now, in order of arrival."""
        allowed = None
        if update:
            # Only a job that must end before the awaited rows could may start. So traffic can't starve an
            # update, and one long request does not hold up all short ones.
            update.awaited = list(self._rows) if update.awaited is None else update.awaited
            allowed = max((row.choice.remaining for row in update.awaited if row.live), default=0)
        count, width = len(self._rows), max((row.job.width for row in self._rows), default=0)
        admitted = []
        with self._changed:
            for job in self._waiting:
                if job.cancelled or (allowed is not None and job.max_tokens > allowed):
                    continue
                count, width = count + len(job.choices), max(width, job.width)
                if count > self._limits.batch or count * width > self._limits.cache_tokens:
                    break
                admitted.append(job)
            self._waiting = [job for job in self._waiting if not job.cancelled and job not in admitted]
        return admitted

    def _start(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        try:
            logits = self._decoder.add([prompt for job in jobs for prompt in job.prompts])
        except Exception as error:
            self._fail(jobs, error)
            return
        rows = [_Row(job, choice) for job in jobs for choice in job.choices]
        self._rows += rows
        self._advance(rows, logits)

    def _step(self) -> None:
        try:
            if self._drop_finished():
                self._advance(self._rows, self._decoder.step([row.token for row in self._rows]))
                self._drop_finished()
        except Exception as error:
            self._fail([row.job for row in self._rows], error)
            self._rows, self._decoder = [], self._new_decoder()

    def _advance(self, rows: list[_Row], logits: Tensor) -> None:
        for row, row_logits in zip(rows, logits.cpu(), strict=True):
            try:
                row.token, piece = row.choice.advance(row_logits, self.version)
            except Exception as error:
                self._fail([row.job], error)
            else:
                row.job.tell(piece)

    def _drop_finished(self) -> bool:
        live = [i for i, row in enumerate(self._rows) if row.live]
        self._decoder.keep(live)
        self._rows = [self._rows[i] for i in live]
        return bool(live)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        if is_out_of_memory(error):
            error = UnavailableError("The server ran out of memory. Try again with a shorter request.")
        else:
            logger.error("Generation failed", exc_info=error)
        for job in jobs:
            job.tell(error)
        if isinstance(error, torch.AcceleratorError):
            raise error  # the GPU's context is lost for good, and every later request would fail too
