"""The network side of telemetry: a peer sends its reports, and as a server it keeps those that it is sent."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from pulse_swarm.net.interfaces import ServerAccess
from pulse_swarm.protocol import reports as r
from pulse_swarm.protocol.presence import Presence
from pulse_swarm.protocol.requests import Refusal
from pulse_swarm.protocol.round_deadline import HEARTBEAT_SECONDS, LIVE_SECONDS
from pulse_swarm.telemetry.courier import Courier
from pulse_swarm.telemetry.credit import CreditBook, attesters
from pulse_swarm.telemetry.held_out import HeldOutBook
from pulse_swarm.telemetry.reading import credit_pages, metric_pages
from pulse_swarm.telemetry.rounds import FILE, OPEN_ROUNDS, RoundBook, excerpts_table

WRITE_SECONDS = 2.0


class TelemetryService:
    """`on_score` hears each score that this peer gets as a server, under the run's id if it is the trainers'.
    `on_standing` hears its own credit and marks."""

    def __init__(
        self,
        swarm: ServerAccess,
        on_score: Callable[[bytes, r.Score], None],
        on_standing: Callable[[r.Standing], None],
    ) -> None:
        self._swarm, self._on_score, self._on_standing = swarm, on_score, on_standing
        path = swarm.home.path / FILE
        self._rounds, self._credit = RoundBook(path, swarm.history), CreditBook(path, swarm.history)
        self._courier = Courier(swarm.client, swarm.mesh, self._answered)
        self._held_out = HeldOutBook(swarm.history)
        self._newest_score: r.Score | None = None
        self._stored_excerpts = excerpts_table(path)
        self._excerpts = deque((self._stored_excerpts.get(0) or r.Excerpts(recent=())).recent, r.MAX_EXCERPTS)
        self._written_excerpts = tuple(self._excerpts)
        self._activity: dict[bytes, r.PeerActivity] = {}
        self._heard_at: dict[bytes, float] = {}
        self._answering: set[bytes] = set()  # servers that have taken a report of ours

    def start(self) -> None:
        swarm, route = self._swarm, self._swarm.router.route
        route(r.TrainerReport, self._take, need="trainer")
        route(r.VerdictReport, self._take, need="trainer")
        route(r.HeldOutMarks, self._take, need="trainer")
        route(r.Score, self._take, need="inference")
        route(r.GetMetrics, self._answer_metrics)
        route(r.GetCredits, self._answer_credits)
        route(r.GetActivity, self._answer_activity)
        route(
            r.GetExcerpts, self._answer_excerpts, need="inference"
        )  # they quote the task, which is for members
        swarm.roster.listeners.append(self._hear_presence)
        swarm.spawn(self._courier.run())
        swarm.spawn(self._keep_writing())

    def send(self, report: r.Report) -> None:
        """Verdicts go out only if a server would believe them: from an attester, about a recent round."""
        history, me = self._swarm.history, self._swarm.identity.id
        if isinstance(report, r.VerdictReport):
            recent = history.chain.round - OPEN_ROUNDS <= report.round <= history.chain.round
            if not (report.verdicts and recent and me in attesters(history, report.round)):
                return
        self._courier.send(report)
        if self._swarm.is_server:
            self._answered(me, self._keep(me, report))

    def _answered(self, server: bytes, standing: r.Standing) -> None:
        """Only one server's reply is shown. Two can differ, if they were down for different rounds."""
        swarm = self._swarm
        self._answering.add(server)
        near = {swarm.identity.id, *swarm.mesh.connected} & self._answering
        if server == next((peer for peer in [*swarm.chain.voters, *sorted(near)] if peer in near), server):
            self._on_standing(standing)

    async def copy_from(self, server: bytes) -> None:
        """Add all that another server has recorded to our own records."""
        ask = partial(self._swarm.client.call, server)
        async for records in credit_pages(ask):
            self._credit.merge(records)
        async for rounds in metric_pages(ask, -1):
            self._rounds.merge(rounds)

    def _hear_presence(self, peer: bytes, presence: Presence) -> None:
        if self._swarm.is_server:
            self._heard_at[peer] = time.monotonic()
            if presence.role == "trainer":
                self._credit.hear_name(peer, presence.name)

    async def _take(self, peer: bytes, report: r.Report) -> r.Standing | Refusal:
        if not self._swarm.is_server:  # the sender may have seen the commit that names us before we have
            return Refusal(code="missing", text="that peer is not a server of this run")
        return self._keep(peer, report)

    def _keep(self, peer: bytes, report: r.Report) -> r.Standing:
        activity = self._activity.get(peer) or r.PeerActivity(peer=peer)
        latest: dict[str, Any] = {}
        if isinstance(report, r.Score):
            self._rounds.hear_score(peer, report)
            self._on_score(peer, report)
            latest["score"] = report
        elif isinstance(report, r.HeldOutMarks):
            self._held_out.hear(peer, report)
            self._settle_scores()
        elif isinstance(report, r.VerdictReport):
            self._credit.hear_verdicts(peer, report)
            new = [
                r.LeftOut(round=report.round, peer=v.peer, reason=v.left_out)
                for v in report.verdicts
                if v.left_out
            ]
            latest["left_out"] = tuple(dict.fromkeys([*activity.left_out, *new]))[-8:]
        else:
            metrics = report.metrics
            self._credit.hear_steps(peer, metrics.round, report.steps)
            self._credit.hear_signal(peer, metrics.signal)
            if self._rounds.hear(peer, metrics):
                self._excerpts.extend(
                    r.HeardExcerpt(round=metrics.round, peer=peer, excerpt=e) for e in report.excerpts
                )
            latest = metrics.model_dump(include={"reward", "milliseconds"}, exclude_none=True)
        self._activity[peer] = activity.model_copy(update=latest)
        return self._credit.standing(peer, self._newest_score)

    def _settle_scores(self) -> None:
        for score in self._held_out.settle():
            self._rounds.hear_crowd(score)
            self._on_score(self._swarm.run.id, score)
            self._newest_score = max(score, self._newest_score or score, key=lambda each: each.round)

    async def _keep_writing(self) -> None:
        try:
            while True:
                await asyncio.sleep(WRITE_SECONDS)
                self._write()
        finally:
            self._write()

    def _write(self) -> None:
        swarm = self._swarm
        if swarm.is_server:
            self._settle_scores()
            self._rounds.write()
            self._credit.write()
            if (recent := tuple(self._excerpts)) != self._written_excerpts:
                self._stored_excerpts.put({0: r.Excerpts(recent=recent)})
                self._written_excerpts = recent
        for known in (self._heard_at, self._activity):
            for peer in [
                peer for peer in known if not swarm.roster.get(peer) and peer not in swarm.mesh.connected
            ]:
                del known[peer]

    async def _answer_metrics(self, _: bytes, request: r.GetMetrics) -> r.MetricsPage:
        return self._rounds.page(request)

    async def _answer_credits(self, _: bytes, request: r.GetCredits) -> r.CreditPage:
        return self._credit.page(request)

    async def _answer_excerpts(self, *_: object) -> r.Excerpts:
        return r.Excerpts(recent=tuple(self._excerpts))

    async def _answer_activity(self, *_: object) -> r.Activity:
        swarm, now = self._swarm, time.monotonic()

        def activity(peer: bytes) -> r.PeerActivity:
            # Every live peer keeps a connection to each voter and sends heartbeats on it. Other servers get none.
            allowed = LIVE_SECONDS if peer in swarm.mesh.connected else HEARTBEAT_SECONDS
            silent = (
                swarm.voting.is_voter
                and peer != swarm.identity.id
                and now - self._heard_at.get(peer, now) > allowed
            )
            return (self._activity.get(peer) or r.PeerActivity(peer=peer)).model_copy(
                update={"silent": silent}
            )

        return r.Activity(peers=tuple(activity(signed.signer) for signed in swarm.roster.present()))
