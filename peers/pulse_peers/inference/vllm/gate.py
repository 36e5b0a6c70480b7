"""Keeps requests and updates of the weights apart, so that one version writes each reply.

vLLM's own pause can't do that alone: it either refuses new requests or lets a reply span two versions.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pulse_peers.inference.interface import PATIENCE_SECONDS
from pulse_swarm.concurrency import Signal

BRIEF_SECONDS, LULL_SECONDS = 2.0, 30.0


class Gate:
    def __init__(self) -> None:
        self._shut = False
        self._running: set[asyncio.Task[Any]] = set()
        self._changed = Signal()

    @asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        """No update happens within the block. One that runs out of patience cancels the task."""
        await self._changed.until(lambda: not self._shut)
        task = asyncio.current_task()
        assert task
        self._running.add(task)
        try:
            yield
        finally:
            self._running.remove(task)
            self._changed.fire()

    @asynccontextmanager
    async def update(self) -> AsyncIterator[None]:
        """No request runs within the block. One caller at a time."""
        try:
            # Short replies end at once. A long one should not hold up everyone else, so then a lull is awaited.
            for shut, seconds in [(True, BRIEF_SECONDS), (False, LULL_SECONDS), (True, PATIENCE_SECONDS)]:
                self._set(shut)
                if await self._changed.until(lambda: not self._running, seconds):
                    break
            self._set(True)
            for task in self._running:
                task.cancel()
            await self._changed.until(lambda: not self._running)
            yield
        finally:
            self._set(False)

    def _set(self, shut: bool) -> None:
        self._shut = shut
        self._changed.fire()
