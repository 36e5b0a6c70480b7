"""Requests and replies over libp2p streams, each a 4-byte big-endian length and a message."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from pulse_swarm.errors import PulseError
from pulse_swarm.net.limits import MAX_REPLY_BYTES
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.requests import Hello, Refusal, Welcome
from pulse_swarm.protocol.wire import BadMessage, M, Message, decode

log = logging.getLogger(__name__)

PROTOCOL = "/pulse-swarm/1"  # the same in every release, so that any two peers can exchange a greeting
CALL_SECONDS = 10.0
REUSE_SECONDS = 1.0  # an idle stream is kept this long, which saves a round trip between chunks

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
StreamHandler = Callable[[bytes, Streams], Awaitable[None]]


class PeerFailure(PulseError):
    """A peer did not answer, or not properly. Another may."""


class Refused(PeerFailure):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(printable(refusal.text) or refusal.code)
        self.code = refusal.code


class ProtocolMismatch(PeerFailure):
    """The peer runs a release with another protocol number. The text says which side has to upgrade."""


def printable(text: str) -> str:
    """Text from the network, with nothing left in it that a terminal would act on."""
    return "".join(character if character.isprintable() else "?" for character in text)


def release(writer: asyncio.StreamWriter) -> None:
    """Close a stream. A plain close would hold its descriptor until a peer that reads nothing has read all."""
    if writer.transport.get_write_buffer_size():
        writer.transport.abort()
    else:
        writer.close()


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0

    async def read(self, reader: asyncio.StreamReader, limit: int) -> bytes:
        size = int.from_bytes(await reader.readexactly(4))
        if size > limit:
            raise BadMessage(f"a message of {size} bytes is over the limit of {limit}")
        data = await reader.readexactly(size)
        self.received += 4 + size
        return data

    async def write(self, writer: asyncio.StreamWriter, message: Message) -> None:
        data = message.encode()
        writer.transport.set_write_buffer_limits(0)  # so that drain() waits for the last byte
        writer.write(len(data).to_bytes(4) + data)
        await writer.drain()
        self.sent += 4 + len(data)


class Client:
    def __init__(self, open_stream: Callable[[bytes, str], Awaitable[Streams]], hello: Hello) -> None:
        self._open_stream = open_stream
        self.hello = hello
        self.traffic = Traffic()
        self.mismatches: dict[bytes, str] = {}  # why a peer of another release refused our last greeting
        self._greeted: set[bytes] = set()
        self._idle: dict[bytes, dict[Streams, asyncio.TimerHandle]] = {}

    async def call(
        self,
        peer: bytes,
        request: Message,
        reply: type[M],
        seconds: float = CALL_SECONDS,
        limit: int = MAX_REPLY_BYTES,
    ) -> M:
        """Ask a peer, greeting it first unless it already knows us. Every failure is a PeerFailure."""
        try:
            async with asyncio.timeout(seconds):
                if peer in self._greeted and not isinstance(request, Hello):
                    try:
                        return await self._exchange(peer, request, reply, limit)
                    except Refused as refusal:
                        if refusal.code != "stranger":  # which it says after a restart
                            raise
                welcome = await self._greet(peer, request if isinstance(request, Hello) else self.hello)
                if isinstance(welcome, reply):
                    return welcome
                return await self._exchange(peer, request, reply, limit)
        except (OSError, EOFError, BadMessage) as error:
            raise PeerFailure(str(error) or "no answer") from error

    async def attempt(self, peer: bytes, request: Message, reply: type[M]) -> M | None:
        with suppress(PeerFailure):
            return await self.call(peer, request, reply)
        return None

    def mismatch(self, peers: Iterable[bytes]) -> str | None:
        """Who has to upgrade, if one of these peers has refused us for our protocol number."""
        found = (
            f"peer {short_name(peer)}: {self.mismatches[peer]}" for peer in peers if peer in self.mismatches
        )
        return next(found, None)

    async def _greet(self, peer: bytes, hello: Hello) -> Welcome:
        self._greeted.discard(peer)
        try:
            welcome = await self._exchange(peer, hello, Welcome, MAX_REPLY_BYTES)
        except Refused as refusal:
            if refusal.code not in ("protocol", "malformed"):
                raise
            if peer not in self.mismatches:
                log.warning("peer %s: %s", short_name(peer), refusal)
            self.mismatches[peer] = str(refusal)
            raise ProtocolMismatch(str(refusal)) from None
        self.mismatches.pop(peer, None)
        self._greeted.add(peer)
        return welcome

    async def _exchange(self, peer: bytes, request: Message, reply: type[M], limit: int) -> M:
        idle = self._idle.get(peer)
        streams = self._take(peer, next(reversed(idle))) if idle else await self._open_stream(peer, PROTOCOL)
        reader, writer = streams
        try:
            await self.traffic.write(writer, request)
            answer: Message = decode(await self.traffic.read(reader, limit), reply, Refusal)
        except BaseException:
            release(writer)
            raise
        if isinstance(answer, Refusal) and answer.code in ("busy", "malformed"):
            writer.close()  # the other end may have closed it
        else:
            timer = asyncio.get_running_loop().call_later(REUSE_SECONDS, self._drop, peer, streams)
            self._idle.setdefault(peer, {})[streams] = timer
        if isinstance(answer, Refusal):
            raise Refused(answer)
        assert isinstance(answer, reply)
        return answer

    def _take(self, peer: bytes, streams: Streams) -> Streams:
        self._idle[peer].pop(streams).cancel()
        if not self._idle[peer]:
            del self._idle[peer]
        return streams

    def _drop(self, peer: bytes, streams: Streams) -> None:
        self._take(peer, streams)[1].close()

    def close(self) -> None:
        for peer, streams in [(peer, streams) for peer, idle in self._idle.items() for streams in idle]:
            self._drop(peer, streams)
