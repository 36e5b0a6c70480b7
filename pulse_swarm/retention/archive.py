"""A hub's duty to keep old versions. Each becomes one patch from the base model when the log is done with it."""

import asyncio
import logging
import time
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from pulse_swarm.concurrency import Notice
from pulse_swarm.node.process import compute
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol import retention
from pulse_swarm.protocol.presence import Presence, Score
from pulse_swarm.protocol.retention import (
    MAX_KEPT,
    MAX_SCORES,
    BestScore,
    Kept,
    KeptVersion,
    SignedKeeping,
    SwapKept,
)
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.retention.listing import ask_hubs
from pulse_swarm.storage.catch_up import cost, digest_at, local_plan, plans
from pulse_swarm.storage.home import KEPT

if TYPE_CHECKING:
    from pulse_swarm.node.base_model import BaseModel

log = logging.getLogger(__name__)

TICK_SECONDS, SWAP_SECONDS, RETRY_SECONDS = 1.0, 10.0, 60.0
ROOM_BYTES_PER_PARAMETER = 10  # for the next snapshot, which matters more than any version but the promised


class VersionArchive:
    """It idles on a peer that is no hub. Rounds from the *edge*, the newest snapshot, can be rebuilt anyway."""

    def __init__(self, swarm: Swarm) -> None:
        self._swarm, self._history, self._chain, self._store = swarm, swarm.history, swarm.chain, swarm.store
        self._saved = swarm.home.load(KEPT, Kept) or Kept()
        self._history.note_kept(self._saved.versions)
        self._kept = Kept(signed=self._saved.signed)
        self._ahead = self._saved  # what the log has yet to bear out: it may have lost its end
        self._tried: set[int] = set()  # rounds that this hub has made a patch of, or could not
        self._dropped: set[int] = set()
        self._offered: dict[int, Ref] = {}  # patches that are new, or on their way from other hubs
        self._scorers: dict[bytes, int] = {}  # the round of each one's last score
        self._trail: tuple[tuple[int, int], list[Ref]] = ((0, 0), [])
        self._building: list[Ref] = []
        self._base: BaseModel | None = None
        self._trouble = Notice("old versions can be kept again")

    def start(self) -> None:
        swarm = self._swarm
        swarm.server.route(SwapKept, self._answer)
        swarm.roster.listeners.append(self._hear)
        swarm.archive.wishes += [self._payloads, lambda: self._building]
        if self._is_hub:
            self._review()
        swarm.spawn(self._keep())
        swarm.spawn(self._compare())

    @property
    def _is_hub(self) -> bool:
        return self._swarm.role == "bootstrap" or self._swarm.voting.is_voter

    @property
    def _edge(self) -> int:
        return self._chain.snapshot.round if self._chain.snapshot else 0

    @property
    def _horizon(self) -> int:
        """A slow scorer or a missing base model holds on to no more than two snapshots' worth of patches."""
        older = [snapshot.round for snapshot in self._history.snapshots[-3:] if snapshot.round < self._edge]
        return older[-2] if len(older) > 1 else 1

    def _hear(self, peer: bytes, presence: Presence) -> None:
        score = presence.score
        if not (score and self._is_hub and self._scorers.get(peer, -1) < score.round):
            return
        if retention.may_score(self._chain, peer, presence.shown) and self._is_sealed(score):
            self._scorers[peer] = score.round
            if score.round >= self._edge or local_plan(self._history, self._store, score.round):
                self._kept = self._kept.with_scores([BestScore(peer=peer, score=score)], self._chain)
                self._tried.discard(score.round)

    def _is_sealed(self, score: Score) -> bool:
        sealed = self._history.version(score.round) if score.round else self._chain.run.spec.model
        return sealed is not None and sealed.digest == score.digest

    async def _answer(self, _: bytes, request: SwapKept) -> Kept:
        self._take_rules(request.rules)
        return self._kept

    def _take_rules(self, signed: SignedKeeping | None) -> None:
        if (kept := self._kept.with_rules(signed, self._chain)) is not self._kept:
            self._kept, self._tried, self._dropped = kept, set(), set()
            self._review()

    def _due(self) -> list[int]:
        """Rounds before the edge that should be kept, and have no patch of their own yet."""
        kept, edge = self._kept, self._edge
        named = {*kept.rules.pinned, *(best.score.round for best in kept.scores)}
        rounds = named.union(range(self._horizon, edge)) - self._tried - self._history.kept.keys()
        return sorted(round for round in rounds if 0 < round < edge and kept.reason(round, edge))

    def _payloads(self) -> list[Ref]:
        """The kept patches, and the way to each round that is due or may yet get a score."""
        record = self._ahead if self._is_hub else self._saved  # a former hub may have the only copies
        patches = [version.patch for version in record.versions if version.patch]
        if not self._is_hub:
            return patches
        patches += [*(kept.anchor for kept in self._history.kept.values()), *self._offered.values()]
        if self._is_short(0.25):
            return patches
        present = {signed.signer for signed in self._swarm.roster.present()}
        unscored = [max(round + 1, self._horizon) for peer, round in self._scorers.items() if peer in present]
        span = min([self._edge, *self._due(), *unscored]), self._edge
        if span != self._trail[0]:
            self._trail = span, self._way_through(range(*span))
        return patches + self._trail[1]

    def _way_through(self, rounds: range) -> list[Ref]:
        """It starts from no kept version, since that may have to go first."""
        history, store = self._history, self._store
        versions = list(filter(None, map(history.version, rounds)))
        ways = (plan for version in versions for plan in plans(history, store, 0, version.round))
        held = (plan for plan in ways if not cost(plan.payloads, store))
        first = next(
            (plan for plan in held if not plan.anchor or plan.anchor is not history.kept.get(plan.start)),
            None,
        )
        return (first.payloads if first else []) + [version.patch for version in versions]

    def _is_short(self, bytes_per_parameter: float) -> bool:
        room = self._chain.run.spec.max_size(bytes_per_parameter)
        return bool(self._swarm.transfer.disk.text or self._store.shortage(room))

    def _take_up_saved(self) -> None:
        """What the log has reached by now counts, unless it is of a history that has been given up."""
        ahead, edge, sealed = self._ahead, self._edge, self._chain.sealed_round
        reached = self._history.genuine(version for version in ahead.versions if version.round < edge)
        self._offered |= {round: version.anchor for round, version in reached.items()}
        scores = [best for best in ahead.scores if self._is_sealed(best.score)]
        self._kept = self._kept.with_scores(scores, self._chain)
        self._ahead = Kept(
            scores=tuple(best for best in ahead.scores if best.score.round > sealed),
            versions=tuple(version for version in ahead.versions if version.patch and version.round >= edge),
        )

    def _review(self, shed: bool = False) -> None:
        """Let go of what has no reason to stay or does not fit, and with `shed` of one version more."""
        self._take_up_saved()
        history, edge, kept = self._history, self._edge, self._kept
        patches = {round: v.anchor for round, v in history.kept.items() if self._store.holds(v.anchor)}
        patches |= {round: ref for round, ref in self._offered.items() if self._store.holds(ref)}
        rounds = {*patches, *self._due(), *range(max(1, edge), self._chain.sealed_round + 1)}
        known = {version.round: version.digest for version in kept.versions}
        versions = [
            KeptVersion(round=round, digest=digest, reason=reason, patch=patches.get(round))
            for round in rounds
            if (reason := kept.reason(round, edge)) and (digest := known.get(round) or self._digest(round))
        ]
        rules = kept.rules
        versions = retention.within(
            retention.by_worth(versions, rules.every), rules.budget_for(self._chain.run.spec)
        )
        spare = [
            version for version in versions if version.patch and not retention.is_promised(version.reason)
        ]
        if shed and spare:
            log.warning("the disk is short of room, so round %d is kept no longer", spare[-1].round)
            versions.remove(spare[-1])
        self._dropped |= patches.keys() - {version.round for version in versions}
        self._offered = {round: ref for round, ref in self._offered.items() if round not in patches}
        self._kept = kept.model_copy(update={"versions": tuple(sorted(versions, key=lambda v: v.round))})
        history.note_kept(versions)
        record = Kept(
            signed=kept.signed,
            scores=(kept.scores + self._ahead.scores)[:MAX_SCORES],
            versions=(self._kept.versions + self._ahead.versions)[:MAX_KEPT],
        )
        if record != self._saved:
            with suppress(OSError):  # the next review tries again
                self._swarm.home.save(KEPT, record)
                self._saved = record

    def _digest(self, round: int) -> bytes | None:
        version = self._history.version(round)
        return version.digest if version else None

    async def _keep(self) -> None:
        retry_at = 0.0
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                if not self._is_hub or self._swarm.voting.is_disabled:
                    continue
                self._review(shed=self._is_short(ROOM_BYTES_PER_PARAMETER))
                try:
                    while time.monotonic() >= retry_at and (due := self._due()):
                        await self._store_patch(due[0])
                        self._trouble.set(None)
                except Exception as error:  # no lack of memory here may stop a voter
                    self._trouble.set(f"old versions cannot be kept for now: {str(error) or repr(error)}")
                    retry_at = time.monotonic() + RETRY_SECONDS
        finally:
            if self._is_hub:
                self._review()

    async def _store_patch(self, round: int) -> None:
        reason = self._kept.reason(round, self._edge)
        promised = reason and retention.is_promised(reason)
        has_room = self._kept.rules.budget != 0 and not self._is_short(ROOM_BYTES_PER_PARAMETER)
        plan = local_plan(self._history, self._store, round) if self._digest(round) else None
        if plan and (promised or has_room):
            self._building = plan.payloads
            for module in ("anchors", "base_model"):  # which take too long to import for a voter's thread
                await compute(import_module, f"pulse_swarm.node.{module}")
            from pulse_swarm.node.anchors import store_as_patch
            from pulse_swarm.node.base_model import fetch_base_model
            from pulse_swarm.sync import PatchError

            base = self._base = self._base or await fetch_base_model(self._swarm)
            digest = digest_at(self._history, round)
            try:
                ref = await compute(store_as_patch, self._store, self._swarm.home, base.weights, plan, digest)
            except PatchError as error:
                log.warning("round %d cannot be kept: %s", round, error)
            else:
                self._offered[round] = ref
                self._review()
        self._tried.add(round)
        self._building = []

    async def _compare(self) -> None:
        """Hubs pass on the rules, the scores and the patches, so that a new hub inherits them."""
        while True:
            await asyncio.sleep(SWAP_SECONDS)
            if not self._is_hub or not (theirs := await ask_hubs(self._swarm, self._kept.signed)):
                continue
            scores = [best for best in theirs.scores if self._is_sealed(best.score)]
            self._tried -= {best.score.round for best in scores if best not in self._kept.scores}
            self._kept = self._kept.with_scores(scores, self._chain)
            self._take_rules(theirs.signed)
            lacking = self._history.genuine(v for v in theirs.versions if v.round not in self._history.kept)
            self._offered = {
                round: version.anchor
                for round, version in lacking.items()
                if (reason := self._kept.reason(round, self._edge))
                and (round not in self._dropped or retention.is_promised(reason))
            }
            hubs = frozenset(self._swarm.mesh.hubs())
            self._swarm.transfer.want("kept", dict.fromkeys(self._offered.values(), hubs), background=True)
