"""What an engine tells one HTTP request, for as long as its client stays."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

T = TypeVar("T")

# The event loop holds its tasks only weakly.
_watchers: set[asyncio.Task[None]] = set()


async def listen(
    request: Request,
    submit: Callable[[Callable[[T | Exception], None]], Callable[[], None]],
    is_last: Callable[[T], bool],
) -> AsyncGenerator[T]:
    """`submit` takes a listener, which any thread may call, and returns a function that cancels."""
    events: asyncio.Queue[T | Exception] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def listener(event: T | Exception) -> None:
        loop.call_soon_threadsafe(events.put_nowait, event)

    cancel = submit(listener)

    async def watch() -> None:
        # This arrives when the client leaves, whether the request is queued, running or streaming.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        cancel()
        events.put_nowait(ClientDisconnect())

    watcher = asyncio.create_task(watch())
    _watchers.add(watcher)
    watcher.add_done_callback(_watchers.discard)
    try:
        while True:
            event = await events.get()
            if isinstance(event, Exception):
                raise event
            yield event
            if is_last(event):
                return
    finally:
        cancel()
        watcher.cancel()
