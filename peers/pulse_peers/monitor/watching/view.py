"""Where a live run stands: its account and its members, kept current by asking its hubs."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from pulse_peers.monitor.watching import members
from pulse_peers.monitor.watching.contributors import Ask
from pulse_peers.monitor.watching.kept import kept_status
from pulse_peers.monitor.watching.links import Links
from pulse_peers.monitor.watching.summary import RunSummary, Status
from pulse_swarm.concurrency import BackgroundTasks, Signal
from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery.heartbeat import pause_reason
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.presence import SignedPresence
from pulse_swarm.protocol.reports import GetSilent, Silent
from pulse_swarm.protocol.retention import Kept, SwapKept
from pulse_swarm.protocol.round_deadline import LIVE_SECONDS
from pulse_swarm.protocol.wire import Extension, M, Message
from pulse_swarm.telemetry.trackers import Track

PERIOD_SECONDS = 2.0
PRESENCES_PER_SECOND = 100  # a large roster is read less often, since someone pays for the hub's traffic
ASK_SECONDS = 5.0
SETTLE_SECONDS = 10.0  # for trainers to report a round, before trackers get its figures


def asking(swarm: Swarm, hub: bytes) -> Ask:
    async def ask(request: Message, reply: type[M]) -> M | None:
        if isinstance(request, Extension):
            return await swarm.client.if_supported(hub, request, reply)
        return await swarm.client.call(hub, request, reply)

    return ask


class View:
    """`swarm` has joined with no role. `track` gets each figure of each round once."""

    def __init__(self, swarm: Swarm, track: Track | None = None, account: RunSummary | None = None) -> None:
        self._swarm, self._chain, self._track = swarm, swarm.chain, track
        self._account, self._links = account or RunSummary(swarm.history), Links()
        self._answered: dict[bytes, float] = {}
        self._present: list[SignedPresence] = []  # as of the last time that a hub could be read
        self._silent: dict[bytes, int] = {}  # the last presence of each, by its sequence
        self._reached = False
        self._kept: Kept | None = None
        self._roster_due = self._credits_due = 0.0
        self._ended_at: float | None = None
        self._errands, self._done = BackgroundTasks(), Signal()

    async def first(self) -> Status:
        """For a swarm that has just been synced."""
        self._space_roster()
        with suppress(TimeoutError):  # a frozen hub holds up no look for long
            async with asyncio.timeout(ASK_SECONDS):
                await asyncio.gather(*map(self._greet, self._connected_hubs()))
        await self._read()
        return self._status()

    async def follow(self, show: Callable[[Status], None]) -> None:
        """Waits for no hub, so it goes on while they are down or frozen, and says that they are."""
        show(await self.first())
        try:
            while True:
                await asyncio.sleep(PERIOD_SECONDS)
                for hub in self._connected_hubs():
                    self._errands.start(hub, self._greet, hub)
                self._errands.start("read", self._read)
                await self._done.wait(PERIOD_SECONDS)
                show(self._status())
        finally:
            await self._errands.close()
            self._feed(self._chain.round)

    def _connected_hubs(self) -> list[bytes]:
        """Voters first, since they hear from every peer."""
        return [hub for hub in self._swarm.mesh.hubs() if hub in self._swarm.mesh.connected]

    def _live_hubs(self) -> list[bytes]:
        since = time.monotonic() - LIVE_SECONDS
        return [hub for hub in self._connected_hubs() if self._answered.get(hub, since) > since]

    async def _greet(self, hub: bytes) -> None:
        if await self._swarm.heartbeats.tell(hub, presence=False):
            self._answered[hub] = time.monotonic()

    def _space_roster(self) -> None:
        self._roster_due = time.monotonic() + len(self._swarm.roster.present()) / PRESENCES_PER_SECOND

    async def _read(self) -> None:
        """From the first hub that answers, and from the next as well if that one keeps no reports."""
        hubs, read = self._live_hubs(), 0
        for hub in hubs:
            with suppress(PeerFailure):
                if await self._swarm.replication.pull(hub):
                    newest = self._chain.round  # the log may grow while the figures are read
                    whole, read = await self._read_hub(hub), read + 1
                    self._reached = True
                    if whole or read == len(hubs):
                        self._settle(newest)
                        break
        self._done.fire()

    async def _read_hub(self, hub: bytes) -> bool:
        swarm, account, ask = self._swarm, self._account, asking(self._swarm, hub)
        if roster_due := time.monotonic() >= self._roster_due:
            await swarm.heartbeats.ask_roster(hub)
            self._space_roster()
        self._present = swarm.roster.present()
        if roster_due or not self._reached:
            await self._links.read(swarm, self._live_hubs())
        await account.read_figures(ask)
        if not await account.read_learning(ask):
            return False
        if (roster_due or not self._reached) and (silent := await ask(GetSilent(), Silent)):
            # A hub forgets a silent peer a little before we do.
            quiet = [s for s in self._present if s.signer in silent.peers or self._is_silent(s)]
            self._silent = {signed.signer: signed.body.sequence for signed in quiet}
        if time.monotonic() >= self._credits_due:
            await account.contributors.read(ask)
            self._kept = await ask(SwapKept(), Kept)
            self._credits_due = (
                time.monotonic() + len(account.contributors.contributions) / PRESENCES_PER_SECOND
            )
        if not self._chain.refusal(swarm.identity.id, swarm.client.hello.shown, "inference"):
            await account.read_excerpts(ask)
        return True

    def _settle(self, newest: int) -> None:
        """A round's figures go to the trackers once its trainers have had time to report it."""
        chain, now = self._chain, time.monotonic()
        self._ended_at = (self._ended_at or now) if chain.ended else None
        over = self._ended_at is not None and now - self._ended_at > SETTLE_SECONDS
        self._feed(newest if over else newest - 2)
        self._account.series.fold(newest)

    def _feed(self, last: int) -> None:
        self._account.count()
        if self._track:
            for round, figures in self._account.series.news(last):
                self._track(round, figures)

    def _status(self) -> Status:
        swarm, chain = self._swarm, self._chain
        self._reached &= bool(self._live_hubs())
        heads = {
            voter: head for voter, head in swarm.heartbeats.heads().items() if voter in swarm.mesh.connected
        }
        mismatches = swarm.client.mismatches
        if len(heads) < chain.majority and (other := mismatches.among(chain.voters)):
            raise PulseError(other)  # for all we can tell the run is going well
        present = members.in_order(self._present)
        live = {signed.signer: signed.body for signed in present if not self._is_silent(signed)}
        status = self._account.status(live if self._reached else None)
        paused = pause_reason(chain, heads)
        if self._reached:
            paused = paused or members.too_few_verifiers(chain, live)
        return status | {
            "reached": self._reached,
            "paused": None if chain.ended else paused,
            "waiting": members.waiting(chain, live) if self._reached and not chain.ended else None,
            "voters": [
                members.voter_row(v, swarm.roster.get(v), heads.get(v), mismatches.of(v))
                for v in chain.voters
            ],
            "verifiers": [
                members.verifier_row(v, swarm.roster.get(v), v in live if self._reached else None)
                for v in chain.verifiers
            ],
            "peers": [
                members.peer_row(swarm, signed, self._state(signed), self._account.contributors.contributions)
                | self._links.of(signed.signer)
                for signed in present
            ],
            "direct_share": self._links.direct_share(),
            "left_out": members.left_out(present),
            **kept_status(chain, self._kept),
        }

    def _is_silent(self, signed: SignedPresence) -> bool:
        return self._silent.get(signed.signer) == signed.body.sequence

    def _state(self, signed: SignedPresence) -> str:
        return "unknown" if not self._reached else "silent" if self._is_silent(signed) else signed.body.state
