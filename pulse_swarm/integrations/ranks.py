"""The processes of a torch.distributed job, acting as one peer. Rank 0 runs it and takes every decision.

They agree through the job's key-value store and not by collectives, for three reasons: a round can outlast
NCCL's timeout, a collective that one rank never enters hangs the rest, and rank 0 may be on its own.
"""

import itertools
import json
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar, cast

import torch.distributed as dist

from pulse_swarm.errors import PulseError

T = TypeVar("T")

SILENCE_SECONDS = 300.0  # after which a rank is taken for dead
MEETING_SECONDS = 1800.0  # that ranks wait for a live one to make the same call; gloo's own limit
_BEAT_SECONDS = 0.5
_PARTING_SECONDS = 10.0

_made: dict[str, Iterator[int]] = defaultdict(itertools.count)


class Ranks:
    """One for each `owner`, such as a Publisher, that a rank makes. Outside a job it is a lone rank 0."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self.many = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self._rank, self._size = (dist.get_rank(), dist.get_world_size()) if self.many else (0, 1)
        self.leads = self._rank == 0
        self._calls: Counter[str] = Counter()
        self._left = threading.Event()
        if self.many:
            assert dist.group.WORLD
            prefix = f"pulse-swarm/{owner}/{next(_made[owner])}"
            self._store = dist.PrefixStore(  # type: ignore[attr-defined]
                prefix, dist.group.WORLD.get_group_store()
            )
            if self._store.add(f"beat/{self._rank}", 1) > 1:  # its keys would pass for this attempt's
                raise PulseError(
                    "torchrun has restarted this job on the last attempt's store; "
                    "start it with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
                )
            self._beating = threading.Thread(target=self._beat, name="pulse-swarm-rank", daemon=True)
            self._beating.start()

    def from_leader(self, call: str, action: Callable[[], T]) -> T:
        """Rank 0 acts, and waits for nobody. The others get its result, by way of JSON, or its failure."""
        if not self.many:
            return action()
        key = self._next_key(call)
        if self.leads:
            try:
                result = action()
            except BaseException as error:
                with suppress(RuntimeError):
                    self._store.set(key, json.dumps({"error": str(error) or type(error).__name__}))
                raise
            with _job_errors():
                self._store.set(key, json.dumps({"result": result}))
            return result
        with _job_errors():
            self._wait(lambda: self._store.check([key]), [0], call)
            answer = json.loads(self._store.get(key))
            self._delete_if_last(key, self._size - 1)
        if "error" in answer:
            raise PulseError(f"rank 0 has failed: {answer['error']}")
        return cast(T, answer["result"])

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """Enter the block, and its collectives, only once every rank is about to."""
        if not self.many:
            yield
            return
        key, deadline = self._next_key(f"{call}/meeting"), time.monotonic() + MEETING_SECONDS

        def all_here() -> bool:
            if time.monotonic() > deadline:
                raise PulseError(f"some ranks have not called `{call}`; call it on every rank")
            return self._store.add(key, 0) == self._size

        with _job_errors():
            self._store.add(key, 1)
            self._wait(all_here, self._others(), call)
            self._delete_if_last(key, self._size)
        yield

    def leave(self) -> None:
        """Whoever waits for this rank then fails at once."""
        if not self.many or self._left.is_set():
            return
        self._left.set()
        self._beating.join()
        with suppress(RuntimeError):
            self._store.set(f"left/{self._rank}", "")
            # Rank 0's process may be the store's server, and the others still have its last answer to read.
            awaited = [f"left/{rank}" for rank in self._others() if self.leads and self._beats(rank)]
            deadline = time.monotonic() + _PARTING_SECONDS
            while awaited and not self._store.check(awaited) and time.monotonic() < deadline:
                time.sleep(0.02)

    def _others(self) -> list[int]:
        return [rank for rank in range(self._size) if rank != self._rank]

    def _next_key(self, call: str) -> str:
        """Calls are counted by kind, so one that only rank 0 makes puts no other out of step."""
        self._calls[call] += 1
        return f"{call}/{self._calls[call]}"

    def _delete_if_last(self, key: str, readers: int) -> None:
        if self._store.add(f"{key}/read", 1) == readers:
            self._store.delete_key(key)
            self._store.delete_key(f"{key}/read")

    def _beat(self) -> None:
        with suppress(RuntimeError):
            while not self._left.wait(_BEAT_SECONDS):
                self._store.add(f"beat/{self._rank}", 1)

    def _beats(self, rank: int) -> int:
        return int(self._store.add(f"beat/{rank}", 0))

    def _wait(self, condition: Callable[[], bool], ranks: Iterable[int], call: str) -> None:
        pause, looked = 0.0005, time.monotonic()
        heard = dict.fromkeys(ranks, (0, looked))
        while not condition():
            time.sleep(pause := min(2 * pause, 0.05))
            if (now := time.monotonic()) < looked + _BEAT_SECONDS:
                continue
            looked = now
            for rank, (beats, since) in heard.items():
                if self._store.check([f"left/{rank}"]) and not condition():
                    raise PulseError(f"rank {rank} has closed its {self._owner}, so `{call}` cannot go on")
                if (newest := self._beats(rank)) != beats:
                    heard[rank] = newest, now
                elif now > since + SILENCE_SECONDS:
                    raise PulseError(
                        f"rank {rank} has died or frozen; start the job again"
                        if beats
                        else f"rank {rank} has no {self._owner}; make one on every rank"
                    )


@contextmanager
def _job_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise PulseError(f"the job's other ranks are out of reach ({cause}); start it again") from None
