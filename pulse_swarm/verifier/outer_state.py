"""The outer weights and momentum, kept in step with the log: commits, patches, snapshots, catching up."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from pulse_swarm import loco, sync
from pulse_swarm.concurrency import Notice
from pulse_swarm.errors import PulseError
from pulse_swarm.net.transfer.download import Unavailable
from pulse_swarm.node.anchors import store_anchor
from pulse_swarm.node.lag import TOO_SLOW, Lag
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.presence import LeftOut, State
from pulse_swarm.protocol.records import Commit, Snapshot, Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.catch_up import ROUNDS_BEHIND, cost, digest_at
from pulse_swarm.sync.checkpoint import map_patch
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.trainer.interfaces import Averager
from pulse_swarm.trainer.warm_up import warm_up

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0
UNSEALED_ROUNDS = 3  # in a row, after which attesters take it that they differ. A dithered run waits for one.


Announce = Callable[[State, int, bytes], None]


class Diverged(PulseError):
    """Our state is not the sealed one."""


class _Interrupted(Exception):
    """A step was cut short, so the state is half of one round and half of the next."""


def round_settings(chain: Chain, round: int) -> loco.RoundSettings:
    run = chain.run.spec.settings
    assert run.exchange != "publish"  # such a run has no outer step
    bound = run.bound_factor * run.inner_steps * chain.lr(round)
    rates = (run.gate_gain, run.outer_lr, run.outer_momentum)
    return loco.RoundSettings(run.exchange, *rates, run.inner_steps, bound or None, lr=chain.lr(round))


class OuterState:
    """`replica` is the state after `round`, and `sealed` the BF16 weights that the round's patch starts from."""

    def __init__(
        self,
        averager: Averager,
        base: Callable[[], sync.Weights],
        device: torch.device,
        metrics: Metrics,
        folder: Path | None = None,
        event: str = "commit",
    ) -> None:
        self._event = event
        self._averager, self._base, self._metrics = averager, base, metrics
        self._history, self._chain, self._store = averager.history, averager.history.chain, averager.store
        self.replica = loco.Replica(base(), device, folder)
        self.sealed = self.replica.copy_of_visible()
        self.round = self.sealed_round = 0
        self._sealed_digest: bytes | None = self.replica.digest
        self._version: Version | None = None
        self._diverged_at: int | None = None
        self._blocked = False  # by a seal that the contributions do not lead to
        # The newest sealed round when a lack of seals last made it start over, and how often it has there.
        self._rebuilt = 0, 0
        self._stuck = Notice("catching up again")
        self._freezing: list[Ref] = []
        self._newest_patch: list[Ref] = []  # which no presence names until it is attested
        self._snapshot: Snapshot | None = None
        averager.pin(lambda: self._freezing + self._newest_patch)
        with suppress(OSError):
            warm_up(self.settings(1), device)

    def settings(self, round: int) -> loco.RoundSettings:
        return round_settings(self._chain, round)

    @property
    def owed_snapshot(self) -> Snapshot | None:
        return self._snapshot if self._chain.is_owed(self._snapshot) else None

    def version_weights(self, round: int, digest: bytes) -> sync.Weights | None:
        """A version's BF16 weights, if it is the present one or the one that its patch starts from."""
        if round == self.round:
            return self.replica.visible if digest == self.replica.digest else None
        if round == self.sealed_round and digest == digest_at(self._history, round):
            return self.sealed
        return None

    async def advance(self, announce: Announce, rebuild: bool = True) -> Version | None:
        """Reach the newest commit, by replay or from the snapshot, whichever costs fewer bytes.

        Returns its version, unless the patch could not be stored. Raises Diverged on differing from a
        seal, unless it may `rebuild` its state.
        """
        replay, under_way, lag = True, False, Lag()
        if self._is_in_dispute():
            log.warning("no round has been sealed since %d; rebuilding our state", self._chain.sealed_round)
            await compute(self._start_over)
        while self.round < self._chain.round:
            if self._chain.round > self.round + 1:
                announce("catching up", self.round, self.replica.digest)
            snapshot = self._chain.snapshot
            try:
                if (
                    snapshot
                    and snapshot.round > self.round
                    and (self._needs_snapshot or not (replay and self._replay_pays(snapshot, under_way)))
                ):
                    under_way = True
                    await self._restore(snapshot)
                    announce("catching up", self.round, self.replica.digest)
                await self._replay(announce)
                self._stuck.set(None)
                lag.note(self._chain.round - self.round)
                under_way = True
            except (Diverged, _Interrupted) as error:
                if isinstance(error, Diverged) and not rebuild:
                    raise
                if isinstance(error, Diverged) and self._diverged_at == self.round and not self._chain.ended:
                    await self._await_way_past(announce)
                else:
                    await self._resynchronise(error)
            except (Unavailable, OSError) as error:
                outrun = isinstance(error, Unavailable) and self._chain.snapshot != snapshot and under_way
                cause = f"a newer snapshot has replaced what it was fetching; {TOO_SLOW}" if outrun else error
                self._stuck.set(f"cannot get past round {self.round} yet: {cause}")
                replay, under_way = not replay, False
                await asyncio.sleep(1)
        if self.round > self.sealed_round and not (self._version and self._store.holds(self._version.patch)):
            await compute(self._make_patch)
        await compute(lambda: self.replica.digest)  # so that no one hashes on the network's thread
        return self._version

    @property
    def _needs_snapshot(self) -> bool:
        return self._blocked or self._chain.rolled_back > self.round

    def _is_in_dispute(self) -> bool:
        """Attesters that split evenly get no seal to tell them who is wrong, so each replays the log afresh.

        They may only be slow, so each further try waits twice as long.
        """
        chain, sealed = self._chain, self._chain.sealed_round
        tries = self._rebuilt[1] if self._rebuilt[0] == sealed else 0
        patience = (1 if chain.run.spec.is_dithered else UNSEALED_ROUNDS) << tries
        if not sealed < self.round < chain.round or len(chain.attesters) < 2:
            return False
        # An amendment does not wait for a seal, so its commit is no sign that none was coming.
        unsealed = sum(not commit.amendment for commit in self._history.commits(sealed + 1))
        if unsealed < patience or not self._averager.is_attester():
            return False
        self._rebuilt = sealed, tries + 1
        return True

    async def _await_way_past(self, announce: Announce) -> None:
        """Only a rollback, or a snapshot by those who agree with the seal, leads past it."""
        self._blocked = True
        self._stuck.set(
            f"round {self.round} comes out unlike its sealed version twice over, so this peer waits. If others "
            f"say so too, the seal is wrong, and the organiser has to run `pulse-swarm amend --rollback "
            f"{self.sealed_round}`; if not, try another --device"
        )
        announce("catching up", self.round, self.replica.digest)
        while not (self._chain.ended or (self._chain.snapshot and self._chain.snapshot.round > self.round)):
            await asyncio.sleep(0.2)

    def _replay_pays(self, snapshot: Snapshot, under_way: bool) -> bool:
        """Hubs keep older rounds too for a peer that is `under_way`."""
        if self._store.holds(snapshot.state):
            return False
        total = 0
        for round in range(self.round + 1, snapshot.round + 1):
            missing = cost([entry.payload for entry in self._history.commit(round).entries], self._store)
            if missing and not under_way and round <= snapshot.round - ROUNDS_BEHIND:
                return False
            total += missing
        return total <= snapshot.state.size

    async def _replay(self, announce: Announce) -> None:
        first, last = self.round, self._chain.round
        started = reported = time.monotonic()
        for round in range(first + 1, last + 1):
            if self._chain.rolled_back > self.round:
                break
            commit = self._history.commit(round)
            if round < last:
                self._averager.prefetch(self._history.commit(round + 1))
            with self._metrics.phase("fetching"):
                contributions = await self._averager.gather(commit)
            with self._metrics.phase("applying"):
                await self._apply(commit, contributions)
            if round < last and (now := time.monotonic()) - reported > PROGRESS_SECONDS:
                reported, left = now, (now - started) / (round - first) * (self._chain.round - round)
                log.info("catching up: round %d of %d, %.0f s left", round, self._chain.round, left)
                announce("catching up", round, self.replica.digest)
        self._averager.prefetch(None)

    async def _apply(self, commit: Commit, contributions: list[tuple[bytes, Path]]) -> None:
        if commit.sealed:
            await self._pass_seal(commit.sealed)
        report = await compute(self._step, commit, contributions)
        self._metrics.screened(commit.round, report)
        if left_out := [
            LeftOut(round=commit.round, peer=p, reason=why[:200]) for p, why in report.left_out.items()
        ]:
            for entry in left_out:
                log.warning("round %d leaves out %s: %s", commit.round, short_name(entry.peer), entry.reason)
            self._averager.report_left_out(left_out)
        self._metrics.write(
            self._event,
            round=commit.round,
            digest=self.replica.digest.hex(),
            contributions=len(contributions),
            left_out=len(left_out),
            patch_bytes=self._version and self._version.patch.size,
        )

    def _step(self, commit: Commit, contributions: list[tuple[bytes, Path]]) -> loco.StepReport:
        if commit.sealed:
            self._mark_sealed()
        try:
            report = self.replica.step(contributions, commit.round, self.settings(commit.round))
        except loco.UnreadableContribution:  # nothing has moved, and `advance` fetches it again
            raise
        except PulseError as error:
            log.warning("%s", error)
            raise _Interrupted from error
        self.round = commit.round
        self._make_patch()
        return report

    def _mark_sealed(self) -> None:
        for name, tensor in self.replica.visible.items():
            self.sealed[name].copy_(tensor)
        self.sealed_round, self._sealed_digest, self._version = self.round, self.replica.digest, None

    def _make_patch(self) -> None:
        self._version = None
        patch = sync.diff(self.sealed, self.replica.visible, base_digest=self._sealed_digest)
        self.replica.assume_digest(patch.result)
        try:
            self._store.require(len(patch.data))
            ref, _ = self._store.add(lambda file: file.write(patch.data))
        except OSError as error:
            log.warning("cannot store the patch of round %d, so it is not attested: %s", self.round, error)
            return
        self._newest_patch = [ref]
        state = self.replica.state_digest()
        self._version = Version(
            round=self.round, digest=patch.result, state=state, base=self.sealed_round, patch=ref
        )

    def require(self, sealed: Version) -> None:
        """Raise Diverged unless this version of the present round is ours."""
        if sealed.digest != self.replica.digest or (self._version and sealed.state != self._version.state):
            part = "weights" if sealed.digest != self.replica.digest else "outer state"
            raise Diverged(
                f"the seal of round {sealed.round} cannot be reproduced: its contributions give other {part}. "
                "Either this machine or most of those that sealed it are at fault; tell the organiser"
            )

    async def _pass_seal(self, sealed: Version) -> None:
        """Compare with the sealed version before leaving its round, and freeze it if a snapshot is due."""
        self.require(sealed)
        freeze, known = self._chain.freeze, self._chain.snapshot
        due = freeze and freeze.version.round == self.round
        if due or (known and known.round == self.round and not self._store.holds(known.state)):
            self._averager.make_room(self._chain.run.spec.max_size(10))
            try:
                self._snapshot = await compute(self._freeze)
                self._averager.attest_snapshot(self._snapshot)
            except OSError as error:
                log.warning("cannot store the snapshot of round %d: %s", self.round, error)
            self._freezing = []

    def _freeze(self) -> Snapshot:
        self._store.require(self._chain.run.spec.max_size(10))
        state, _ = self._store.add(self.replica.save)
        self._freezing = [state]
        return Snapshot(
            round=self.round, digest=self.replica.digest, state=state, anchor=self._store_anchor()
        )

    def _store_anchor(self) -> Ref:
        return store_anchor(self._store, self._chain.run.spec, self._base, self.replica.visible)

    async def _restore(self, snapshot: Snapshot) -> None:
        is_rollback = snapshot.round == self._chain.rolled_back
        log.info(
            "starting from the %s of round %d", "rollback" if is_rollback else "snapshot", snapshot.round
        )
        await self._averager.fetch(snapshot.state, f"the snapshot of round {snapshot.round}")
        version, self._blocked = self._history.version(snapshot.round), False
        if is_rollback:
            await compute(self._roll_back, snapshot)
            figures = {"contributions": 0, "left_out": 0, "patch_bytes": snapshot.anchor.size}
            return self._metrics.write(self._event, round=self.round, digest=snapshot.digest.hex(), **figures)

        def restore() -> None:
            self.replica.restore(self._store.path(snapshot.state))
            found = (self.replica.digest, self.replica.state_digest())
            if version is None or found != (version.digest, version.state):
                raise PulseError(
                    f"the snapshot of round {snapshot.round} is not the sealed state; tell the organiser"
                )
            self.round = snapshot.round
            self._mark_sealed()
            if not self._store.holds(snapshot.anchor) and not self._store.shortage(snapshot.anchor.size):
                self._store_anchor()  # to serve, and to export from this home

        await compute(restore)

    def _roll_back(self, snapshot: Snapshot) -> None:
        weights = self._base()
        if sync.apply(weights, map_patch(self._store.path(snapshot.anchor))) != snapshot.digest:
            raise PulseError(f"the rollback of round {snapshot.round} has other weights than it names")
        self._start_over(weights, snapshot.round)

    def _start_over(self, weights: sync.Weights | None = None, round: int = 0) -> None:
        self.replica.reset(weights or self._base())
        self.round = round
        self._mark_sealed()

    async def _resynchronise(self, error: Diverged | _Interrupted) -> None:
        round, before, self._diverged_at = self.round, self._diverged_at, self.round
        await compute(self._start_over)  # first, since a caller may try again
        if before != round:
            log.warning("our state at round %d differs from the sealed one; resynchronising", round)
        elif isinstance(error, _Interrupted):
            raise PulseError(f"round {round + 1} was cut short twice over: {error.__cause__}")
        else:
            raise PulseError(
                f"round {round} comes out unlike its sealed version twice over; "
                "try another --device, and tell the organiser if that does not help"
            )

    def resume(
        self, round: int, state: Path, sealed_round: int, sealed: sync.Weights, snapshot: Snapshot | None
    ) -> None:
        self.replica.restore(state)
        for name, tensor in self.sealed.items():
            tensor.copy_(sealed[name])
        self.round, self.sealed_round, self._sealed_digest = round, sealed_round, None
        self._snapshot = snapshot
