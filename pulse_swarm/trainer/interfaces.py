"""The two parts that a `Trainer` is given: what takes its local steps, and its side of the run's exchange."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from torch import Tensor

from pulse_swarm.loco.error_buffer import ContributionReport
from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.records import Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.trainer.stop_record import StopRecord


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
    """Whether unsent work stays in the local weights, so that steps may go on while a contribution travels."""
    most_steps: int
    """The most steps that one contribution may claim."""

    @property
    def round(self) -> int:
        """The last round that the shared weights include."""

    @property
    def digest(self) -> bytes: ...

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The weights that all peers share, as of `round`."""

    def version_weights(self, round: int, digest: bytes) -> Mapping[str, Tensor] | None:
        """That version in BF16, if it is at hand."""

    @property
    def is_stale(self) -> bool:
        """Whether the local weights no longer suit the next round's settings, and have to be reset with `drop`."""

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
