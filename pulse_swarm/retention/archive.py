"""Keeping old versions of the weights, which is a duty of every server.

All rounds since the newest anchor can be rebuilt from the payloads that the pruner keeps anyway. When a
new anchor leaves a round behind, and the owner's rules or a score give a reason to keep it, the archive
turns it into a single patch from the base model. Until then it protects the patches that lead to that round.
`pulse_swarm.protocol.retention` has the rules.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pulse_swarm.concurrency import Notice, retry
from pulse_swarm.net.interfaces import ServerAccess
from pulse_swarm.protocol import retention
from pulse_swarm.protocol.reports import Score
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
from pulse_swarm.retention.listing import ask_servers
from pulse_swarm.storage.catch_up import CatchUpPlan, cost, local_plan, plans
from pulse_swarm.storage.home import KEPT

log = logging.getLogger(__name__)

TICK_SECONDS, SWAP_SECONDS, RETRY_SECONDS = 1.0, 10.0, 60.0
ROOM_BYTES_PER_PARAMETER = 6  # left free for the next anchor, which matters more than any optional version

# Stores a round as one patch from the base model, from a plan's payloads. None if those are damaged.
StoreVersion = Callable[[CatchUpPlan, int], Awaitable[Ref | None]]


class VersionArchive:
    """It runs on every peer, and does nothing while the peer is not a server."""

    def __init__(self, swarm: ServerAccess, store_version: StoreVersion) -> None:
        self._swarm, self._history, self._chain, self._store = swarm, swarm.history, swarm.chain, swarm.store
        self._store_version = store_version
        self._saved = swarm.home.load(KEPT, Kept) or Kept()
        self._history.note_kept(self._saved.versions)
        self._kept = Kept(signed=self._saved.signed)
        # Saved scores and versions of rounds that our log has not reached. It may have lost its end.
        self._unconfirmed = self._saved
        self._tried: set[int] = set()  # rounds that we have made a patch of, or could not
        self._dropped: set[int] = (
            set()
        )  # rounds that were let go, and are not fetched from other servers again
        self._incoming: dict[int, Ref] = {}  # patches that are new, or on their way from other servers
        self._last_scored: dict[bytes, int] = {}  # the newest round that each scorer has scored
        self._claims: dict[bytes, Score] = {}  # scores that cannot be checked yet
        self._protected: tuple[tuple[int, int], list[Ref]] = (
            (0, 0),
            [],
        )  # a span of rounds, and its payloads
        self._building: list[Ref] = []
        self._trouble = Notice("old versions can be kept again")

    def start(self) -> None:
        swarm = self._swarm
        swarm.router.route(SwapKept, self._answer)
        self._store.preferred += [self._payloads, lambda: self._building]
        if swarm.is_server:
            self._review()
        swarm.spawn(self._keep_reviewing())
        swarm.spawn(self._keep_storing())
        swarm.spawn(self._keep_comparing())

    async def _keep_reviewing(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                if self._is_on_duty:
                    for peer, score in list(self._claims.items()):
                        self.hear_score(peer, score)
                    self._review(free_room=self._lacks_room(ROOM_BYTES_PER_PARAMETER))
        finally:
            if self._swarm.is_server:
                self._review()

    @property
    def _is_on_duty(self) -> bool:
        return self._swarm.is_server and not self._swarm.voting.is_disabled

    @property
    def _oldest_protected(self) -> int:
        """The oldest round whose patches are protected while it waits for a score or for its own patch.

        It lies two anchors back, so that a slow scorer or a missing base model cannot fill the disk.
        """
        newest = self._chain.anchor_round
        older = [anchor.round for anchor in self._history.anchors[-3:] if anchor.round < newest]
        return older[-2] if len(older) > 1 else 1

    def _lacks_room(self, bytes_per_parameter: float) -> bool:
        room = self._chain.run.spec.max_size(bytes_per_parameter)
        return bool(self._swarm.transfer.disk.text or self._store.shortage(room))

    # Which versions to keep

    def hear_score(self, peer: bytes, score: Score) -> None:
        """A score counts if its sender is trusted, and it is of sealed weights that can still be rebuilt."""
        self._claims.pop(peer, None)
        presence = self._swarm.roster.get(peer)
        trusted = retention.may_score(self._chain, peer, presence.shown if presence else None)
        if peer == self._chain.run.id:  # the trainers' own, which come in any order
            self._last_scored.pop(peer, None)
        if score.round > self._chain.sealed_round or not (trusted or presence or peer == self._chain.run.id):
            if len(self._claims) < MAX_KEPT:
                self._claims[peer] = score  # the seal, or the sender's presence, has yet to reach us
        elif trusted and self._is_sealed(score) and self._last_scored.get(peer, -1) < score.round:
            self._last_scored[peer] = score.round
            if score.round >= self._chain.anchor_round or local_plan(self._history, self._store, score.round):
                self._kept = self._kept.with_scores([BestScore(peer=peer, score=score)], self._chain)
                self._tried.discard(score.round)
                self._review()  # so that no one is shown the score without its version

    def _is_sealed(self, score: Score) -> bool:
        return self._history.digest(score.round) == score.digest

    async def _answer(self, _: bytes, request: SwapKept) -> Kept:
        self._take_rules(request.rules)
        return self._kept

    def _take_rules(self, signed: SignedKeeping | None) -> None:
        if (kept := self._kept.with_rules(signed, self._chain)) is not self._kept:
            self._kept, self._tried, self._dropped = kept, set(), set()
            self._review()

    def _due(self) -> list[int]:
        """Rounds before the anchor that should be kept, and have no patch of their own yet."""
        kept, anchor = self._kept, self._chain.anchor_round
        named = {*kept.rules.pinned, *(best.score.round for best in kept.scores)}
        rounds = named.union(range(self._oldest_protected, anchor)) - self._tried - self._history.kept.keys()
        return sorted(round for round in rounds if 0 < round < anchor and kept.reason(round, anchor))

    def _review(self, free_room: bool = False) -> None:
        """Decide anew which versions are kept, and save that list. The pruner then deletes the others' patches.

        A version stays if the rules give a reason for it and it fits the budget. With `free_room`, the least
        important of the optional versions is dropped as well.
        """
        self._confirm_saved()
        history, anchor, kept = self._history, self._chain.anchor_round, self._kept
        patches = {round: v.payload for round, v in history.kept.items() if self._store.holds(v.payload)}
        patches |= {round: ref for round, ref in self._incoming.items() if self._store.holds(ref)}
        rounds = {*patches, *self._due(), *range(max(1, anchor), self._chain.sealed_round + 1)}
        known = {version.round: version.digest for version in kept.versions}
        versions = [
            KeptVersion(round=round, digest=digest, reason=reason, patch=patches.get(round))
            for round in rounds
            if (reason := kept.reason(round, anchor))
            and (digest := known.get(round) or history.digest(round))
        ]
        budget = kept.rules.budget_for(self._chain.run.spec)
        versions = retention.within(retention.by_priority(versions, kept.rules.every), budget)
        optional = [
            version for version in versions if version.patch and not retention.is_promised(version.reason)
        ]
        if free_room and optional:
            log.warning("the disk is short of room, so round %d is kept no longer", optional[-1].round)
            versions.remove(optional[-1])
        self._dropped |= patches.keys() - {version.round for version in versions}
        self._incoming = {round: ref for round, ref in self._incoming.items() if round not in patches}
        self._kept = kept.model_copy(update={"versions": tuple(sorted(versions, key=lambda v: v.round))})
        history.note_kept(versions)
        record = Kept(
            signed=kept.signed,
            scores=(kept.scores + self._unconfirmed.scores)[:MAX_SCORES],
            versions=(self._kept.versions + self._unconfirmed.versions)[:MAX_KEPT],
        )
        if record != self._saved:
            with suppress(OSError):  # the next review tries again
                self._swarm.home.save(KEPT, record)
                self._saved = record

    def _confirm_saved(self) -> None:
        """Take up the saved scores and versions that the log has reached, if they match its seals."""
        saved, anchor = self._unconfirmed, self._chain.anchor_round
        reached = self._history.genuine(version for version in saved.versions if version.round < anchor)
        self._incoming |= {round: version.payload for round, version in reached.items()}
        self._kept = self._kept.with_scores(
            [s for s in saved.scores if self._is_sealed(s.score)], self._chain
        )
        self._unconfirmed = Kept(
            scores=tuple(best for best in saved.scores if best.score.round > self._chain.sealed_round),
            versions=tuple(
                version for version in saved.versions if version.patch and version.round >= anchor
            ),
        )

    # Protecting them from the pruner, and giving each a patch of its own

    def _payloads(self) -> list[Ref]:
        """The kept patches, and the payloads that lead to each round that is due or may yet get a score."""
        is_server, anchor = self._swarm.is_server, self._chain.anchor_round
        record = self._unconfirmed if is_server else self._saved  # a former server may have the only copies
        patches = [version.patch for version in record.versions if version.patch]
        if not is_server:
            return patches
        patches += [*(kept.payload for kept in self._history.kept.values()), *self._incoming.values()]
        if self._lacks_room(0.25):
            return patches
        present = {signed.signer for signed in self._swarm.roster.present()}
        scored = (round for peer, round in self._last_scored.items() if peer in present)
        span = (
            min([anchor, *self._due(), *(max(round + 1, self._oldest_protected) for round in scored)]),
            anchor,
        )
        if span != self._protected[0]:
            self._protected = span, self._payloads_through(range(*span))
        return patches + self._protected[1]

    def _payloads_through(self, rounds: range) -> list[Ref]:
        """What rebuilds all of these rounds. It relies on no kept version, since that one may be dropped first."""
        history, store = self._history, self._store
        versions = list(filter(None, map(history.version, rounds)))
        ways = (plan for version in versions for plan in plans(history, store, 0, version.round))
        held = (plan for plan in ways if not cost(plan.payloads, store))
        first = next(
            (plan for plan in held if not plan.anchor or plan.anchor is not history.kept.get(plan.start)),
            None,
        )
        return (first.payloads if first else []) + [version.patch for version in versions]

    async def _keep_storing(self) -> None:
        def failed(error: Exception) -> None:
            self._trouble.set(f"old versions cannot be kept for now: {str(error) or repr(error)}")

        while True:
            await asyncio.sleep(TICK_SECONDS)
            # Whatever goes wrong here, such as a lack of memory, must not stop a voter.
            await retry(self._store_due, Exception, seconds=RETRY_SECONDS, on_error=failed)

    async def _store_due(self) -> None:
        while self._is_on_duty and (due := self._due()):
            round = due[0]
            plan = local_plan(self._history, self._store, round) if self._history.digest(round) else None
            if plan and self._has_room_for(round):
                self._building = plan.payloads
                if patch := await self._store_version(plan, round):
                    self._incoming[round] = patch
                    self._review()
            self._tried.add(round)
            self._building = []
            self._trouble.set(None)

    def _is_promised(self, round: int) -> bool:
        reason = self._kept.reason(round, self._chain.anchor_round)
        return reason is not None and retention.is_promised(reason)

    def _has_room_for(self, round: int) -> bool:
        has_room = self._kept.rules.budget != 0 and not self._lacks_room(ROOM_BYTES_PER_PARAMETER)
        return has_room or self._is_promised(round)

    # Sharing them with the other servers

    async def _keep_comparing(self) -> None:
        while True:
            await asyncio.sleep(SWAP_SECONDS)
            if self._swarm.is_server and (theirs := await ask_servers(self._swarm, self._kept.signed)):
                self._incoming = {}
                self._adopt(theirs)

    async def copy_from(self, server: bytes) -> bool:
        """Take on a server's rules, scores and versions. True once nothing would be lost without that server."""
        theirs = await self._swarm.client.call(server, SwapKept(rules=self._kept.signed), Kept)
        self._adopt(theirs)
        self._review()
        unchecked = any(best.score.round > self._chain.sealed_round for best in theirs.scores)
        # An optional version whose patch the server has yet to make is not waited for, since it may never be made.
        old = [v for v in theirs.versions if v.round < self._chain.anchor_round and self._lacks(v.round)]
        awaited = (self._has_room_for(v.round) if v.patch else self._is_promised(v.round) for v in old)
        return not unchecked and not any(awaited)

    def _lacks(self, round: int) -> bool:
        wanted = self._kept.reason(round, self._chain.anchor_round) and round not in self._dropped
        return bool(wanted or self._is_promised(round)) and round not in self._history.kept

    def _adopt(self, theirs: Kept) -> None:
        """Take another server's rules and scores, and start to fetch the patches that we lack."""
        scores = [best for best in theirs.scores if self._is_sealed(best.score)]
        self._tried -= {best.score.round for best in scores if best not in self._kept.scores}
        self._kept = self._kept.with_scores(scores, self._chain)
        self._take_rules(theirs.signed)
        lacking = self._history.genuine(version for version in theirs.versions if self._lacks(version.round))
        self._incoming |= {round: version.payload for round, version in lacking.items()}
        holders = frozenset([*self._swarm.mesh.servers(), *self._chain.former_voters])
        self._swarm.transfer.want("kept", dict.fromkeys(self._incoming.values(), holders), background=True)
