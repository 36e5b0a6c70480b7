"""A peer's part in direct links: it reports to one bootstrap, and dials whom that introduces."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from pulse_swarm.concurrency import BackgroundTasks
from pulse_swarm.net.discovery.mesh import Mesh
from pulse_swarm.net.discovery.roster import Members
from pulse_swarm.net.nat.locating import Location, locate, own_lans
from pulse_swarm.net.transport.daemon import Daemon
from pulse_swarm.net.transport.router import Router
from pulse_swarm.net.transport.rpc import Client, PeerFailure, Refused
from pulse_swarm.protocol import nat
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.requests import Done, Refusal

log = logging.getLogger(__name__)

REPORT_SECONDS = 10.0
SEEK_SECONDS = 2.0  # between a new peer's reports, while others may be arriving too
TICK_SECONDS = 0.5
LISTED_SECONDS = 0.5  # for the other side's dial to show, when ours has failed
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 20.0, 1800.0
PATIENCE = 3  # failed dials in a row, after which a peer pauses
# After about 100 failed UDP dials with few good ones among them, the daemon dials no UDP at all.
REDIAL_AFTER = 10


def _pause(failures: int) -> float:
    return float(min(LONGEST_PAUSE_SECONDS, FIRST_PAUSE_SECONDS * 2 ** min(failures, 16)))


class Linker:
    """`is_hidden` says whether others cannot dial this peer. Only such a peer seeks introductions."""

    def __init__(
        self,
        chain: Chain,
        daemon: Daemon,
        client: Client,
        mesh: Mesh,
        roster: Members,
        is_hidden: Callable[[], bool],
    ) -> None:
        self._daemon, self._client, self._mesh, self._roster = daemon, client, mesh, roster
        self._chain, self._is_hidden = chain, is_hidden
        self.location: Location | None = None
        self._server: bytes | None = None
        self._passed_over: dict[bytes, float] = {}  # until when; these bootstraps could not locate us
        self._locate_at, self._unlocated = 0.0, 0
        self._seek_at, self._failed_in_a_row = 0.0, 0
        self._punched: set[bytes] = set()
        self._dials = BackgroundTasks()
        self.dialled: Counter[bool] = Counter()  # by whether a link came of it

    def route(self, router: Router) -> None:
        router.route(nat.Meet, self._answer_meet)

    async def run(self) -> None:
        pause = SEEK_SECONDS
        try:
            while True:
                await self._unlink_servers()
                known = self._situation()
                if server := self._choose_server():
                    await self._locate(server)
                    known = self._situation()
                    if await self._report(server):
                        pause = SEEK_SECONDS
                        continue
                for _ in range(int((pause if self._is_seeking() else REPORT_SECONDS) / TICK_SECONDS)):
                    await asyncio.sleep(TICK_SECONDS)
                    if self._situation() != known:
                        break
                else:
                    pause = min(REPORT_SECONDS, 1.5 * pause)
        finally:
            await self._dials.close()

    def _situation(self) -> object:
        return self._mesh.neighbours(), self._bootstraps(), self._is_seeking(), self._is_hidden()

    def _bootstraps(self) -> list[bytes]:
        mesh, now = self._mesh, time.monotonic()
        return [
            peer
            for peer in mesh.servers()
            if peer in mesh.connected and mesh.is_bootstrap(peer) and self._passed_over.get(peer, 0) < now
        ]

    def _choose_server(self) -> bytes | None:
        """All peers list the bootstraps in the same order, so they meet at the same one."""
        server = next(iter(self._bootstraps()), None)
        if server and server != self._server:
            self._server, self.location, self._locate_at = server, None, 0.0
        return server

    def _is_located(self) -> bool:
        reflectors = self.location.reflectors if self.location else None
        return bool(reflectors and reflectors <= self._mesh.connected)

    def _is_seeking(self) -> bool:
        return self._is_hidden() and self._is_located() and time.monotonic() >= self._seek_at

    async def _locate(self, server: bytes) -> None:
        if not (self._daemon.udp and self._is_hidden()) or self._is_located():
            return
        if time.monotonic() < self._locate_at:
            return
        before = self.location
        try:
            found: Location | None = await locate(
                self._daemon, self._client, server, self._mesh.addresses(server)
            )
        except PeerFailure as error:
            if not (isinstance(error, Refused) and error.code == "missing"):
                return
            found = None
        self.location = found
        if found and found.reflectors:
            for reflector in found.reflectors:
                self._mesh.note(reflector)
            self._unlocated = 0
        else:
            self._locate_at = time.monotonic() + _pause(self._unlocated)
            self._unlocated += 1
            if len(self._bootstraps()) > 1:  # another may have its UDP port open
                self._passed_over[server] = self._locate_at
        if found and not (before and (before.nat, before.ipv6) == (found.nat, found.ipv6)):
            log.info("%s", found.describe())

    async def _report(self, server: bytes) -> bool:
        """Whether it led to a dial."""
        state = nat.LinkState(
            links=tuple(sorted(self._mesh.neighbours()))[: nat.MAX_REPORTED_LINKS],
            nat=self.location.nat if self.location else None,
            direct_bytes=self._mesh.received[False],
            bootstrap_bytes=self._mesh.received[True],
        )
        seeking = self._is_seeking()
        lans = own_lans(self._daemon.udp[0].port) if seeking else ()
        request = nat.ReportLinks(state=state, seeking=seeking, lans=lans)
        if (advice := await self._client.attempt(server, request, nat.Advice)) is None:
            return False
        if advice.lost:
            self.location = None
        elif seeking and advice.meet and self._accepts(advice.meet):
            await self._meet(advice.meet)
            return True
        return False

    def _accepts(self, meet: nat.Meet) -> bool:
        if self._roster.refusal(meet.presence) or self._mesh.is_server(meet.presence.signer):
            return False
        self._roster.add(meet.presence)
        return True

    async def _answer_meet(self, peer: bytes, meet: nat.Meet) -> Done | Refusal:
        if peer != self._server or not self._is_seeking() or not self._accepts(meet):
            return Refusal(code="denied", text="that peer takes no such introduction")
        partner = meet.presence.signer
        if len(self._mesh.neighbours() - {partner}) + len(self._dials) >= nat.most_links(self._chain):
            return Refusal(code="busy", text="that peer has enough links")
        # The partner has no link to us. One that is still listed here is dead, and would stop the dial.
        with suppress(PeerFailure):
            await self._daemon.disconnect(partner)
        self._dials.start(partner, self._meet, meet)
        return Done()

    async def _meet(self, meet: nat.Meet) -> None:
        peer, linked = meet.presence.signer, False
        with suppress(PeerFailure):
            try:
                await self._daemon.dial_udp(peer, [endpoint.address for endpoint in meet.endpoints])
            except PeerFailure:
                await asyncio.sleep(LISTED_SECONDS)
            linked = peer in await self._daemon.connected()
        self.dialled[linked] += 1
        self._failed_in_a_row = 0 if linked else self._failed_in_a_row + 1
        if linked:
            self._punched.add(peer)
            self._mesh.note(peer)
        elif self.location and self.dialled[False] % REDIAL_AFTER == 0:
            self.location = None
        if self._failed_in_a_row >= PATIENCE:
            self._seek_at = time.monotonic() + _pause(self._failed_in_a_row - PATIENCE)

    async def _unlink_servers(self) -> None:
        """A peer that has become a server is dialled over TCP, which shows its death at once and not after 30 s."""
        self._punched &= self._mesh.connected
        for peer in list(filter(self._mesh.is_server, self._punched)):
            self._punched.remove(peer)
            with suppress(PeerFailure):
                await self._daemon.disconnect(peer)
