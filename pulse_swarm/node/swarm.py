"""A peer's place in a run: all the network's parts, put together and kept running."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any

from pulse_swarm.concurrency import Signal
from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery.dht import Dht
from pulse_swarm.net.discovery.heartbeat import Heartbeats
from pulse_swarm.net.discovery.mesh import Mesh
from pulse_swarm.net.discovery.reach import Reach
from pulse_swarm.net.discovery.roster import Members
from pulse_swarm.net.log.forks import Forks
from pulse_swarm.net.log.replication import Replication
from pulse_swarm.net.log.voting import Voting
from pulse_swarm.net.nat.introducer import Introducer
from pulse_swarm.net.nat.linking import Linker
from pulse_swarm.net.options import Options
from pulse_swarm.net.transfer.download import Unavailable
from pulse_swarm.net.transfer.transfer import Transfer
from pulse_swarm.net.transport.daemon import Daemon
from pulse_swarm.net.transport.interfaces import for_udp
from pulse_swarm.net.transport.rpc import PROTOCOL, Client
from pulse_swarm.net.transport.server import Server
from pulse_swarm.protocol.bootstraps import SwapBootstraps
from pulse_swarm.protocol.forks import TellFork
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.presence import Presence, Role
from pulse_swarm.protocol.records import Certificate, Seal
from pulse_swarm.protocol.requests import DialBack, GetChunk, GetFigures, GetLog, GetRoster, Have, Heartbeat
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.super_seeding import Deal
from pulse_swarm.retention.pruning import Pruner
from pulse_swarm.storage.catch_up import CatchUpPlan
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.telemetry.rounds import RoundMetricsBook

SYNC_SECONDS = 15.0


class Swarm:
    """Made by `joining.join`. A peer with no role only looks: it announces and serves nothing."""

    def __init__(
        self,
        code: JoinCode,
        home: Home,
        role: Role | None,
        options: Options,
        daemon: Daemon,
        client: Client,
        history: History,
    ) -> None:
        self.home, self.role, self.daemon, self.client, self.history = home, role, daemon, client, history
        self.identity = home.identity()
        self.chain = history.chain
        self.run = self.chain.run
        self.changed = Signal()  # the log has grown, or a voter has answered
        self.store = Store(home.payloads, options.max_disk)
        self.roster = Members(self.chain)
        self.server = Server(self.chain, client.traffic)
        bootstrap = role == "bootstrap"
        self.mesh = Mesh(daemon, home, code, self.chain, self.roster, self.identity.id, sparing=not bootstrap)
        self.transfer = Transfer(self.store, client, self.mesh, bootstrap, options.max_upload)
        self.replication = Replication(daemon, client, history, self.changed, self.mesh.members)
        self.voting = Voting(
            self.identity, home, history, self.store, client, self.transfer, self.replication
        )
        self.forks = Forks(home, history, client, self.voting)
        presence = Presence(sequence=0, role=role or "inference")
        self.heartbeats = Heartbeats(
            self.identity,
            presence,
            self.chain,
            client,
            self.mesh,
            self.roster,
            self.replication,
            self.voting,
            self.changed,
        )
        self.update = self.heartbeats.update
        self.archive = Pruner(history, self.store, self.transfer, self._hindmost)
        self.archive.pins += [self._announced, self.voting.wanted, self.voting.wanted_later]
        self._figures = RoundMetricsBook(home.path / "figures.sqlite", history, self._is_hub)
        self._reach = Reach(daemon, client, self.mesh, bool(options.announce))
        self.linker = Linker(daemon, client, self.mesh, self.roster, self._is_hidden)
        self._introduces = options.direct_links and not code.is_loopback
        self._tasks: list[asyncio.Task[object]] = []
        self._owner = asyncio.current_task()
        self.failure: BaseException | None = None

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """Run `work` for as long as the peer is in the run. If it fails, the peer stops with its error."""
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(self._check)

    def _check(self, task: asyncio.Task[object]) -> None:
        if not task.cancelled() and task.exception() and not self.failure and self._owner:
            self.failure = task.exception()
            self._owner.cancel()

    async def start(self) -> None:
        self.spawn(self.daemon.supervise())
        self.spawn(self.mesh.run())
        if self.role is None:
            return
        server = self.server
        server.route(Heartbeat, self.heartbeats.answer)
        server.route(GetRoster, self.heartbeats.answer_roster)
        server.route(GetLog, self.replication.answer_log)
        server.route(Certificate, self.replication.answer_record)
        server.route(Seal, self.replication.answer_record)
        server.route(GetFigures, self._figures.answer)
        server.route(DialBack, self._reach.answer)
        server.route(SwapBootstraps, self.mesh.named.answer)
        server.route(TellFork, self.forks.answer)
        self.replication.is_of_a_fork = self.forks.examine
        self.voting.route(server)
        if self.role == "bootstrap":
            server.route(Deal, self.transfer.answer_deal, need="inference")
            udp = for_udp(self.daemon.listen) if self._introduces else []
            for reflector in Introducer(server, self.client, self.mesh, self.roster, udp).reflectors.values():
                self.spawn(reflector.run())
        else:
            self.linker.route(server)
            self.spawn(self.linker.run())
        self.roster.listeners.append(self._figures.hear)
        self.changed.listeners.append(self.voting.wake)
        self.transfer.stored.listeners.append(self.voting.wake)
        await self.serve()
        self.spawn(self.replication.run())
        self.spawn(self.voting.run())
        self.spawn(self.forks.run())
        self.spawn(self.mesh.named.run(self.client, self.mesh))
        self.spawn(self.heartbeats.run())
        self.spawn(self._figures.run())
        self.spawn(self._reach.run(lambda reachable: self.update(reachable=reachable)))
        self.spawn(self.heartbeats.discover(Dht(self.daemon, self.identity.id, self.run.id, self.roster)))
        self.spawn(
            self.archive.run(
                self._is_archivist, lambda: self.voting.is_disabled, lambda round: self.update(archived=round)
            )
        )

    async def serve(self) -> None:
        """Start to answer. A peer with no role may call this, to hand out payloads and nothing else."""
        self.server.route(Have, self.transfer.answer_have, need="inference")
        self.server.route(GetChunk, self.transfer.answer_chunk, need="inference")
        await self.daemon.handle(PROTOCOL, self.server.serve)

    async def stop(self) -> None:
        """Runs to its end even if cancelled, or the supervisor would outlive the daemon and start another."""
        stopping = asyncio.create_task(self._stop())
        try:
            await asyncio.shield(stopping)
        finally:
            await stopping

    async def _stop(self) -> None:
        if self.role and self.heartbeats.presence.state != "leaving":
            await self.heartbeats.leave()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.replication.close()
        await self.transfer.close()

    def _is_hub(self) -> bool:
        return self.role == "bootstrap" or self.voting.is_voter

    def _hindmost(self) -> int:
        rounds = (signed.body.round for signed in self.roster.present() if signed.signer != self.identity.id)
        return min(rounds, default=self.chain.round)

    def _is_hidden(self) -> bool:
        return self.heartbeats.presence.reachable is False and not self.voting.is_voter

    def _is_archivist(self) -> bool:
        candidate = any(self.identity.id in head.candidates for head in self.heartbeats.heads().values())
        return self._is_hub() or candidate

    def _announced(self) -> Iterable[Ref]:
        presence = self.heartbeats.presence
        if presence.offer:
            yield presence.offer.payload
        if presence.version:
            yield presence.version.patch
        if presence.snapshot and self.chain.is_owed(presence.snapshot):
            yield from (presence.snapshot.state, presence.snapshot.anchor)

    async def sync(self, seconds: float) -> bool:
        """Bring the log and the roster up to date from the hubs that answer. False if none does."""
        asked: set[bytes] = set()
        answered = False

        async def ask(peer: bytes) -> None:
            nonlocal answered
            if await self.replication.pull(peer):
                answered = True
                await self.heartbeats.ask_roster(peer)

        def fresh() -> set[bytes]:
            return self.mesh.connected.intersection(self.mesh.hubs()) - asked

        while await self.mesh.changed.until(fresh, seconds):
            peers = fresh()
            asked |= peers
            await asyncio.gather(*map(ask, peers))
            if answered:
                if asked >= {*self.chain.voters} - {self.identity.id}:
                    break
                seconds = min(seconds, 2.5)  # for the voters that the roster has just located
        return answered

    async def require_sync(self) -> None:
        if not await self.sync(SYNC_SECONDS):
            among = self.client.mismatches.among
            if mismatch := among(self.chain.voters) or among(self.mesh.hubs(), "bootstrap"):
                raise PulseError(f"cannot read the run's log from {mismatch}")
            raise PulseError("no bootstrap or voter of this run answers; check that one is running")

    async def fetch_plan(self, choices: list[CatchUpPlan], round: int) -> CatchUpPlan:
        """Fetch the first of the plans to a round that peers can supply."""
        for plan in choices:
            with suppress(Unavailable):
                await self.transfer.fetch_all(
                    [(ref, self.chain.attesters) for ref in plan.payloads], f"round {round}"
                )
                return plan
        raise Unavailable(f"no peer that is online supplies round {round}; try again when a voter is up")
