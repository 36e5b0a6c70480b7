"""A peer's place in a run: all the network's parts, put together and kept running."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any

from pulse_swarm.concurrency import Signal, cancel_all
from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery.dht import Dht
from pulse_swarm.net.discovery.heartbeat import Heartbeats
from pulse_swarm.net.discovery.mesh import Mesh
from pulse_swarm.net.discovery.presence import OwnPresence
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
from pulse_swarm.net.transport.router import Router
from pulse_swarm.net.transport.rpc import PROTOCOL, Client
from pulse_swarm.protocol.forks import TellFork
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.presence import Role
from pulse_swarm.protocol.records import Certificate, Seal
from pulse_swarm.protocol.requests import DialBack, GetChunk, GetLog, GetRoster, Have, Heartbeat
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.retention.pruning import Pruner
from pulse_swarm.storage.catch_up import CatchUpPlan
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store

SYNC_SECONDS = 15.0


class Swarm:
    """Made by `joining.join`. A peer with no role only looks: it announces and serves nothing.

    Most code is given only a part of it; see `pulse_swarm.net.interfaces`.
    """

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
        self.router = Router(self.chain, client.traffic)
        bootstrap = role == "bootstrap"
        self.mesh = Mesh(daemon, home, code, self.chain, self.roster, self.identity.id, sparing=not bootstrap)
        self.transfer = Transfer(self.store, client, self.mesh, bootstrap, options.max_upload)
        self.replication = Replication(daemon, client, history, self.changed, self.mesh.members)
        self.voting = Voting(
            self.identity, home, history, self.store, client, self.transfer, self.replication
        )
        self.forks = Forks(home, history, client, self.voting)
        self.presence = OwnPresence(role or "inference")
        self.heartbeats = Heartbeats(
            self.identity,
            self.presence,
            self.chain,
            client,
            self.mesh,
            self.roster,
            self.replication,
            self.voting,
            self.changed,
        )
        self.pruner = Pruner(history, self.store, self.transfer, self._hindmost)
        self.store.in_use += [self._announced, self.voting.wanted]
        self._reach = Reach(daemon, client, self.mesh, bool(options.announce))
        self.linker = Linker(self.chain, daemon, client, self.mesh, self.roster, self._is_hidden)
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
        router = self.router
        router.route(Heartbeat, self.heartbeats.answer)
        router.route(GetRoster, self.heartbeats.answer_roster)
        router.route(GetLog, self.replication.answer_log)
        router.route(Certificate, self.replication.answer_record)
        router.route(Seal, self.replication.answer_record)
        router.route(DialBack, self._reach.answer)
        router.route(TellFork, self.forks.answer)
        self.replication.is_of_a_fork = self.forks.examine
        self.voting.route(router)
        if self.role == "bootstrap":
            udp = for_udp(self.daemon.listen) if self._introduces else []
            introducer = Introducer(self.chain, router, self.client, self.mesh, self.roster, udp)
            for reflector in introducer.reflectors.values():
                self.spawn(reflector.run())
        else:
            self.linker.route(router)
            self.spawn(self.linker.run())
        self.changed.listeners.append(self.voting.wake)
        self.transfer.stored.listeners.append(self.voting.wake)
        await self.serve()
        self.spawn(self.replication.run())
        self.spawn(self.voting.run())
        self.spawn(self.forks.run())
        self.spawn(self.heartbeats.run())
        self.spawn(self._reach.run(lambda reachable: self.presence.update(reachable=reachable)))
        self.spawn(self.heartbeats.discover(Dht(self.daemon, self.identity.id, self.run.id, self.roster)))
        self.spawn(
            self.pruner.run(
                self._holds_history,
                lambda: self.voting.is_disabled,
                lambda round: self.presence.update(holds_up_to=round),
            )
        )

    async def serve(self) -> None:
        """Start to answer. A peer with no role may call this, to hand out payloads and nothing else."""
        self.router.route(Have, self.transfer.answer_have, need="inference")
        self.router.route(GetChunk, self.transfer.answer_chunk, need="inference")
        await self.daemon.handle(PROTOCOL, self.router.serve)

    async def stop(self) -> None:
        """Runs to its end even if cancelled, or the supervisor would outlive the daemon and start another."""
        stopping = asyncio.create_task(self._stop())
        try:
            await asyncio.shield(stopping)
        finally:
            await stopping

    async def _stop(self) -> None:
        if self.role and self.presence.current.state != "leaving":
            await self.heartbeats.leave()
        await cancel_all(self._tasks)
        await self.replication.close()
        await self.transfer.close()

    @property
    def is_server(self) -> bool:
        """Whether this peer keeps the run's telemetry and old versions: as a bootstrap, as a voter, or as a
        former voter whose successors have yet to copy them."""
        outgoing = self.identity.id in self.chain.former_voters and not self.is_handed_over()
        return self.role == "bootstrap" or self.voting.is_voter or outgoing

    def is_handed_over(self) -> bool:
        """Whether most of the voters hold all that the former voters had, so that those can be switched off."""
        since = self.chain.voters_since
        presences = filter(None, map(self.roster.get, self.chain.voters))
        done = [p for p in presences if p.inherited >= since and (p.holds_up_to or 0) >= since]
        return len(done) >= self.chain.majority

    def _hindmost(self) -> int:
        rounds = (signed.body.round for signed in self.roster.present() if signed.signer != self.identity.id)
        return min(rounds, default=self.chain.round)

    def _is_hidden(self) -> bool:
        return self.presence.current.reachable is False and not self.voting.is_voter

    def _holds_history(self) -> bool:
        candidate = any(self.identity.id in head.candidates for head in self.heartbeats.heads().values())
        return self.is_server or candidate

    def _announced(self) -> Iterable[Ref]:
        presence = self.presence.current
        if presence.offer:
            yield presence.offer.payload
        if presence.version:
            yield presence.version.patch

    async def sync(self, seconds: float) -> bool:
        """Bring the log and the roster up to date from the servers that answer. False if none does."""
        asked: set[bytes] = set()
        answered = False

        async def ask(peer: bytes) -> None:
            nonlocal answered
            if await self.replication.pull(peer):
                answered = True
                await self.heartbeats.ask_roster(peer)

        def fresh() -> set[bytes]:
            return self.mesh.connected.intersection(self.mesh.servers()) - asked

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
            if mismatch := self.client.mismatch(self.mesh.servers()):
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
