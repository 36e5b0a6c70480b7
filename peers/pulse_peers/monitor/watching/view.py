"""The status of a live run, its history and its members, kept current by asking its servers."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pulse_peers.monitor.watching import members
from pulse_peers.monitor.watching.kept import kept_status
from pulse_peers.monitor.watching.summary import RunSummary, Status
from pulse_swarm.concurrency import BackgroundTasks, Signal
from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery.heartbeat import pause_reason
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.nat import GetLinks, LinkState, LinkTable
from pulse_swarm.protocol.presence import SignedPresence
from pulse_swarm.protocol.reports import Activity, GetActivity, PeerActivity
from pulse_swarm.protocol.retention import Kept, SwapKept
from pulse_swarm.protocol.round_deadline import LIVE_SECONDS
from pulse_swarm.telemetry.trackers import Track

PERIOD_SECONDS = 2.0
PRESENCES_PER_SECOND = 100  # a large roster is read less often, since someone pays for the server's traffic
ASK_SECONDS = 5.0
SETTLE_SECONDS = 10.0  # for trainers to report a round, before trackers get its metrics


class View:
    """`swarm` has joined with no role. `track` is given each metric of each round once."""

    def __init__(self, swarm: Swarm, track: Track | None = None, summary: RunSummary | None = None) -> None:
        self._swarm, self._chain, self._track = swarm, swarm.chain, track
        self._summary = summary or RunSummary(swarm.history)
        self._links: dict[bytes, LinkState] = {}
        self._answered: dict[bytes, float] = {}
        self._present: list[SignedPresence] = []  # as of the last time that a server could be read
        self._silent: dict[bytes, int] = {}  # the last presence of each, by its sequence
        self._activity: dict[bytes, PeerActivity] = {}
        self._reached = False
        self._kept: Kept | None = None
        self._roster_due = self._credits_due = 0.0
        self._ended_at: float | None = None
        self._requests, self._done = BackgroundTasks(), Signal()

    async def first(self) -> Status:
        """For a swarm that has just been synced."""
        self._space_roster()
        with suppress(TimeoutError):  # a server that hangs must not hold up `status` for long
            async with asyncio.timeout(ASK_SECONDS):
                await asyncio.gather(*map(self._greet, self._swarm.mesh.connected_servers()))
        await self._read()
        return self._status()

    async def follow(self, show: Callable[[Status], None]) -> None:
        """Waits for no server, so it goes on while they are down or frozen, and says that they are."""
        show(await self.first())
        try:
            while True:
                await asyncio.sleep(PERIOD_SECONDS)
                for server in self._swarm.mesh.connected_servers():
                    self._requests.start(server, self._greet, server)
                self._requests.start("read", self._read)
                await self._done.wait(PERIOD_SECONDS)
                show(self._status())
        finally:
            await self._requests.close()
            self._feed(self._chain.round)

    def _live_servers(self) -> list[bytes]:
        """Voters first, since they hear from every peer."""
        since, connected = time.monotonic() - LIVE_SECONDS, self._swarm.mesh.connected_servers()
        return [server for server in connected if self._answered.get(server, since) > since]

    async def _greet(self, server: bytes) -> None:
        if await self._swarm.heartbeats.tell(server, presence=False):
            self._answered[server] = time.monotonic()

    def _space_roster(self) -> None:
        self._roster_due = time.monotonic() + len(self._swarm.roster.present()) / PRESENCES_PER_SECOND

    async def _read(self) -> None:
        """From the first server that answers."""
        for server in self._live_servers():
            with suppress(PeerFailure):
                if await self._swarm.replication.pull(server):
                    newest = self._chain.round  # the log may grow while the metrics are read
                    await self._read_server(server)
                    self._reached = True
                    self._track_settled(newest)
                    break
        self._done.fire()

    async def _read_server(self, server: bytes) -> None:
        swarm, summary, ask = self._swarm, self._summary, partial(self._swarm.client.call, server)
        if roster_due := time.monotonic() >= self._roster_due:
            await swarm.heartbeats.ask_roster(server)
            self._space_roster()
        self._present = swarm.roster.present()
        if roster_due or not self._reached:
            await self._read_links()
            self._activity = {each.peer: each for each in (await ask(GetActivity(), Activity)).peers}
            # A server forgets a silent peer a little before we do.
            quiet = [s for s in self._present if self._activity_of(s).silent or self._is_silent(s)]
            self._silent = {signed.signer: signed.body.sequence for signed in quiet}
        await summary.read_metrics(ask)
        if time.monotonic() >= self._credits_due:
            await summary.contributors.read(ask)
            self._kept = await ask(SwapKept(), Kept)
            self._credits_due = (
                time.monotonic() + len(summary.contributors.contributions) / PRESENCES_PER_SECOND
            )
        if not self._chain.refusal(swarm.identity.id, swarm.client.hello.shown, "inference"):
            await summary.read_excerpts(ask)

    async def _read_links(self) -> None:
        """A peer reports its direct links to the first bootstrap that it reaches, so the earlier ones prevail."""
        links: dict[bytes, LinkState] = {}
        for server in filter(self._swarm.mesh.is_bootstrap, self._live_servers()):
            with suppress(PeerFailure):
                table = await self._swarm.client.call(server, GetLinks(), LinkTable, ASK_SECONDS)
                links = dict(table.peers) | links
        self._links = links

    def _track_settled(self, newest: int) -> None:
        """A round's metrics go to the trackers once its trainers have had time to report it."""
        chain, now = self._chain, time.monotonic()
        self._ended_at = (self._ended_at or now) if chain.ended else None
        over = self._ended_at is not None and now - self._ended_at > SETTLE_SECONDS
        self._feed(newest if over else newest - 2)
        self._summary.series.fold(newest)

    def _feed(self, last: int) -> None:
        self._summary.count()
        if self._track:
            for round, metrics in self._summary.series.news(last):
                self._track(round, metrics)

    def _status(self) -> Status:
        swarm, chain = self._swarm, self._chain
        self._reached &= bool(self._live_servers())
        heads = {
            voter: head for voter, head in swarm.heartbeats.heads().items() if voter in swarm.mesh.connected
        }
        mismatches = swarm.client.mismatches
        if len(heads) < chain.majority and (other := swarm.client.mismatch(chain.voters)):
            raise PulseError(other)  # for all we can tell the run is going well
        present = members.in_order(self._present)
        live = {signed.signer: signed.body for signed in present if not self._is_silent(signed)}
        status = self._summary.status(live if self._reached else None)
        paused = pause_reason(chain, heads)
        if self._reached:
            paused = paused or members.too_few_verifiers(chain, live)
        return status | {
            "reached": self._reached,
            "paused": None if chain.ended else paused,
            "waiting": members.waiting(chain, live) if self._reached and not chain.ended else None,
            "voters": [
                members.voter_row(v, swarm.roster.get(v), heads.get(v), mismatches.get(v))
                for v in chain.voters
            ],
            "verifiers": [
                members.verifier_row(v, swarm.roster.get(v), v in live if self._reached else None)
                for v in chain.verifiers
            ],
            "peers": list(map(self._peer_row, present)),
            "direct_share": members.direct_share(self._links.values()),
            "left_out": members.left_out(self._activity.values()),
            **kept_status(chain, self._kept),
        }

    def _activity_of(self, signed: SignedPresence) -> PeerActivity:
        return self._activity.get(signed.signer) or PeerActivity(peer=signed.signer)

    def _is_silent(self, signed: SignedPresence) -> bool:
        return self._silent.get(signed.signer) == signed.body.sequence

    def _peer_row(self, signed: SignedPresence) -> Status:
        state = "unknown" if not self._reached else "silent" if self._is_silent(signed) else signed.body.state
        count, link = self._summary.contributors.contributions[signed.signer], self._links.get(signed.signer)
        links = {"links": link and list(map(peer_name, link.links)), "nat": link and link.nat}
        return members.peer_row(self._swarm, signed, state, self._activity_of(signed), count) | links
