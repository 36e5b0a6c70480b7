"""The quantizer on a GPU, with the same bits as the torch reference in `quantize`."""

import torch
import triton.language as tl
from torch import Tensor

from pulse_kernels import quantize as reference
from pulse_kernels import triton_launch
from pulse_kernels.quantize import Quantized
from pulse_kernels.triton_gate import count_unfinite
from pulse_kernels.triton_launch import common_length, compact_slots, jit, launch, tile_offsets, tiles

DEPTH = tl.constexpr(reference.DEPTH)
INVERSE_BIAS = tl.constexpr(127 + reference.SPACING_BIAS)
REACH = tl.constexpr(reference.REACH)
ROUNDER = tl.constexpr(reference.ROUNDER)
ROUNDER_BITS = tl.constexpr(reference.ROUNDER_BITS)


@jit
def quantize_entries(
    base: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    length: tl.tensor,
    top: tl.tensor,
    WRITE: tl.constexpr,
) -> None:
    """The first pass fills two rows of `totals`, with a column for each tile: sent and not finite."""
    offsets = tile_offsets()
    inside = offsets < length
    # Entries past the end load as zero, so they are never sent.
    bits = tl.load(base + offsets, inside, 0).to(tl.int32) << 16
    distance = bits.to(tl.float32, bitcast=True) - tl.load(weights + offsets, inside, 0)
    exponent = tl.minimum(tl.maximum((bits >> 23) & 0xFF, top - DEPTH), top)
    steps = distance * ((-exponent + INVERSE_BIAS) << 23).to(tl.float32, bitcast=True)
    steps = tl.minimum(tl.maximum(steps, -REACH), REACH)
    count = (steps + ROUNDER).to(tl.int32, bitcast=True) - ROUNDER_BITS
    if WRITE:
        slots = compact_slots(count != 0, totals)
        tl.store(positions + slots, offsets.to(tl.int32), count != 0)
        tl.store(counts + slots, count, count != 0)
    else:
        column = totals + tl.program_id(0)
        tl.store(column, tl.sum((count != 0).to(tl.int32), 0).to(tl.int64))
        tl.store(column + tl.num_programs(0), count_unfinite(distance).to(tl.int64))


def quantize(base: Tensor, weights: Tensor, top: int) -> Quantized:
    length = common_length(base, weights)
    if length > 2**31:
        raise ValueError("positions are 32-bit: quantize one block at a time")
    words = triton_launch.to_device(base.view(torch.int16).numpy(), weights.device)
    totals = weights.new_empty((2, tiles(length)), dtype=torch.int64)
    # The weights stand in for the outputs that the first pass does not touch.
    launch(quantize_entries, tiles(length), words, weights, totals, weights, weights, length, top, False)
    sent, unfinite = triton_launch.to_host(totals.sum(1)).tolist()
    positions, counts = (weights.new_empty(sent, dtype=torch.int32) for _ in range(2))
    if sent:
        ends = totals[0].cumsum(0)
        launch(quantize_entries, tiles(length), words, weights, ends, positions, counts, length, top, True)
    return Quantized(triton_launch.to_host(positions), triton_launch.to_host(counts), not unfinite)
