"""A model that is one safetensors file, with no config or tokenizer."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.sync.checkpoint import read_checkpoint

log = logging.getLogger(__name__)


def bare_weights(path: Path) -> dict[str, Tensor]:
    """The file's floating-point tensors in BF16. Others, such as step counters, are no weights."""
    stored = read_checkpoint(path)
    weights = {name: t.to(torch.bfloat16) for name, t in stored.items() if t.is_floating_point()}
    if not weights:
        raise PulseError(f"{path} holds no floating-point tensor; save the model's parameters there")
    for name, tensor in weights.items():
        if not tensor.isfinite().all():
            raise PulseError(f"{name!r} in {path} holds NaN or infinity; start from another checkpoint")
    if others := sorted(stored.keys() - weights.keys()):
        log.warning("leaving out %d tensors that are not floating point, such as %r", len(others), others[0])
    return weights
