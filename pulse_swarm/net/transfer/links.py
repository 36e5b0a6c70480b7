"""How much to ask of one donor at once, over all downloads."""

import asyncio
import math
import time
from collections import deque

FIRST_WINDOW = 4
MAX_WINDOW = 16
QUEUE_SECONDS = 0.25  # of chunks that may wait on a link; heartbeats and votes wait behind them


class Link:
    """A window of chunks in flight. It grows while they take little longer than the quickest did, so that
    a far donor is kept busy and a slow one is not buried."""

    def __init__(self) -> None:
        self.window = FIRST_WINDOW
        self.seconds = 0.0  # that the latest chunk took
        self.delivered_at = 0.0
        self._quickest = math.inf
        self._in_flight = 0
        self._queues: tuple[deque[asyncio.Future[None]], ...] = (deque(), deque())

    async def acquire(self, background: bool) -> None:
        """Wait for a place in the window. Background downloads get only those that no other wants."""
        turn = asyncio.get_running_loop().create_future()
        self._queues[background].append(turn)
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self._in_flight -= 1
        # A turn of the loop lets a download that has just been served queue again first.
        asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        for queue in self._queues:
            while queue and self._in_flight < self.window:
                if not (turn := queue.popleft()).done():
                    self._in_flight += 1
                    turn.set_result(None)

    def record(self, seconds: float, full: bool) -> None:
        """A good chunk has arrived. A payload's short last chunk says little about the link."""
        self.delivered_at = time.monotonic()
        self.seconds = seconds if full else max(seconds, self.seconds / 2)
        if full:
            self._quickest = min(seconds, self._quickest)
            prompt = seconds < min(self._quickest, 2 * QUEUE_SECONDS) + QUEUE_SECONDS
            self.window = min(MAX_WINDOW, self.window + 1) if prompt else max(2, self.window - 1)
