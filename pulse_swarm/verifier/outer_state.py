"""The FP32 weights and outer momentum after some round, with the patch that is made of them.

Nothing here touches the network. The methods block, and are meant for a `Worker`'s thread.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from pulse_swarm import loco, sync
from pulse_swarm.errors import PulseError
from pulse_swarm.loco.warm_up import warm_up
from pulse_swarm.protocol.chain import Chain, FreshStart
from pulse_swarm.protocol.records import Commit, Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.catch_up import CatchUpPlan
from pulse_swarm.storage.history import History
from pulse_swarm.storage.payloads import Store
from pulse_swarm.sync.checkpoint import map_patch, read_checkpoint

log = logging.getLogger(__name__)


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


def step_rewards(chain: Chain, commit: Commit) -> dict[bytes, float]:
    """What trainers have reported, for the guard. It gets none when the task changes, and so forgets the old one's."""
    if any(change.start == commit.round for change in chain.task_changes):
        return {}
    return {entry.peer: entry.reward for entry in commit.entries if entry.reward is not None}


def scatter_seed(round: int, digest: bytes) -> bytes:
    """Of a fresh start from a sealed round."""
    return round.to_bytes(8) + digest


class OuterState:
    """`replica` is the state after `round`. `sealed` holds the BF16 weights of `sealed_round`, the last sealed
    round before it, from which the round's patch starts. `version` names that patch once it is stored.

    `origin` is the round of the fresh start that the state comes from, or None if it has only the right weights.
    """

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
        self._scatter_base()
        self.sealed = self.replica.copy_of_visible()
        self.round = self.sealed_round = 0
        self._sealed_digest: bytes | None = self.replica.digest
        self.version: Version | None = None
        self.origin: int | None = 0
        # Payloads that no presence or commit names yet, and that the pruner would therefore delete.
        self._unannounced: list[Ref] = []
        # Unlike a method of ours, this lets the object be freed.
        store.in_use.append(self._unannounced.copy)
        with suppress(OSError):
            warm_up(round_settings(self._chain, 1), device)

    def _scatter_base(self) -> None:
        if self._chain.run.spec.starts_scattered:
            self.replica.scatter(scatter_seed(0, self.replica.digest))

    @property
    def is_current(self) -> bool:
        """Whether stepping the commits after `round` leads to the run's state."""
        return self.origin == self._chain.fresh.round

    def step(self, commit: Commit, contributions: list[tuple[bytes, Path]]) -> loco.StepReport:
        """The outer step: screen the commit's contributions, sum those that pass, and move the weights."""
        if commit.sealed:
            self._mark_sealed()
        rewards = step_rewards(self._chain, commit)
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
            memory=self.replica.memory,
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

    def start_afresh(self, fresh: FreshStart, sealed: Version | None, plan: CatchUpPlan | None) -> None:
        """Start from the sealed version `fresh.weights`, which `plan` leads to if we do not hold it."""
        digest = sealed.digest if sealed else self._chain.run.spec.model.digest
        self.origin, self.version = None, None
        if plan:
            self._sealed_digest = b""
            source = read_checkpoint(self._store.path(plan.whole)) if plan.whole else self._base()
            for name, tensor in self.sealed.items():
                tensor.copy_(source[name])
            for ref in plan.patches:
                sync.apply(self.sealed, map_patch(self._store.path(ref)))
        held = not plan and (self.round, self.replica.digest) == (fresh.weights, digest)
        self.replica.reset(self.replica.visible if held else self.sealed)
        self.round = fresh.weights
        self._mark_sealed()
        if self.replica.digest != digest:
            self.start_over()
            raise PulseError(f"the patches of round {fresh.weights} give other weights than its seal names")
        if fresh.scattered:
            self.replica.scatter(scatter_seed(fresh.weights, digest))
        if sealed:
            self.replica.remember(sealed.scale, sealed.memory)
        self.round, self.origin = fresh.after, fresh.round

    def holds(self, round: int, digest: bytes) -> bool:
        return (round, digest) in (
            (self.round, self.replica.digest),
            (self.sealed_round, self._sealed_digest),
        )

    def restore(self, path: Path, version: Version, origin: int) -> None:
        """Become a saved state of a sealed round. Raises Diverged, and starts over, if it is not the sealed one."""
        self.replica.restore(path)
        self.round, self.origin = version.round, origin
        self._mark_sealed()
        if (self.replica.digest, self.replica.state_digest()) != (version.digest, version.state):
            self.start_over()
            raise Diverged(f"the saved state of round {version.round} is not the sealed one")

    def start_over(self) -> None:
        self.replica.reset(self._base())
        self._scatter_base()
        self.round = self.origin = 0
        self._mark_sealed()

    def resume(self, round: int, state: Path, sealed_round: int, sealed: sync.Weights) -> None:
        """Go on from what was saved at a clean stop."""
        self.replica.restore(state)
        for name, tensor in self.sealed.items():
            tensor.copy_(sealed[name])
        self.round, self.sealed_round, self._sealed_digest = round, sealed_round, None
        self.origin = self._chain.fresh.round if self._chain.fresh.round <= round else None
