"""Small pieces of asyncio that the network code shares."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


async def retry(
    attempt: Callable[[], Awaitable[T]],
    *errors: type[Exception],
    until: Callable[[T], object] = lambda _: True,
    seconds: float = 1.0,
    longest: float = 0.0,
    attempts: int | None = None,
    on_error: Callable[[Exception], object] = lambda _: None,
) -> T:
    """Call `attempt` until it raises none of `errors` and gives a result that `until` accepts.

    The pause between calls starts at `seconds`, and doubles up to `longest`. `on_error` sees each error that
    will be tried again. The last of a limited number of `attempts` is final, whatever its outcome.
    """
    for number in count(1):
        if number == attempts:
            break
        try:
            if until(result := await attempt()):
                return result
        except errors as error:
            on_error(error)
        await asyncio.sleep(seconds)
        seconds = max(seconds, min(longest, 2 * seconds))
    return await attempt()


def in_daemon_thread(work: Callable[..., T], *args: object) -> Future[T]:
    """For work that may hang. An executor's threads would keep the process from exiting until it was done."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def keeping_cancellation() -> Iterator[None]:
    """Raise a cancellation that the block swallowed, or its task would run on and a stop wait for ever.

    Hivemind uses `asyncio.wait_for`, which on Python 3.11 drops one that comes together with the result.
    """
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


async def race(work: Coroutine[Any, Any, T], rival: Coroutine[Any, Any, object]) -> asyncio.Task[T]:
    """Run both until either ends. The task of `work` is returned finished, or cancelled if `rival` ended first."""
    tasks = asyncio.create_task(work), asyncio.create_task(rival)
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(tasks)
    return tasks[0]


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Signal:
    """Wakes whoever waits at the moment it fires."""

    def __init__(self) -> None:
        self._event = asyncio.Event()
        self.listeners: list[Callable[[], None]] = []

    def fire(self) -> None:
        self._event.set()
        self._event = asyncio.Event()
        for listener in self.listeners:
            listener()

    async def wait(self, seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()
        return bool(condition())


class BackgroundTasks:
    """Background tasks, at most one for each key. One that fails is logged and ends nothing else."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[object]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, key: Hashable, work: Callable[..., Coroutine[Any, Any, object]], *args: object) -> None:
        if key not in self._tasks:
            task = self._tasks[key] = asyncio.create_task(work(*args))
            task.add_done_callback(lambda _: self._finish(key, task))

    def _finish(self, key: Hashable, task: asyncio.Task[object]) -> None:
        del self._tasks[key]
        if not task.cancelled() and task.exception():
            log.error("a background task failed", exc_info=task.exception())

    def cancel(self, unless: Callable[[Any], bool] = lambda _: False) -> None:
        for key, task in self._tasks.items():
            if not unless(key):
                task.cancel()

    async def close(self) -> None:
        await cancel_all(self._tasks.values())


class Notice:
    """A condition that is logged when it changes, not each time it is seen."""

    def __init__(self, recovery: str) -> None:
        self.text: str | None = None
        self._recovery = recovery

    def set(self, text: str | None) -> None:
        if text != self.text:
            log.log(logging.WARNING if text else logging.INFO, "%s", text or self._recovery)
        self.text = text
