"""What a trainer's round is made of. The round knows its parts by these interfaces alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from torch import Tensor

from pulse_swarm.loco.error_buffer import ContributionReport
from pulse_swarm.protocol.presence import LeftOut, Offer, State
from pulse_swarm.protocol.records import Commit, Snapshot, Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.history import History
from pulse_swarm.storage.payloads import Store
from pulse_swarm.trainer.stop_record import StopRecord


class Averager(Protocol):
    """All that a round asks of the network. `SparseAverager` is the real one."""

    history: History
    store: Store

    def deadline(self, round: int) -> float:
        """The monotonic time by which the round's offer is due; the past, once the round has closed."""

    async def agree(self, offer: Offer) -> Commit:
        """Offer a stored contribution, and wait for its round's commit, which may or may not list it."""

    async def gather(self, commit: Commit) -> list[tuple[bytes, Path]]:
        """The commit's contributions as (peer, checked file). Raises Unavailable if no peer supplies one."""

    def prefetch(self, commit: Commit | None) -> None:
        """Start on the contributions that will be gathered next."""

    async def fetch(self, ref: Ref, what: str) -> None: ...

    def announce(self, state: State, round: int, digest: bytes) -> None:
        """Say where this trainer stands. Rounds wait only for those that are ready."""

    def is_attester(self) -> bool: ...

    def attest(self, version: Version | None) -> None: ...

    def attest_snapshot(self, snapshot: Snapshot) -> None: ...

    def report_left_out(self, left_out: Sequence[LeftOut]) -> None: ...

    def pin(self, payloads: Callable[[], Iterable[Ref]]) -> None:
        """Keep whatever the function names from being pruned."""

    def make_room(self, size: int) -> None: ...


class Step(NamedTuple):
    reward: float | None = None
    remote_groups: int = 0


class Steps(Protocol):
    """What takes the local steps: GRPO, or someone's own loop. Others touch `weights` only between steps."""

    taken: int
    """Counts a step as soon as it is in the weights, even if `take` is cancelled meanwhile."""

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """In FP32, by the run's names."""

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Take on these weights. The optimizer's state stays."""

    def begin_round(self, lr: float) -> None:
        """The weights have been changed since the last step."""

    async def take(self, give_up: Callable[[], bool]) -> Step | None:
        """Take one step. If it has to wait for something first, it returns None once `give_up` says so."""

    async def hand_over(self) -> None:
        """Steps are over for now, and others will touch `weights`. A sharded model gathers them first."""

    def save_optimizer(self, file: BinaryIO) -> None: ...

    def load_optimizer(self, path: Path) -> None:
        """Raises PulseError, and changes nothing, if the file does not fit."""


class Exchange(Protocol):
    """What turns a trainer's movement into contributions, and the run's rounds into its weights."""

    overlaps: bool
    """Whether steps may go on while a contribution travels."""
    most_steps: int
    """That one contribution may claim."""

    @property
    def round(self) -> int:
        """The last one that the shared weights include."""

    @property
    def digest(self) -> bytes: ...

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The shared ones."""

    def version_weights(self, round: int, digest: bytes) -> Mapping[str, Tensor] | None:
        """That version in BF16, if it is at hand."""

    @property
    def is_stale(self) -> bool:
        """Whether the next round's settings need `drop` first."""

    def begin_round(self) -> None:
        """Set the local weights for the steps of the next round."""

    def contribute(self, file: BinaryIO, round: int, steps: int, fresh: bool) -> ContributionReport:
        """`fresh` says that steps were taken since the last call, or `keep`. After an OSError nothing has
        changed; after NonFiniteError those steps are gone."""

    def keep(self) -> None:
        """Hold on to the fresh steps, which have missed their round. It may raise NonFiniteError."""

    def settle(self, payload: Ref, counted: bool) -> None:
        """The commit has decided on the contribution. If it does not count, it goes out again."""

    def drop(self) -> None:
        """Forget all that has not been sent."""

    async def fetch(self) -> None:
        """Wait for what `advance` will need, without touching the local weights."""

    async def advance(self) -> Version | None:
        """Bring the shared weights up to date. Returns the version to attest, if this peer works it out."""

    def save(self, optimizer: Ref, carried: int, offer: Offer | None, fresh: int) -> StopRecord: ...

    def resume(self, record: StopRecord) -> None: ...
