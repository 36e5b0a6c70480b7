"""Asking a holder or a trainer for parts: over a direct link, or through a reachable peer where there is none."""

import asyncio
import time
from contextlib import suppress

from blake3 import blake3

from pulse_swarm.net.interfaces import ServerAccess
from pulse_swarm.net.transport.rpc import PeerFailure, Refused
from pulse_swarm.protocol.requests import Chunk, Done, Refusal
from pulse_swarm.protocol.slices import Deliver, GetParts, Relay

RELAYS = 2  # to which a peer that others cannot dial stays connected
CALL_SECONDS = 30.0
KEEP_SECONDS = 2.0
ROSTER_SECONDS = 2.0  # between two requests for the roster, to find a peer that we have not heard of


class Relaying:
    def __init__(self, swarm: ServerAccess) -> None:
        self._swarm, self._mesh = swarm, swarm.mesh
        self._roster_due = self._listed_at = 0.0
        self._reachable: list[bytes] = []

    def serve(self) -> None:
        """Pass requests on for others, and stay within their reach."""
        self._swarm.router.route(Relay, self._pass_on, need="inference")
        self._swarm.spawn(self._stay_reachable())

    def _relays_of(self, peer: bytes) -> list[bytes]:
        """Volunteers, by rendezvous hashing, so that both ends pick the same and the load is spread."""
        if time.monotonic() > self._listed_at + KEEP_SECONDS:
            present = (signed for signed in self._swarm.roster.present() if signed.body.reachable)
            self._reachable = [signed.signer for signed in present if signed.body.role != "bootstrap"]
            self._listed_at = time.monotonic()
        others = (relay for relay in self._reachable if relay != peer)
        return sorted(others, key=lambda relay: blake3(relay + peer).digest())[:RELAYS]

    async def _stay_reachable(self) -> None:
        swarm = self._swarm
        while True:
            await swarm.changed.until(lambda: swarm.chain.slices)
            if swarm.presence.current.reachable is False:
                await asyncio.gather(*map(self._mesh.reach, self._relays_of(swarm.identity.id)))
            await asyncio.sleep(KEEP_SECONDS)

    async def _send(self, peer: bytes, request: Deliver | GetParts, to: bytes) -> Chunk | Done:
        message = request if peer == to else Relay(to=to, request=request)
        if isinstance(request, GetParts):
            chunk = await self._swarm.client.call(peer, message, Chunk, CALL_SECONDS)
            self._mesh.count_received(peer, len(chunk.data))
            return chunk
        return await self._swarm.client.call(peer, message, Done)

    async def call(self, peer: bytes, request: Deliver | GetParts) -> Chunk | Done:
        """Raises PeerFailure. A server is the last resort, since someone pays for its traffic."""
        mesh = self._mesh
        await self._look_up(peer)
        if await mesh.reach(peer):
            try:
                return await self._send(peer, request, peer)
            except Refused:
                raise
            except PeerFailure:
                presence = self._swarm.roster.get(peer)
                if presence and presence.reachable:  # then it is gone or busy, and a relay would do no better
                    raise
        for relay in dict.fromkeys([*self._relays_of(peer), *mesh.connected_servers()]):
            if relay not in (peer, self._swarm.identity.id) and await mesh.reach(relay):
                try:
                    return await self._send(relay, request, peer)
                except Refused as refusal:
                    if refusal.code == "missing":  # which only the peer itself says
                        raise
                except PeerFailure:
                    pass
        raise PeerFailure("there is no way to that peer")

    async def _look_up(self, peer: bytes) -> None:
        servers = self._mesh.connected_servers()
        if servers and not self._swarm.roster.get(peer) and time.monotonic() > self._roster_due:
            self._roster_due = time.monotonic() + ROSTER_SECONDS + len(self._swarm.roster.present()) / 20
            await self._swarm.heartbeats.ask_roster(servers[0])

    async def _pass_on(self, _: bytes, relay: Relay) -> Chunk | Done | Refusal:
        transfer = self._swarm.transfer
        if self._swarm.chain.slices and relay.to in self._mesh.connected and not transfer.is_capped():
            with suppress(PeerFailure):
                try:
                    reply = await self._send(relay.to, relay.request, relay.to)
                except Refused as refusal:
                    return Refusal(code="missing" if refusal.code == "missing" else "busy")
                if isinstance(reply, Chunk):
                    await transfer.send(len(reply.data))
                return reply
        return Refusal(code="busy", text="that peer cannot pass it on")
