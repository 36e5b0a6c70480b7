"""Which peers to keep connections to: voters, bootstraps and a few others."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from pulse_swarm.concurrency import BackgroundTasks, Signal
from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery.roster import Members
from pulse_swarm.net.transfer.links import Link
from pulse_swarm.net.transport.daemon import Daemon
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Signed
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.records import MAX_BOOTSTRAPS
from pulse_swarm.protocol.wire import Count, Message, PeerId, Text
from pulse_swarm.storage.home import Home

NEIGHBOURS = 8
DISTRUST_SECONDS = 60.0


class Remembered(Message):
    addresses: tuple[Text, ...]


class Bootstraps(Message):
    """The owner's list of bootstraps as a home of codec 2 stores it. It holds until the log names any."""

    number: Count
    peers: tuple[PeerId, ...]


@lru_cache(maxsize=4096)  # every member's addresses are looked at each second
def _dialable(text: str, loopback: bool) -> Address | None:
    """A peer that joined on loopback dials nothing else, and any other peer nothing on its own machine."""
    with suppress(PulseError):
        address = Address.parse(text)
        if (address.is_loopback if loopback else address.is_elsewhere) and address.port:
            return address
    return None


class Mesh:
    def __init__(
        self,
        daemon: Daemon,
        home: Home,
        code: JoinCode,
        chain: Chain,
        roster: Members,
        peer: bytes,
        sparing: bool,
    ) -> None:
        self._daemon, self._home, self._chain, self._roster = daemon, home, chain, roster
        self._peer, self._sparing, self._loopback = peer, sparing, code.is_loopback
        self._remembered = home.load("peers", Remembered) or Remembered(addresses=())
        self._entry = list(code.addresses)
        self._known = self._parse(self._remembered.addresses)
        self._stored = home.load("bootstraps", Signed[Bootstraps])
        self.received: Counter[bool] = Counter()  # bytes of payloads, by whether a bootstrap sent them
        self._retry: dict[bytes, tuple[float, float]] = {}  # when to dial again, and the pause before that
        self._distrusted: dict[bytes, float] = {}
        self._links: dict[bytes, Link] = {}
        self._dials = BackgroundTasks()
        self.connected: set[bytes] = set()
        self.changed = Signal()

    def _parse(self, texts: Iterable[str]) -> list[Address]:
        return [address for text in texts if (address := _dialable(text, self._loopback))]

    def addresses(self, peer: bytes) -> list[Address]:
        presence = self._roster.get(peer)
        told = [address.of(peer) for address in self._parse(presence.addresses if presence else ())]
        entry = [address for address in self._entry if address.peer == peer]
        return list(dict.fromkeys(entry + (told or [known for known in self._known if known.peer == peer])))

    def own_addresses(self) -> list[Address]:
        return [address for address in self._daemon.addresses if address.is_loopback == self._loopback][:8]

    def _named_servers(self) -> list[bytes]:
        """The voters, and the bootstraps that the owner has named in the join code or in an amendment.

        Until there is such an amendment, the servers that this home remembers stand in for it.
        """
        further: Iterable[bytes | None] | None = self._chain.bootstraps
        if further is None:
            further = self._stored.body.peers if self._stored else [known.peer for known in self._known]
        others = {*(address.peer for address in self._entry), *further}
        bootstraps = sorted(peer for peer in others if peer and peer not in self._chain.revoked)
        return list(dict.fromkeys([*self._chain.voters, *bootstraps[: 2 * MAX_BOOTSTRAPS]]))

    def is_server(self, peer: bytes) -> bool:
        return peer in self._named_servers()

    def is_bootstrap(self, peer: bytes) -> bool:
        presence = self._roster.get(peer)
        if presence:
            return presence.role == "bootstrap" and self.is_server(peer)
        return any(entry.peer == peer for entry in self._entry)

    def servers(self) -> list[bytes]:
        """The other voters and bootstraps, in the same order on every peer."""
        return [peer for peer in self._named_servers() if peer != self._peer]

    def connected_servers(self) -> list[bytes]:
        return [peer for peer in self.servers() if peer in self.connected]

    def entry_addresses(self) -> list[Address]:
        """Where a newcomer can reach the other servers, for a join code."""
        dialable = [
            peer
            for peer in self.servers()
            if self.is_bootstrap(peer) or ((presence := self._roster.get(peer)) and presence.reachable)
        ]
        return [address for peer in dialable for address in sorted(self.addresses(peer), key=str)]

    def members(self) -> set[bytes]:
        """The connected peers that take part in the run."""
        return {peer for peer in self.connected if self._roster.get(peer)} - self._chain.revoked

    def neighbours(self) -> set[bytes]:
        """Those to which this peer has a direct link."""
        return {peer for peer in self.members() if not self.is_bootstrap(peer)}

    async def run(self) -> None:
        try:
            while True:
                await self._refresh()
                servers = self.servers()
                others = {signed.signer for signed in self._roster.present() if signed.body.addresses}
                others -= {self._peer, *servers}
                room = max(0, NEIGHBOURS - len(self.connected & others))
                for peer in filter(self._is_due, servers):
                    self._dials.start(peer, self._dial, peer, 4)
                for peer in islice(filter(self._is_due, random.sample(list(others), len(others))), room):
                    self._dials.start(peer, self._dial, peer, 120)
                self._remember(servers)
                self._retry = {
                    peer: retry for peer, retry in self._retry.items() if peer in servers or peer in others
                }
                await asyncio.sleep(1)
        finally:
            self._remember(self.servers())
            await self._dials.close()

    def _is_due(self, peer: bytes) -> bool:
        due = self._retry.get(peer, (0.0, 0.0))[0] < time.monotonic()
        return due and peer not in self.connected and bool(self.addresses(peer))

    async def _refresh(self) -> None:
        try:
            connected = await self._daemon.connected()
        except PeerFailure:
            connected = set()
        if connected != self.connected:
            self.connected = connected
            self._links = {peer: link for peer, link in self._links.items() if peer in connected}
            self.changed.fire()

    def note(self, peer: bytes) -> None:
        """The peer has just been heard from, so there is a connection."""
        if peer not in self.connected:
            self.connected.add(peer)
            self.changed.fire()

    async def drop(self, peer: bytes) -> None:
        """Give up a connection that has gone silent. One to a server is needed, and TCP looks after it."""
        if not self.is_server(peer):
            self.connected.discard(peer)
            with suppress(PeerFailure):
                await self._daemon.disconnect(peer)

    async def _dial(self, peer: bytes, longest_pause: float) -> None:
        try:
            await self._daemon.connect(peer, self.addresses(peer))
        except PeerFailure:
            pause = min(longest_pause, 2 * self._retry.get(peer, (0.0, 0.5))[1])
            self._retry[peer] = (time.monotonic() + pause, pause)
        else:
            self._retry.pop(peer, None)
            self.note(peer)

    async def reach(self, peer: bytes) -> bool:
        """Whether there is a connection, after dialling if that may help."""
        presence = self._roster.get(peer)
        if self._is_due(peer) and not (presence and presence.reachable is False):
            await self._dial(peer, 30)
        return peer in self.connected

    def _remember(self, servers: list[bytes]) -> None:
        known = [address for peer in servers for address in self.addresses(peer)]
        remembered = Remembered(addresses=tuple(sorted(map(str, known))))
        if remembered != self._remembered:
            self._known = known
            with suppress(OSError):
                self._home.save("peers", remembered)
                self._remembered = remembered

    # What downloads ask

    def donors(self, hints: frozenset[bytes], stuck: bool = False) -> list[bytes]:
        """Connected peers, best first: two that should hold it, two bootstraps, then the rest.

        Where trainers take no outer step, they do not fetch each other's contributions. A server fetches
        them all, and would spend most of its time asking those who have nothing, so it leaves the rest alone
        unless it is stuck.
        """
        now = time.monotonic()
        self._distrusted = {peer: until for peer, until in self._distrusted.items() if until > now}
        peers = list(self.connected - self._distrusted.keys())
        random.shuffle(peers)
        hinted = [peer for peer in peers if peer in hints]
        servers = [peer for peer in peers if self.is_bootstrap(peer) or peer in self._chain.voters]
        narrow = (
            hinted
            and not stuck
            and self._chain.run.spec.exchange.needs_verifiers
            and self.is_server(self._peer)
        )
        members = [] if narrow else [peer for peer in peers if self._roster.get(peer)]
        return list(dict.fromkeys(hinted[:2] + servers[:2] + hinted[2:4] + members + hinted + servers))

    def is_spared(self, peer: bytes) -> bool:
        return self._sparing and self.is_bootstrap(peer)

    def is_thrifty(self) -> bool:
        """Whether a bootstrap is taken to have no more uplink than a volunteer."""
        return bool(self._chain.slices)

    def link(self, peer: bytes) -> Link:
        return self._links.setdefault(peer, Link())

    def count_received(self, peer: bytes, size: int) -> None:
        self.received[self.is_bootstrap(peer)] += size

    def distrust(self, peer: bytes) -> None:
        self._distrusted[peer] = time.monotonic() + DISTRUST_SECONDS
