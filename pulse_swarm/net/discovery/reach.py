"""Whether others can dial this peer, found by asking a server to try."""

import asyncio
import random
from collections.abc import Callable, Sequence

from pulse_swarm.net.discovery.mesh import Mesh
from pulse_swarm.net.transport.daemon import DIAL_SECONDS, Daemon
from pulse_swarm.net.transport.rpc import CALL_SECONDS, Client, PeerFailure
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.requests import DialBack, Dialled, Refusal

MAX_DIALS = 64
RETRY_SECONDS = 5.0
RECHECK_SECONDS = 600.0


async def ask_to_dial(client: Client, server: bytes, port: int) -> Dialled:
    return await client.call(server, DialBack(port=port), Dialled, DIAL_SECONDS + CALL_SECONDS)


class Reach:
    def __init__(self, daemon: Daemon, client: Client, mesh: Mesh, announces: bool) -> None:
        self._daemon, self._client, self._mesh, self._announces = daemon, client, mesh, announces
        self._dialling: set[bytes] = set()

    async def answer(self, peer: bytes, request: DialBack) -> Dialled | Refusal:
        """The asker chooses the port but never the host, so it cannot have a third party probed."""
        if peer in self._dialling or len(self._dialling) >= MAX_DIALS:
            return Refusal(code="busy", text="too many dials")
        self._dialling.add(peer)
        try:
            host, reached = await self._daemon.dial_back(peer, request.port)
        except PeerFailure:
            return Refusal(code="missing")
        finally:
            self._dialling.remove(peer)
        return Dialled(host=host, reached=reached)

    async def run(self, report: Callable[[bool], None]) -> None:
        while True:
            addresses = self._mesh.own_addresses()
            verdict = await self._check(addresses) if addresses else False
            if verdict is not None:
                report(verdict)
            for _ in range(1 if verdict is None else int(RECHECK_SECONDS / RETRY_SECONDS)):
                await asyncio.sleep(RETRY_SECONDS)
                if addresses != self._mesh.own_addresses():
                    break

    async def _check(self, addresses: Sequence[Address]) -> bool | None:
        servers = self._mesh.connected_servers
        if not await self._mesh.changed.until(servers, RETRY_SECONDS):
            return None
        try:
            dialled = await ask_to_dial(self._client, random.choice(servers()), addresses[0].port)
        except PeerFailure:
            return None
        # A forwarded port helps no one unless the peer also lists the address that leads to it.
        return dialled.reached and (self._announces or dialled.host in [own.host for own in addresses])
