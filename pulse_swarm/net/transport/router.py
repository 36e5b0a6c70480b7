"""The answering side of the streams: who may ask what, and how much."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from pulse_swarm.concurrency import race
from pulse_swarm.net import limits
from pulse_swarm.net.transport.rpc import Streams, Traffic
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.invites import Grant, Pass
from pulse_swarm.protocol.requests import PROTOCOL_NUMBER, Hello, Refusal, Welcome
from pulse_swarm.protocol.wire import BadMessage, M, Message, decode

log = logging.getLogger(__name__)

UPGRADE_HERE = (
    "that peer runs a newer pulse-swarm; upgrade this one, with the line that the organiser's "
    "`pulse-swarm invite` prints"
)
UPGRADE_THERE = "that peer runs an older pulse-swarm; ask the organiser or its owner to upgrade it"
IDLE_SECONDS = 10.0
WRITE_SECONDS = 60.0
_BUSY = Refusal(code="busy", text="too many requests")


class Router:
    def __init__(self, chain: Chain, traffic: Traffic) -> None:
        self._chain, self._traffic = chain, traffic
        self._routes: dict[
            type[Message], tuple[Callable[[bytes, Any], Awaitable[Message]], Grant | None]
        ] = {}
        self._greeted: dict[bytes, Pass | None] = {}  # with the invite that each peer showed
        self._mismatched: set[bytes] = set()  # members whose protocol differs, so that each is logged once
        self._streams: Counter[bytes] = Counter()
        self._strangers: dict[Streams, bytes] = {}  # oldest first
        self._rates = limits.Rates(limits.REQUESTS_PER_SECOND)
        self._stranger_rates = limits.Rates(limits.STRANGER_REQUESTS_PER_SECOND)

    def route(
        self, kind: type[M], handler: Callable[[bytes, M], Awaitable[Message]], need: Grant | None = None
    ) -> None:
        self._routes[kind] = (handler, need)

    def _is_known(self, peer: bytes) -> bool:
        return peer in self._greeted or self._chain.is_member(peer, "inference")

    async def serve(self, peer: bytes, streams: Streams) -> None:
        self._streams[peer] += 1
        try:
            with suppress(OSError, EOFError):
                if self._admit(peer, streams):
                    await self._converse(peer, streams)
                else:
                    await self._write(streams, _BUSY)
        finally:
            self._strangers.pop(streams, None)
            self._streams[peer] -= 1
            if not self._streams[peer]:
                del self._streams[peer]

    def _admit(self, peer: bytes, streams: Streams) -> bool:
        if self._streams[peer] > limits.MAX_STREAMS_PER_PEER:
            return False
        if self._streams.total() > limits.MAX_STREAMS and peer not in self._chain.voters:
            return False
        if not self._is_known(peer):
            self._strangers[streams] = peer
        if len(self._strangers) > limits.MAX_STRANGER_STREAMS:
            # The greediest stranger makes room, or a few idle ones could keep every newcomer out.
            greediest = Counter(self._strangers.values()).most_common(1)[0][0]
            oldest = next(held for held, holder in self._strangers.items() if holder == greediest)
            del self._strangers[oldest]
            oldest[1].close()
        return True

    async def _write(self, streams: Streams, reply: Message) -> None:
        async with asyncio.timeout(WRITE_SECONDS):
            await self._traffic.write(streams[1], reply)

    async def _converse(self, peer: bytes, streams: Streams) -> None:
        try:
            while True:
                async with asyncio.timeout(IDLE_SECONDS):
                    data = await self._traffic.read(streams[0], limits.MAX_REQUEST_BYTES)
                if not (self._rates if self._is_known(peer) else self._stranger_rates).allow(peer):
                    return await self._write(streams, _BUSY)
                reply = await self._answer_unless_left(peer, data, streams[0])
                if self._is_known(peer):
                    self._strangers.pop(streams, None)
                await self._write(streams, reply)
        except BadMessage as error:
            await self._write(streams, Refusal(code="malformed", text=str(error)[:400]))

    async def _answer_unless_left(self, peer: bytes, data: bytes, reader: asyncio.StreamReader) -> Message:
        """An abandoned request ends at once, or a quick run of downloads would use up its peer's streams."""
        # A caller sends nothing more until it has the reply, so the read ends only if it closes the stream.
        answer = await race(self._answer(peer, data), reader.read(1))
        if answer.cancelled():
            raise EOFError
        return answer.result()

    async def _answer(self, peer: bytes, data: bytes) -> Message:
        if peer not in self._greeted:
            with suppress(BadMessage):
                return self._greet(peer, decode(data, Hello))
            return Refusal(code="stranger")
        request = decode(data, Hello, *self._routes)
        if isinstance(request, Hello):
            return self._greet(peer, request)
        handler, need = self._routes[type(request)]
        if reason := self._chain.refusal(peer, self._greeted[peer], need):
            self._greeted.pop(peer, None)  # it may come back with another invite
            return Refusal(code="denied", text=reason)
        return await handler(peer, request)

    def _greet(self, peer: bytes, hello: Hello) -> Message:
        run = self._chain.run
        if hello.run != run.id:
            return Refusal(code="denied", text="that address now serves another run")
        if reason := self._chain.refusal(peer, hello.shown, hello.need):
            return Refusal(code="denied", text=reason)
        if hello.protocol != PROTOCOL_NUMBER:
            return self._refuse_protocol(peer, hello.protocol)
        self._greeted[peer] = hello.shown
        if len(self._greeted) > limits.MAX_TRACKED_PEERS:
            del self._greeted[next(iter(self._greeted))]
        return Welcome(clock=time.time(), spec=run.signed if hello.spec else None)

    def _refuse_protocol(self, peer: bytes, theirs: int) -> Refusal:
        """Both sides learn who has to upgrade: we from our log, and the other peer from the reply."""
        ours, reply = (
            (UPGRADE_HERE, UPGRADE_THERE) if theirs > PROTOCOL_NUMBER else (UPGRADE_THERE, UPGRADE_HERE)
        )
        self._greeted.pop(peer, None)
        if peer not in self._mismatched and len(self._mismatched) < limits.MAX_TRACKED_PEERS:
            self._mismatched.add(peer)
            log.warning("peer %s: %s", short_name(peer), ours)
        return Refusal(code="protocol", text=reply)
