"""The FP32 weights and outer momentum after some round, with the patch and the snapshot that are made of them.

Nothing here touches the network. The methods block, and are meant for the compute thread.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from pulse_swarm import loco, sync
from pulse_swarm.errors import PulseError
from pulse_swarm.loco.warm_up import warm_up
from pulse_swarm.node.anchors import store_anchor
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.records import Commit, Snapshot, Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.history import History
from pulse_swarm.storage.payloads import Store
from pulse_swarm.sync.checkpoint import map_patch

log = logging.getLogger(__name__)

SNAPSHOT_ROOM = 10  # bytes a parameter: 8 of outer state, and up to 2 for the anchor


class Diverged(PulseError):
    """Our state is not the sealed one."""


class Interrupted(Exception):
    """A step was cut short, so the state is half of one round and half of the next."""


def round_settings(chain: Chain, round: int) -> loco.RoundSettings:
    """With a lone trainer's rate. `RoundSettings.at` gives those that are in force."""
    run = chain.settings(round)
    assert run.exchange != "publish"  # such a run has no outer step
    bound = run.bound_factor * run.inner_steps * run.lr
    rates = (run.gate_gain, run.outer_lr, run.outer_momentum)
    return loco.RoundSettings(run.exchange, *rates, run.inner_steps, bound or None, run.lr, run.max_crowd)


class OuterState:
    """`replica` is the state after `round`. `sealed` holds the BF16 weights of `sealed_round`, the last sealed
    round before it, from which the round's patch starts. `version` names that patch once it is stored."""

    def __init__(
        self,
        history: History,
        store: Store,
        base: Callable[[], sync.Weights],
        device: torch.device,
        folder: Path | None = None,
    ) -> None:
        self._history, self._chain, self._store, self._base = history, history.chain, store, base
        self.replica = loco.Replica(base(), device, folder)
        self.sealed = self.replica.copy_of_visible()
        self.round = self.sealed_round = 0
        self._sealed_digest: bytes | None = self.replica.digest
        self.version: Version | None = None
        self.snapshot: Snapshot | None = None  # the last one that we stored
        # Payloads that no presence or commit names yet, and that the pruner would therefore delete.
        self._unannounced: list[Ref] = []
        store.in_use.append(
            self._unannounced.copy
        )  # which, unlike a method of ours, lets this object be freed
        with suppress(OSError):
            warm_up(round_settings(self._chain, 1), device)

    def step(self, commit: Commit, contributions: list[tuple[bytes, Path]]) -> loco.StepReport:
        """The outer step: screen the commit's contributions, sum those that pass, and move the weights."""
        if commit.sealed:
            self._mark_sealed()
        rewards = {entry.peer: entry.reward for entry in commit.entries if entry.reward is not None}
        if any(change.start == commit.round for change in self._chain.task_changes):
            rewards = {}  # so that the guard forgets the old task's
        try:
            report = self.replica.step(
                contributions, commit.round, round_settings(self._chain, commit.round), rewards
            )
        except loco.UnreadableContribution:  # nothing has moved, and the file is fetched again
            raise
        except PulseError as error:
            log.warning("%s", error)
            raise Interrupted from error
        self.round, self.version = commit.round, None
        return report

    def _mark_sealed(self) -> None:
        for name, tensor in self.replica.visible.items():
            self.sealed[name].copy_(tensor)
        self.sealed_round, self._sealed_digest, self.version = self.round, self.replica.digest, None

    @property
    def lacks_patch(self) -> bool:
        return self.round > self.sealed_round and not (self.version and self._store.holds(self.version.patch))

    def make_patch(self) -> None:
        """Code the change since the last sealed version, and store it. If it cannot be stored, `version` is None."""
        self.version = None
        patch = sync.diff(self.sealed, self.replica.visible, base_digest=self._sealed_digest)
        self.replica.assume_digest(patch.result)
        try:
            self._store.require(len(patch.data))
            ref, _ = self._store.add(lambda file: file.write(patch.data))
        except OSError as error:
            self._store.patch_trouble.set(
                f"cannot store the patch of round {self.round}, so it is not attested: {error.strerror or error}"
            )
            return
        self._unannounced[:] = [ref]
        self._store.patch_trouble.set(None)
        state = self.replica.state_digest()
        self.version = Version(
            round=self.round,
            digest=patch.result,
            state=state,
            base=self.sealed_round,
            patch=ref,
            scale=self.replica.rate_scale,
        )

    def require(self, sealed: Version) -> None:
        """Raise Diverged unless the sealed version of the present round is the one that we worked out."""
        if sealed.digest != self.replica.digest or (self.version and sealed.state != self.version.state):
            part = "weights" if sealed.digest != self.replica.digest else "outer state"
            raise Diverged(
                f"the seal of round {sealed.round} cannot be reproduced: its contributions give other {part}. "
                "Either this machine or most of those that sealed it are at fault; tell the organiser"
            )

    def version_weights(self, round: int, digest: bytes) -> sync.Weights | None:
        """A version's BF16 weights, if it is the present one or the one that its patch starts from."""
        if round == self.round:
            return self.replica.visible if digest == self.replica.digest else None
        return self.sealed if round == self.sealed_round and digest == self._history.digest(round) else None

    def store_snapshot(self) -> Snapshot:
        self._store.require(self._chain.run.spec.max_size(SNAPSHOT_ROOM))
        state, _ = self._store.add(self.replica.save)
        self._unannounced.append(state)
        self.snapshot = Snapshot(
            round=self.round, digest=self.replica.digest, state=state, anchor=self._store_anchor()
        )
        return self.snapshot

    def _store_anchor(self) -> Ref:
        return store_anchor(self._store, self._chain.run.spec, self._base, self.replica.visible)

    def restore(self, snapshot: Snapshot, version: Version | None) -> None:
        """Become the state of a snapshot that is in the store. `version` is the seal of its round."""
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

    def roll_back(self, snapshot: Snapshot) -> None:
        """Start from a rollback's weights, with no momentum. Its snapshot is a patch from the base model."""
        weights = self._base()
        if sync.apply(weights, map_patch(self._store.path(snapshot.anchor))) != snapshot.digest:
            raise PulseError(f"the rollback of round {snapshot.round} has other weights than it names")
        self.start_over(weights, snapshot.round)

    def start_over(self, weights: sync.Weights | None = None, round: int = 0) -> None:
        self.replica.reset(weights or self._base())
        self.round = round
        self._mark_sealed()

    def resume(self, round: int, state: Path, sealed_round: int, sealed: sync.Weights) -> None:
        """Go on from what a trainer saved at a clean stop."""
        self.replica.restore(state)
        for name, tensor in self.sealed.items():
            tensor.copy_(sealed[name])
        self.round, self.sealed_round, self._sealed_digest = round, sealed_round, None
