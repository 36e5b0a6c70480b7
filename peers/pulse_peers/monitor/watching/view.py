"""Where a run stands. Rounds and sizes come from its checked log, and the rest from what peers claim."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from pulse_peers.monitor.watching.series import Series
from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery.checkin import pause_reason
from pulse_swarm.net.figures import KEPT_ROUNDS
from pulse_swarm.net.swarm import Swarm
from pulse_swarm.net.transport.rpc import PeerFailure, printable
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.presence import PHASES, Presence, SignedPresence
from pulse_swarm.protocol.records import Version
from pulse_swarm.protocol.requests import MAX_FIGURES, FiguresPage, GetFigures, Head

Status = dict[str, Any]

PERIOD_SECONDS = 2.0
PRESENCES_PER_SECOND = 100  # a large roster is read less often, since someone pays for the hub's traffic
ASK_SECONDS = 5.0
_ROLES = ("bootstrap", "trainer", "verifier", "inference")


def _seconds(milliseconds: tuple[int, ...]) -> dict[str, float]:
    return {phase: spent / 1000 for phase, spent in zip(PHASES, milliseconds, strict=True)}


class View:
    """`swarm` has joined with no role."""

    def __init__(self, swarm: Swarm) -> None:
        self._swarm, self._chain = swarm, swarm.chain
        self._series = Series()
        self._counted = self._patched = 0  # the newest commit and version in the totals
        self._contributions: Counter[bytes] = Counter()
        self._totals = Counter(contributions=0, contribution_bytes=0, patches=0, patch_bytes=0)
        self._roster_due = 0.0

    async def first(self) -> Status:
        await self._swarm.require_sync()
        self._space_roster()
        return await self._look()

    async def updates(self) -> AsyncIterator[Status]:
        """Goes on while hubs are down, and says that they are."""
        yield await self.first()
        while True:
            await asyncio.sleep(PERIOD_SECONDS)
            yield await self._look()

    def _space_roster(self) -> None:
        self._roster_due = time.monotonic() + len(self._swarm.roster.present()) / PRESENCES_PER_SECOND

    async def _look(self) -> Status:
        swarm = self._swarm
        asking = [
            asyncio.create_task(swarm.check_ins.tell(voter, presence=False))
            for voter in swarm.mesh.connected.intersection(self._chain.voters)
        ]
        try:
            if asking:  # a frozen voter holds up no look for long
                await asyncio.wait(asking, timeout=ASK_SECONDS)
        finally:
            for task in asking:
                task.cancel()
        heads = swarm.check_ins.heads()
        if len(heads) < self._chain.majority and (other := swarm.client.mismatches.among(self._chain.voters)):
            raise PulseError(other)  # for all we can tell the run is going well
        bootstraps = swarm.mesh.connected.intersection(swarm.mesh.hubs()).difference(self._chain.voters)
        for hub in [*filter(heads.__contains__, self._chain.voters), *bootstraps]:
            if await self._read(hub):
                break
        self._count()
        return self._status(swarm.check_ins.heads())

    async def _read(self, hub: bytes) -> bool:
        swarm = self._swarm
        if not await swarm.replication.pull(hub):
            return False
        if time.monotonic() >= self._roster_due:
            await swarm.check_ins.ask_roster(hub)
            self._space_roster()
        newest, after = self._chain.round, self._series.folded
        for _ in range(KEPT_ROUNDS // MAX_FIGURES + 1):
            try:
                page = await swarm.client.call(hub, GetFigures(after=after), FiguresPage)
            except PeerFailure:
                return False
            for figures in page.rounds:
                after = figures.round
                if figures.round <= newest:
                    seconds = _seconds(figures.milliseconds) if figures.milliseconds else {}
                    claimed = {"reward": figures.reward, "sent": figures.sent, "accuracy": figures.accuracy}
                    self._series.put(figures.round, **claimed, **seconds)
            if not page.more:
                break
        self._count()
        self._series.fold(newest)
        return True

    def _count(self) -> None:
        for commit in self._swarm.history.commits(self._counted):
            self._counted, count = commit.round, len(commit.entries)
            size = sum(entry.payload.size for entry in commit.entries)
            self._contributions.update(entry.peer for entry in commit.entries)
            self._totals.update(contributions=count, contribution_bytes=size)
            self._series.put(
                commit.round, contributions=count, contribution_bytes=size / count if count else None
            )
            self._count_patch(commit.sealed)
        self._count_patch(self._chain.sealed)

    def _count_patch(self, version: Version | None) -> None:
        if version and version.round > self._patched:
            self._patched = version.round
            self._totals.update(patches=1, patch_bytes=version.patch.size)
            self._series.put(version.round, patch_bytes=version.patch.size)

    def _status(self, heads: dict[bytes, Head]) -> Status:
        chain, model = self._chain, self._chain.run.spec.model
        present = sorted(
            self._swarm.roster.present(),
            key=lambda signed: (_ROLES.index(signed.body.role), signed.body.name, signed.signer),
        )
        reports: dict[tuple[int, bytes, str], list[str]] = {}
        for signed in present:
            for entry in signed.body.left_out:
                reports.setdefault((entry.round, entry.peer, entry.reason), []).append(
                    peer_name(signed.signer)
                )
        return {
            "version": 1,
            "run": chain.run.id.hex(),
            "model": printable(model.name),
            "parameters": model.parameters,
            "round": chain.round,
            "sealed_round": chain.sealed_round,
            "digest": (chain.sealed or model).digest.hex(),
            "snapshot_round": chain.snapshot and chain.snapshot.round,
            "lr": chain.lr(chain.round + 1),
            "ended": chain.ended,
            "paused": pause_reason(chain, heads),
            "waiting": self._waiting([signed.body for signed in present]),
            "voters": [self._voter(voter, heads.get(voter)) for voter in chain.voters],
            "peers": [self._peer(signed) for signed in present],
            "left_out": [
                {"round": round, "id": peer_name(peer), "reason": printable(reason), "reported_by": reporters}
                for (round, peer, reason), reporters in sorted(reports.items())
            ],
            "totals": {
                **self._totals,
                "diloco_bytes": 4 * model.parameters * self._totals["contributions"],
                "full_weight_bytes": 2 * model.parameters * self._totals["patches"],
            },
            "rounds": self._series.rows(),
        }

    def _waiting(self, present: list[Presence]) -> str | None:
        """What a run whose voters are well still lacks."""
        chain = self._chain
        trainers = [presence for presence in present if presence.role == "trainer"]
        ready = sum(trainer.state == "ready" for trainer in trainers)
        needed = 1 if chain.contributed else chain.run.spec.settings.start_trainers
        if chain.ended:
            return None
        if ready < needed:
            coming = f", and {len(trainers) - ready} on the way" if len(trainers) > ready else ""
            return (
                f"{ready} of the {needed} needed trainers ready{coming}"
                if needed > 1
                else f"no trainer is ready{coming}"
            )
        if chain.verifiers and not any(presence.role == "verifier" for presence in present):
            return "no verifier is present, so rounds close but none is sealed"
        return None

    def _voter(self, voter: bytes, head: Head | None) -> Status:
        presence, mismatch = self._swarm.roster.get(voter), self._swarm.client.mismatches.of(voter)
        return {
            "id": peer_name(voter),
            "name": printable(presence.name) if presence else "",
            "up": head is not None,
            "round": head and head.round,
            "trouble": printable(head.trouble) if head and head.trouble else mismatch,
        }

    def _peer(self, signed: SignedPresence) -> Status:
        presence, score, work = signed.body, signed.body.score, signed.body.work
        sealed = self._swarm.history.version(presence.round) if presence.round else self._chain.run.spec.model
        goal = self._chain.sealed_round if presence.role == "inference" else self._chain.round
        # This peer listens nowhere, so a connection is one that it dialled.
        dialled = signed.signer in self._swarm.mesh.connected
        return {
            "id": peer_name(signed.signer),
            "name": printable(presence.name),
            "role": presence.role,
            "state": presence.state,
            "round": presence.round,
            "lag": max(0, goal - presence.round),
            "reachable": (dialled or None) if presence.reachable is None else presence.reachable,
            "contributions": self._contributions[signed.signer],
            "digest": presence.digest and presence.digest.hex(),
            "digest_sealed": presence.digest == sealed.digest if presence.digest and sealed else None,
            "reward": presence.reward,
            "score": score
            and {"round": score.round, "digest": score.digest.hex(), "accuracy": score.accuracy},
            "phase_seconds": work and _seconds(work.milliseconds),
        }
