"""A bootstrap's second daemon, to which peers connect over UDP so that it sees their public addresses.

The first cannot do it: a daemon makes no new connection to a peer while it has one, and peers have one over TCP.
For the same reason each IP version needs its own.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pulse_swarm.concurrency import Notice, Signal, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.net.limits import MAX_TRACKED_PEERS
from pulse_swarm.net.options import Options
from pulse_swarm.net.transport.daemon import START_SECONDS, Daemon
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.protocol import nat
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.requests import Refusal
from pulse_swarm.storage.home import create_key

RETRY_SECONDS = 60.0
LOOKS, LOOK_SECONDS = 12, 0.2  # the daemon lists a connection a moment after the peer has it
_UNSEEN = Refusal(code="missing", text="nothing has come from that peer over UDP")


class _SecondPort(asyncio.DatagramProtocol):
    """Notes the ports that packets come from, for each host that is being watched."""

    def __init__(self) -> None:
        self.watched: dict[bytes, tuple[str, set[int]]] = {}

    def datagram_received(self, data: bytes, addr: tuple[str, int]) -> None:
        for host, ports in self.watched.values():
            if host == addr[0]:
                ports.add(addr[1])


class Reflector:
    """It starts when the first peer asks for it, so a run in which all are reachable never has one."""

    def __init__(self, listen: Sequence[Address]) -> None:
        self._listen = listen
        self._daemon: Daemon | None = None
        self._found: nat.FoundReflector | None = None
        self._second = _SecondPort()
        self._socket: asyncio.DatagramTransport | None = None
        self.seen: dict[bytes, nat.Endpoint] = {}
        self._wanted, self._started = asyncio.Event(), Signal()
        self._trouble = Notice("peers behind NAT can be introduced again")

    async def run(self) -> None:
        def failed(error: Exception) -> None:
            self._found = None
            self._trouble.set(f"peers behind NAT cannot be introduced to each other: {error}")
            self._started.fire()

        await self._wanted.wait()
        await retry(self._serve, PulseError, OSError, seconds=RETRY_SECONDS, on_error=failed)

    async def _serve(self) -> None:
        async with AsyncExitStack() as stack:
            key = Path(stack.enter_context(TemporaryDirectory(prefix="pulse-swarm-")), "key")
            peer = create_key(key).id
            self._daemon = Daemon(key, [], Options(), server=False, udp=self._listen, gossips=False)
            stack.push_async_callback(self._daemon.stop)
            await self._daemon.start()
            self._found = nat.FoundReflector(peer=peer, second_port=await self._open_second(stack))
            self._trouble.set(None)
            self._started.fire()
            await self._daemon.supervise()

    async def _open_second(self, stack: AsyncExitStack) -> int | None:
        host = next((address.host for address in self._listen if address.family == "ip4"), None)
        if host is None:
            return None
        loop = asyncio.get_running_loop()
        self._socket, _ = await loop.create_datagram_endpoint(lambda: self._second, (host, 0))
        stack.callback(self._socket.close)
        return int(self._socket.get_extra_info("sockname")[1])

    async def answer_find(self) -> nat.FoundReflector | Refusal:
        if not self._listen:
            return Refusal(code="missing", text="that bootstrap introduces no one")
        self._wanted.set()
        await self._started.until(lambda: self._found or self._trouble.text, START_SECONDS)
        if self._trouble.text:
            return Refusal(code="missing", text="that bootstrap cannot listen on its UDP port")
        return self._found or Refusal(code="busy", text="its reflector is still starting")

    async def answer_locate(self, peer: bytes) -> nat.Located | Refusal:
        self.seen.pop(peer, None)
        for _ in range(LOOKS if self._daemon else 0):
            assert self._daemon
            with suppress(PeerFailure, IndexError, ValueError):
                newest = (await self._daemon.seen(peer))[-1]
                endpoint = self.seen[peer] = nat.Endpoint(host=newest.host, port=newest.port)
                if len(self.seen) > MAX_TRACKED_PEERS:
                    del self.seen[next(iter(self.seen))]
                return nat.Located(endpoint=endpoint)
            await asyncio.sleep(LOOK_SECONDS)
        return _UNSEEN

    async def answer_compare(self, peer: bytes, _: nat.ComparePorts) -> nat.Compared | Refusal:
        """The packets sent from the second port open this host's firewall to the peer's answer, so the
        organiser need not open that port. They go only to where the peer was seen."""
        endpoint = self.seen.get(peer)
        if not (endpoint and self._socket and self._found) or peer in self._second.watched:
            return _UNSEEN
        ports: set[int] = set()
        self._second.watched[peer] = (endpoint.host, ports)
        try:
            for _look in range(LOOKS):
                self._socket.sendto(b"\0", (endpoint.host, endpoint.port))
                await asyncio.sleep(LOOK_SECONDS)
                if endpoint.port in ports:
                    return nat.Compared(same=True)
        finally:
            del self._second.watched[peer]
        return nat.Compared(same=False if ports else None)
