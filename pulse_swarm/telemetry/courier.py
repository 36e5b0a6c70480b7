"""Getting reports to every hub, in order, with no one waiting for them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pulse_swarm.concurrency import BackgroundTasks, Signal
from pulse_swarm.net.discovery.mesh import Mesh
from pulse_swarm.net.transport.rpc import Client, PeerFailure, Refused
from pulse_swarm.protocol.reports import Standing
from pulse_swarm.protocol.wire import Extension
from pulse_swarm.telemetry.rounds import OPEN_ROUNDS

RETRY_SECONDS = 2.0
REFUSED_SECONDS = 60.0  # a hub that does not know the request may be upgraded
PARTING_SECONDS = 2.0


class Courier:
    """A hub that is away gets the last rounds' reports when it is back. `answered` hears each hub's reply."""

    def __init__(self, client: Client, mesh: Mesh, answered: Callable[[bytes, Standing], None]) -> None:
        self._client, self._mesh, self._answered = client, mesh, answered
        self._queues: dict[bytes, deque[Extension]] = {}
        self._resting: dict[bytes, float] = {}
        self._deliveries = BackgroundTasks()
        self._delivered = Signal()

    def send(self, report: Extension) -> None:
        self._queues = {
            hub: self._queues.get(hub, deque(maxlen=2 * OPEN_ROUNDS)) for hub in self._mesh.hubs()
        }
        for queue in self._queues.values():
            queue.append(report)
        self._start()

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(RETRY_SECONDS)
                self._start()
        finally:  # a trainer exits right after its last round
            self._start()
            await self._delivered.until(lambda: not self._due(), PARTING_SECONDS)
            await self._deliveries.close()

    def _due(self) -> list[bytes]:
        now, connected = time.monotonic(), self._mesh.connected
        waiting = [hub for hub, queue in self._queues.items() if queue and hub in connected]
        return [hub for hub in waiting if self._resting.get(hub, 0) <= now]

    def _start(self) -> None:
        for hub in self._due():
            self._deliveries.start(hub, self._deliver, hub, self._queues[hub])

    async def _deliver(self, hub: bytes, queue: deque[Extension]) -> None:
        try:
            while queue:
                report = queue[0]
                self._answered(hub, await self._client.call(hub, report, Standing))
                with suppress(ValueError):  # newer ones may have pushed it out meanwhile
                    queue.remove(report)
        except PeerFailure as error:
            refused = isinstance(error, Refused) and error.code != "busy"
            self._resting[hub] = time.monotonic() + (REFUSED_SECONDS if refused else RETRY_SECONDS / 2)
        self._delivered.fire()
