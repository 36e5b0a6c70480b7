"""The quantizer on the CPU, with the same bits as the torch reference in `quantize`."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pulse_kernels.gate import EXPONENT, MAGNITUDE
from pulse_kernels.gate_numba import CHUNK, Floats, arrays, as_bits, as_float
from pulse_kernels.jit import kernel
from pulse_kernels.pool import scratch
from pulse_kernels.quantize import DEPTH, REACH, ROUNDER, ROUNDER_BITS, SPACING_BIAS, Quantized
from pulse_kernels.ranks import Ints
from pulse_kernels.simd import LANES, differing, forwards, lowest_one

Shorts = NDArray[np.int16]

_ZEROS = np.zeros(CHUNK, np.int16)


@kernel
def _quantize(
    base: Shorts, weights: Floats, top: int, positions: Ints, counts: Ints, chunk: Shorts, zeros: Shorts
) -> tuple[int, bool]:
    lowest, highest = np.int32(top - DEPTH << 23), np.int32(top << 23)
    found, largest = 0, np.int32(0)
    for start in range(0, len(base), CHUNK):
        b, w = base[start : start + CHUNK], weights[start : start + CHUNK]
        for i in range(len(b)):
            bits = np.int32(np.int32(b[i]) << 16)
            exponent = min(max(np.int32(bits & EXPONENT), lowest), highest)
            distance = as_float(bits) - w[i]
            largest = max(largest, np.int32(as_bits(distance) & MAGNITUDE))
            steps: Any = distance * as_float(np.int32((127 + SPACING_BIAS << 23) - exponent))
            steps = min(max(steps, np.float32(-REACH)), np.float32(REACH))
            chunk[i] = np.int32(as_bits(steps + np.float32(ROUNDER)) - ROUNDER_BITS)
        for i in range(len(b), CHUNK):
            chunk[i] = 0
        for group in range(0, CHUNK, LANES):
            mask = differing(chunk, zeros, group)
            while mask:
                offset = group + lowest_one(mask)
                mask ^= 1 << lowest_one(mask)
                forwards(positions)[found], forwards(counts)[found] = start + offset, forwards(chunk)[offset]
                found += 1
    return found, bool(largest < EXPONENT)


def quantize(base: Tensor, weights: Tensor, top: int) -> Quantized:
    positions, counts = scratch("positions", len(base), np.int32), scratch("distances", len(base), np.int32)
    words, floats = arrays(base.view(torch.int16), weights)
    found, finite = _quantize(
        words, floats, top, positions, counts, scratch("quantize chunk", CHUNK, np.int16), _ZEROS
    )
    return Quantized(positions[:found].copy(), counts[:found].copy(), finite)
