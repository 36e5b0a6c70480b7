"""Sends this peer's reports to every server, in order and in the background."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pulse_swarm.concurrency import BackgroundTasks, Signal, retry
from pulse_swarm.net.discovery.mesh import Mesh
from pulse_swarm.net.transport.rpc import Client, PeerFailure
from pulse_swarm.protocol.reports import Report, Standing
from pulse_swarm.telemetry.rounds import OPEN_ROUNDS

RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.5, 30.0
PARTING_SECONDS = 2.0
REPEATED = 4  # of the latest reports, for a server that is new, or may have died before it wrote them down


class Courier:
    """A server that is away gets the last rounds' reports when it is back. `answered` hears each reply."""

    def __init__(self, client: Client, mesh: Mesh, answered: Callable[[bytes, Standing], None]) -> None:
        self._client, self._mesh, self._answered = client, mesh, answered
        self._queues: dict[bytes, deque[Report]] = {}
        self._latest: deque[Report] = deque(maxlen=REPEATED)
        self._deliveries = BackgroundTasks()
        self._delivered = Signal()

    def send(self, report: Report) -> None:
        self._dispatch()
        self._latest.append(report)
        for queue in self._queues.values():
            queue.append(report)
        self._dispatch()

    async def run(self) -> None:
        def is_done() -> bool:
            return not any(self._queues.get(server) for server in self._mesh.connected_servers())

        try:
            while True:
                await asyncio.sleep(RETRY_SECONDS)
                self._dispatch()
        finally:  # a trainer exits right after its last round
            await self._delivered.until(is_done, PARTING_SECONDS)
            await self._deliveries.close()

    def _dispatch(self) -> None:
        """Keep a queue for each server, and a task for each connected one whose queue holds something."""
        self._queues = {
            server: self._queues[server] if server in self._queues else deque(self._latest, 2 * OPEN_ROUNDS)
            for server in self._mesh.servers()
        }
        connected = self._mesh.connected_servers()
        self._deliveries.cancel(unless=connected.__contains__)
        for server, queue in self._queues.items():
            if server not in connected:
                queue.extend(() if queue else self._latest)
            elif queue:
                deliver = partial(self._deliver, server, queue)
                self._deliveries.start(
                    server,
                    partial(
                        retry, deliver, PeerFailure, seconds=RETRY_SECONDS, longest=LONGEST_RETRY_SECONDS
                    ),
                )

    async def _deliver(self, server: bytes, queue: deque[Report]) -> None:
        while queue:
            report = queue[0]
            self._answered(server, await self._client.call(server, report, Standing))
            with suppress(ValueError):  # newer ones may have pushed it out meanwhile
                queue.remove(report)
        self._delivered.fire()
