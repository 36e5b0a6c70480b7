"""A peer's part in reporting: it tells the hubs of its own work, and as a hub it keeps what it is told."""

import asyncio
import time
from collections.abc import Callable

from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol import reports as r
from pulse_swarm.protocol.presence import Presence
from pulse_swarm.protocol.round_deadline import CHECK_IN_SECONDS, LIVE_SECONDS
from pulse_swarm.telemetry.courier import Courier
from pulse_swarm.telemetry.credit import CreditBook, attesters
from pulse_swarm.telemetry.learning import LearningBook
from pulse_swarm.telemetry.rounds import FILE, OPEN_ROUNDS, PERIOD_SECONDS


class Reports:
    """`told` hears of this peer's own standing, from the first of the hubs that keep one."""

    def __init__(self, swarm: Swarm, told: Callable[[r.Standing], None]) -> None:
        self._swarm, self._told = swarm, told
        path = swarm.home.path / FILE
        self._learning, self._credit = LearningBook(path, swarm.chain), CreditBook(path, swarm.history)
        self._courier = Courier(swarm.client, swarm.mesh, self._answered)
        self._heard: dict[bytes, float] = {}
        self._standings: dict[bytes, r.Standing] = {}

    def start(self) -> None:
        swarm = self._swarm
        swarm.server.route(r.TellLearning, self._take, need="trainer")
        swarm.server.route(r.TellVerdicts, self._take, need="trainer")
        swarm.server.route(r.GetLearning, self._answer_learning)
        swarm.server.route(r.GetCredits, self._answer_credits)
        swarm.server.route(r.GetSilent, self._answer_silent)
        swarm.server.route(r.GetExcerpts, self._answer_excerpts, need="inference")  # as for the task's file
        swarm.roster.listeners.append(self._hear)
        swarm.spawn(self._courier.run())
        swarm.spawn(self._keep_writing())

    def tell_learning(self, report: r.TellLearning) -> None:
        self._send(report)

    def tell_verdicts(self, report: r.TellVerdicts) -> None:
        """Only if a hub would believe it: not from a peer that is catching up, or that attests nothing."""
        history = self._swarm.history
        recent = history.chain.round - OPEN_ROUNDS <= report.round <= history.chain.round
        if report.verdicts and recent and self._swarm.identity.id in attesters(history, report.round):
            self._send(report)

    def _send(self, report: r.TellLearning | r.TellVerdicts) -> None:
        self._courier.send(report)
        if self._is_hub:
            self._answered(self._swarm.identity.id, self._keep(self._swarm.identity.id, report))

    def _answered(self, hub: bytes, standing: r.Standing) -> None:
        """Hubs that were down for different rounds can differ, and the log should not swing between them."""
        swarm = self._swarm
        self._standings[hub] = standing
        near = {swarm.identity.id, *swarm.mesh.connected}.intersection(self._standings)
        if hub == next((peer for peer in [*swarm.chain.voters, *sorted(near)] if peer in near), hub):
            self._told(standing)

    @property
    def _is_hub(self) -> bool:
        return self._swarm.role == "bootstrap" or self._swarm.voting.is_voter

    def _hear(self, peer: bytes, presence: Presence) -> None:
        if self._is_hub:
            self._heard[peer] = time.monotonic()
            if presence.role == "trainer":
                self._credit.hear_name(peer, presence.name)
                if presence.work:  # all that a trainer of the first release says about its steps
                    self._credit.hear_steps(peer, presence.work.round, presence.work.steps)

    async def _take(self, peer: bytes, report: r.TellLearning | r.TellVerdicts) -> r.Standing:
        return self._keep(peer, report) if self._is_hub else r.Standing()

    def _keep(self, peer: bytes, report: r.TellLearning | r.TellVerdicts) -> r.Standing:
        if isinstance(report, r.TellVerdicts):
            self._credit.hear_verdicts(peer, report)
        else:
            self._learning.hear(peer, report)
            self._credit.hear_steps(peer, report.learning.round, report.steps)
        return r.Standing(marks=self._credit.of(peer).marks)

    async def _keep_writing(self) -> None:
        try:
            while True:
                await asyncio.sleep(PERIOD_SECONDS)
                self._write()
        finally:
            self._write()

    def _write(self) -> None:
        if self._is_hub:
            self._learning.write()
            self._credit.write()
        self._heard = {peer: at for peer, at in self._heard.items() if self._swarm.roster.get(peer)}

    async def _answer_learning(self, _: bytes, request: r.GetLearning) -> r.LearningPage:
        return self._learning.page(request)

    async def _answer_excerpts(self, *_: object) -> r.Excerpts:
        return self._learning.excerpts()

    async def _answer_credits(self, _: bytes, request: r.GetCredits) -> r.CreditPage:
        return self._credit.page(request)

    async def _answer_silent(self, *_: object) -> r.Silent:
        """Every live peer keeps a connection to a voter and checks in on it. Other hubs can't tell."""
        swarm, now = self._swarm, time.monotonic()

        def is_silent(peer: bytes) -> bool:
            allowed = LIVE_SECONDS if peer in swarm.mesh.connected else CHECK_IN_SECONDS
            return peer != swarm.identity.id and now - self._heard.get(peer, now) > allowed

        present = [signed.signer for signed in swarm.roster.present()] if swarm.voting.is_voter else []
        return r.Silent(peers=tuple(filter(is_silent, present)))
