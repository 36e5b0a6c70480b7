"""Hivemind's go-libp2p daemon. All use of Hivemind's private API is in this file."""

import asyncio
import logging
import os
import re
import signal
import socket
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hivemind.p2p import P2P, P2PDaemonError
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure, read_pbmsg_safe, write_pbmsg
from hivemind.proto import p2pd_pb2 as pb
from hivemind.utils.multiaddr import Multiaddr

from pulse_swarm.concurrency import cancel_all, keeping_cancellation, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.net.limits import MAX_REQUEST_BYTES, MAX_STREAMS
from pulse_swarm.net.options import Options
from pulse_swarm.net.transport.interfaces import spelled_out
from pulse_swarm.net.transport.rpc import PeerFailure, StreamHandler, Streams, release
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.identity import from_multihash, multihash

log = logging.getLogger(__name__)
logging.getLogger("hivemind").setLevel(logging.CRITICAL)  # it logs a traceback for each unreachable peer

START_SECONDS = 60  # Hivemind's 15 is too short on a busy machine
START_ATTEMPTS = 3
DIAL_SECONDS = 8
ANSWER_SECONDS = DIAL_SECONDS + 2
CHECK_SECONDS = 5
LINGER_SECONDS = 2
_REMOTE = re.compile(r"/(ip[46])/([^/]+)/(?:tcp|udp)/(\d+)")
# Only this file turns the circuit relay off. With -relay=0 and -relayService=0 it still relays for anyone.
_CONFIG = Path(__file__).with_name("p2pd.json")

# The daemon gets a session of its own, so that Ctrl-C leaves it up while the peer says goodbye. It still
# exits when its parent does. Port reuse is off, or two daemons would silently share one port.
_LAUNCHER = (
    "import os, sys; os.setsid(); os.environ['LIBP2P_TCP_REUSEPORT'] = 'false'; "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


_launching: ContextVar["Daemon"] = ContextVar("launching")


class _GossipingP2P(P2P):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        _launching.get().p2p = self  # so that a start that fails or is cancelled can be cleaned up

    @staticmethod
    def _make_process_args(*args: object, **kwargs: object) -> list[str]:
        pubsub = _launching.get().gossips
        flags = P2P._make_process_args(*args, **kwargs, f=_CONFIG, pubsub=pubsub, connLo=1536, connHi=2048)
        return [sys.executable, "-I", "-S", "-c", _LAUNCHER, *flags]


async def _probe(address: Address) -> Address | None:
    family = {"4": socket.AF_INET, "6": socket.AF_INET6}.get(address.family[-1], socket.AF_UNSPEC)
    with suppress(OSError, UnicodeError):
        async with asyncio.timeout(DIAL_SECONDS):
            _, writer = await asyncio.open_connection(address.host, address.port, family=family)
        writer.close()
        return address
    return None


def _over_udp(address: Address) -> str:
    return f"/{address.family}/{address.host}/udp/{address.port}/quic-v1"


async def _linger(reader: asyncio.StreamReader) -> None:
    """Over QUIC the daemon drops a reply whose stream is closed right after it, so the caller closes first."""
    with suppress(OSError, EOFError):
        async with asyncio.timeout(LINGER_SECONDS):
            await reader.readexactly(MAX_REQUEST_BYTES)


class Daemon:
    """One daemon for DHT, gossip and streams, started again whenever it dies or hangs."""

    def __init__(
        self,
        key: Path,
        listen: Sequence[Address],
        options: Options,
        server: bool,
        udp: Sequence[Address] = (),
        gossips: bool = True,
    ) -> None:
        self._key, self.listen, self._options = key, listen, options
        self.server, self.udp, self.gossips = server, udp, gossips
        # Left to itself it would announce UDP too, and others' redials would move from TCP to that.
        # Only the daemon knows the address that UPnP gives it.
        self._lists_interfaces = bool(udp and listen and not options.announce and not options.upnp)
        self.p2p: Any = None
        self.addresses: list[Address] = []
        self._handlers: dict[str, StreamHandler] = {}
        self._serving: set[asyncio.Task[Any]] = set()
        self._linked: set[bytes] = set()
        self._running = False

    async def start(self) -> None:
        async def attempt() -> None:
            try:
                with keeping_cancellation():
                    await self._launch()
            except (P2PDaemonError, ControlFailure, OSError, EOFError) as error:
                await self.stop()
                if "seconds" in str(error):
                    log.warning("the libp2p daemon is slow to start")
                raise PulseError(self._explain(str(error))) from None

        await retry(attempt, PulseError, seconds=0.5, attempts=START_ATTEMPTS)

    def _explain(self, error: str) -> str:
        if "seconds" in error:
            return f"the libp2p daemon did not start in {START_SECONDS} s, {START_ATTEMPTS} times over; free a core"
        if "failed to listen" in error or "bind:" in error:
            where = ", ".join(map(str, self.listen) if self.listen else map(_over_udp, self.udp))
            return (
                f"cannot listen on {where}: it is in use or not this machine's; choose another with --listen"
            )
        return f"Hivemind's libp2p daemon does not run ({error}); reinstall hivemind for this platform"

    async def _launch(self) -> None:
        # No bootstrap list is given: with one, a daemon fails as soon as its peers are down, and with an
        # empty one it would dial the public IPFS network. The identity check is off because it starts a
        # second daemon with UPnP on; the home's lock does its job.
        _launching.set(self)
        announced = spelled_out(self.listen) if self._lists_interfaces else self._options.announce
        await _GossipingP2P.create(
            identity_path=str(self._key),
            check_if_identity_free=False,
            host_maddrs=[*map(str, self.listen), *map(_over_udp, self.udp)],
            no_listen=not (self.listen or self.udp),
            announce_maddrs=[str(address) for address in announced],
            dht_mode="server" if self.server else "client",
            nat_port_map=self._options.upnp,
            auto_nat=False,
            use_relay=False,
            tls=False,  # which leaves Noise; a TLS certificate is refused by a clock that is an hour behind
            startup_timeout=START_SECONDS,
        )
        self._running = True
        await self._answers()
        for protocol, handler in self._handlers.items():
            await self.handle(protocol, handler)

    async def supervise(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    await self.p2p._child.wait()
            # Asked twice, because the first wait also runs out when this process is the one that was frozen.
            # Hivemind's reader of DHT replies dies when one arrives just as its call times out.
            deaf = self.p2p._client.control._read_task.done()
            if deaf or (not await self._answers() and not await self._answers()):
                log.warning("the libp2p daemon has died or hangs; starting it again")
                await self.stop()
                await self.start()

    async def _answers(self) -> bool:
        try:
            response = await self._ask(pb.Request(type=pb.Request.IDENTIFY))
        except PeerFailure:
            return False
        # They change when a laptop moves to another network.
        self.addresses = spelled_out(self.listen) if self._lists_interfaces else []
        for address in () if self._lists_interfaces else response.identify.addrs:
            with suppress(PulseError, ValueError):
                self.addresses.append(Address.parse(str(Multiaddr(address))))
        return True

    @property
    def node(self) -> Any:
        """Hivemind's handle on the daemon, which a restart replaces, or None while there is none."""
        return self.p2p if self._running else None

    async def stop(self) -> None:
        self._running = False
        self._linked.clear()
        for task in self._serving:
            task.cancel()
        if self.p2p is not None and self.p2p._child is not None:
            child = self.p2p._child
            if child.returncode is None:
                with suppress(ProcessLookupError):  # its own kill() may reap it, about which asyncio warns
                    os.kill(child.pid, signal.SIGKILL)
            try:
                await child.wait()
            finally:
                # Only now, since asyncio leaks a connection that it accepts just as the listener closes.
                self.p2p._terminate()
                Path(self.p2p._daemon_listen_maddr["unix"]).unlink(missing_ok=True)
            tasks = [self.p2p._reader_task]  # asyncio logs a traceback for a failed task that nobody awaits
            if client := self.p2p._client:
                tasks += [client.control._read_task, client.control._write_task]
            await asyncio.gather(*filter(None, tasks), return_exceptions=True)
        await asyncio.gather(*self._serving, return_exceptions=True)

    async def _open(self, request: Any) -> tuple[Any, Streams]:
        if not self._running:
            raise PeerFailure("the libp2p daemon is not running")
        writer = None
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                reader, writer = await self.p2p._client.control.daemon_connector.open_connection()
                await write_pbmsg(writer, request)
                response = pb.Response()
                await read_pbmsg_safe(reader, response)
            if response.type == pb.Response.ERROR:
                raise PeerFailure(response.error.msg)
        except BaseException as error:
            if writer:
                writer.close()
            if isinstance(error, OSError | EOFError):
                raise PeerFailure("no answer") from error
            raise
        return response, (reader, writer)

    async def _ask(self, request: Any) -> Any:
        response, (_, writer) = await self._open(request)
        writer.close()
        return response

    async def connect(self, peer: bytes, addresses: Sequence[Address]) -> None:
        """The daemon dials only addresses that take a connection. After each failed dial it shuns the address
        for longer, up to 5 minutes, which would keep a run paused long after a bootstrap is back."""
        probes = [asyncio.create_task(_probe(address)) for address in addresses]
        failure = PeerFailure("no answer")
        try:
            for probe in asyncio.as_completed(probes):
                if address := await probe:
                    try:
                        return await self._dial(peer, [str(address.of(None))], DIAL_SECONDS)
                    except PeerFailure as error:
                        failure = error
        finally:
            await cancel_all(probes)
        raise failure

    async def dial_udp(self, peer: bytes, addresses: Sequence[Address], seconds: int = DIAL_SECONDS) -> None:
        """From the port that it listens on. It does nothing while there is any connection to the peer."""
        await self._dial(peer, list(map(_over_udp, addresses)), seconds)

    async def _dial(self, peer: bytes, addresses: list[str], seconds: int) -> None:
        encoded = [Multiaddr(address).to_bytes() for address in addresses]
        request = pb.ConnectRequest(peer=multihash(peer), addrs=encoded, timeout=seconds)
        await self._ask(pb.Request(type=pb.Request.CONNECT, connect=request))
        self._linked.add(peer)

    async def disconnect(self, peer: bytes) -> None:
        self._linked.discard(peer)
        request = pb.DisconnectRequest(peer=multihash(peer))
        await self._ask(pb.Request(type=pb.Request.DISCONNECT, disconnect=request))

    async def connected(self) -> set[bytes]:
        response = await self._ask(pb.Request(type=pb.Request.LIST_PEERS))
        self._linked = {peer for info in response.peers if (peer := from_multihash(info.id))}
        return set(self._linked)

    async def seen(self, peer: bytes) -> list[Address]:
        """Where each connection with the peer has its other end, oldest first."""
        response = await self._ask(pb.Request(type=pb.Request.LIST_PEERS))
        ends = [end for info in response.peers if info.id == multihash(peer) for end in info.addrs]
        matches = filter(None, (_REMOTE.match(str(Multiaddr(end))) for end in ends))
        return [Address(match[1], match[2], int(match[3])) for match in matches]

    async def dial_back(self, peer: bytes, port: int) -> tuple[str, bool]:
        """The IP address that a peer's connection comes from, and whether the port takes connections there."""
        for seen in await self.seen(peer):
            return seen.host, await _probe(Address(seen.family, seen.host, port)) is not None
        raise PeerFailure("not connected")

    async def open_stream(self, peer: bytes, protocol: str) -> Streams:
        """Over a connection that there is; left to itself, the daemon would dial."""
        if peer not in self._linked and peer not in await self.connected():
            raise PeerFailure("not connected")
        request = pb.StreamOpenRequest(peer=multihash(peer), proto=[protocol], timeout=DIAL_SECONDS)
        return (await self._open(pb.Request(type=pb.Request.STREAM_OPEN, streamOpen=request)))[1]

    async def handle(self, protocol: str, handler: StreamHandler) -> None:
        async def accept(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.current_task()
            assert task
            self._serving.add(task)
            try:
                if self._running and (peer := from_multihash(info.peer_id.to_bytes())):
                    with suppress(asyncio.CancelledError):  # asyncio would log it at shutdown
                        await handler(peer, (reader, writer))
                        if len(self._serving) < MAX_STREAMS and "/udp/" in str(info.addr):
                            await _linger(reader)
            finally:
                self._serving.discard(task)
                release(writer)

        self._handlers[protocol] = handler
        await self.p2p.add_binary_stream_handler(protocol, accept)

    async def publish(self, topic: str, data: bytes) -> None:
        request = pb.PSRequest(type=pb.PSRequest.PUBLISH, topic=topic, data=data)
        await self._ask(pb.Request(type=pb.Request.PUBSUB, pubsub=request))

    async def subscribe(self, topic: str, receive: Callable[[bytes, bytes], Awaitable[None]]) -> None:
        """Pass each (origin, data) on the topic to `receive`, across restarts of the daemon."""

        async def listen() -> None:
            async with aclosing(self._messages(topic)) as messages:
                async for origin, data in messages:
                    await receive(origin, data)

        await retry(listen, PeerFailure, until=lambda _: False, seconds=0.5)

    async def _messages(self, topic: str) -> AsyncGenerator[tuple[bytes, bytes], None]:
        request = pb.PSRequest(type=pb.PSRequest.SUBSCRIBE, topic=topic)
        _, (reader, writer) = await self._open(pb.Request(type=pb.Request.PUBSUB, pubsub=request))
        try:
            while True:
                message = pb.PSMessage()
                await read_pbmsg_safe(reader, message)
                if origin := from_multihash(getattr(message, "from")):
                    yield origin, message.data
        except (OSError, EOFError):
            return
        finally:
            writer.close()
