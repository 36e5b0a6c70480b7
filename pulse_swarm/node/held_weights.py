"""Checks that weights are the version they are said to be."""

from collections.abc import Mapping
from pathlib import Path

import torch

from pulse_peers.inference.interface import HeldVersion
from pulse_swarm.sync import PatchError
from pulse_swarm.sync.checkpoint import read_checkpoint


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
