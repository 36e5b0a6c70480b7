"""The dithered exchange's quantizer: what it computes, and the torch reference for it.

A weight's step is the BF16 spacing at its base, with the base's exponent held between `top - 15` and `top`.
So there are 16 steps, one for each of the coder's classes, and all are powers of two: dividing by one is exact.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

DEPTH = 15
# The BF16 spacing at exponent bits `e` is 2**(e - SPACING_BIAS).
SPACING_BIAS = 127 + 7
# The most steps that an entry of a contribution holds. The quantizer goes one further, to show what was too large.
MAX_COUNT = 127
REACH = MAX_COUNT + 1.0
# Adding this to a small float leaves the nearest integer, ties to even, in the low bits of the sum.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000


class Quantized(NamedTuple):
    """The weights that lie nearer to another step than to their base, on the host and in order of position."""

    positions: NDArray[np.int32]
    counts: NDArray[np.int32]  # of steps from the weight up to its base
    finite: bool  # if not, the rest means nothing


def classes(base: NDArray[np.uint16], top: int) -> NDArray[np.int16]:
    """How many times each weight's step is half of the largest."""
    depths: NDArray[np.int16] = (top - (base.view(np.int16) >> 7 & 0xFF)).clip(0, DEPTH)
    return depths


def class_steps(top: int) -> NDArray[np.float32]:
    return np.ldexp(np.ones(DEPTH + 1, np.float32), top - SPACING_BIAS - np.arange(DEPTH + 1))


def quantize(base: Tensor, weights: Tensor, top: int) -> Quantized:
    """`round((base - weights) / step)`, for flat BF16 `base` on the host and FP32 `weights` on any device."""
    base = base.to(weights.device)
    exponents = (base.view(torch.int16).to(torch.int32) >> 7 & 0xFF).clamp(top - DEPTH, top)
    per_step = (127 + SPACING_BIAS - exponents << 23).view(torch.float32)
    distances = base.float() - weights
    counts = (distances * per_step).clamp(-REACH, REACH).round().to(torch.int32)
    positions = counts.nonzero().flatten()
    finite = bool(distances.isfinite().all())
    return Quantized(positions.to(torch.int32).cpu().numpy(), counts[positions].cpu().numpy(), finite)
