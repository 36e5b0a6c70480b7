"""Whatever holds one version of a run's weights: an engine, a folder or a trainer's base."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from pulse_swarm import sync
from pulse_swarm.loco import layout
from pulse_swarm.sync import PatchError
from pulse_swarm.sync.checkpoint import map_patch, read_checkpoint


class HeldVersion(NamedTuple):
    round: int
    digest: bytes


class Holder(Protocol):
    """Holds one version of the weights and moves to others, wholly or not at all. Calls block."""

    @property
    def round(self) -> int: ...

    @property
    def digest(self) -> bytes: ...

    def apply(self, patches: Sequence[Path], round: int, digest: bytes) -> None:
        """Apply a chain of patches in one step. Raises PatchError unless it leads from here to `digest`."""

    def replace(self, anchor: Path, round: int, digest: bytes) -> None:
        """Take all weights from a BF16 safetensors file. Raises PatchError unless it has `digest`."""


def require_digest(actual: bytes, version: HeldVersion, what: str) -> None:
    if actual != version.digest:
        raise PatchError(
            f"{what} have digest {actual.hex()[:12]}, but round {version.round} has "
            f"{version.digest.hex()[:12]}; fetch that round again"
        )


def read_anchor(anchor: Path, like: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Map an anchor that holds a BF16 tensor for each of `like`, and no other."""
    weights = read_checkpoint(anchor)
    found = {name: (tensor.dtype, tensor.shape) for name, tensor in weights.items()}
    if found != {name: (torch.bfloat16, tensor.shape) for name, tensor in like.items()}:
        raise PatchError(f"{anchor} does not hold this model's BF16 weights; fetch the anchor again")
    return weights


class PlainWeights:
    """A copy of the base model that moves only by sealed patches. With a `folder`, it lies in a mapped file there."""

    def __init__(self, base: Mapping[str, torch.Tensor], digest: bytes, folder: Path | None = None) -> None:
        self.weights = layout.zeros(base, torch.bfloat16, torch.device("cpu"), folder)
        self._take(base, 0, digest)

    def _take(self, weights: Mapping[str, torch.Tensor], round: int, digest: bytes) -> None:
        for name, tensor in self.weights.items():
            tensor.copy_(weights[name])
        self.round, self.digest = round, digest

    def apply(self, patches: Sequence[Path], round: int, digest: bytes) -> None:
        prepared = sync.prepare(self.weights, [map_patch(path) for path in patches], base_digest=self.digest)
        require_digest(prepared.result, HeldVersion(round, digest), "the patched weights")
        self.round, self.digest = round, prepared.apply()

    def replace(self, anchor: Path, round: int, digest: bytes) -> None:
        weights = read_anchor(anchor, self.weights)
        require_digest(sync.digest(weights), HeldVersion(round, digest), f"the weights in {anchor}")
        self._take(weights, round, digest)

    def at(self, round: int, digest: bytes) -> Mapping[str, torch.Tensor] | None:
        return self.weights if (round, digest) == (self.round, self.digest) else None
