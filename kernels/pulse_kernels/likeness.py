"""Comparing dithered contributions with each other and with the last patch, on the host.

Entries are packed and in order of slot, as in `accumulate`. Where floats are used, every operation is a plain
IEEE 754 one in a fixed order, so all machines get the same bits.
"""

import numpy as np
from numpy.typing import NDArray

from pulse_kernels.accumulate import Floats, Shorts
from pulse_kernels.blocks import BF16_SHIFT
from pulse_kernels.gate_numba import as_float
from pulse_kernels.jit import kernel
from pulse_kernels.quantize import DEPTH, class_steps
from pulse_kernels.ranks import Ints, Longs, Words
from pulse_kernels.simd import forwards

# `patch_by_slot` measures in this many parts of a quantization step, up to PATCH_LIMIT of them.
PATCH_PARTS, PATCH_LIMIT = 256, 2048
SKETCH_BITS = 11
# A segment is 2 to this power of slots, which is about a row of a weight matrix or less.
SEGMENT_BITS = 9


@kernel
def _patch_by_slot(
    base: Words, before: Words, top: int, cursors: Longs, parts: Floats, patch: Shorts
) -> None:
    for i in range(len(base)):
        index = min(max(top - (np.int64(base[i]) >> BF16_SHIFT & 0xFF), 0), DEPTH)
        moved = as_float(np.int32(np.int32(before[i]) << 16)) - as_float(np.int32(np.int32(base[i]) << 16))
        size = moved * forwards(parts)[index]
        # Written so that NaN, from weights that have overflowed, becomes a limit too.
        size = size if size < PATCH_LIMIT else np.float32(PATCH_LIMIT)
        size = size if size > -PATCH_LIMIT else np.float32(-PATCH_LIMIT)
        forwards(patch)[forwards(cursors)[index]] = np.int32(size)
        forwards(cursors)[index] += 1


def patch_by_slot(base: Words, before: Words, top: int, firsts: Longs, patch: Shorts) -> None:
    """Fill `patch`, in order of slot, with `before - base`, which has the sign that a contribution would."""
    if not len(base) == len(before) == len(patch) == firsts[-1]:
        raise ValueError("the patch does not fit the block")
    _patch_by_slot(base, before, top, firsts.copy(), np.float32(PATCH_PARTS) / class_steps(top), patch)


@kernel
def add_to_sketch(entries: Ints, key: np.uint64, sketch: Longs) -> None:
    """A count sketch: add each entry's sign, or its opposite, to the bucket that its slot and `key` hash to.

    The dot product of two sketches of 2**SKETCH_BITS buckets estimates that of the signs.
    """
    for i in range(len(entries)):
        mixed = (np.uint64(entries[i] >> 8) + key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
        flip = np.int64(mixed >> np.uint64(63 - SKETCH_BITS) & np.uint64(1))
        sketch[mixed >> np.uint64(64 - SKETCH_BITS)] += (np.int8(entries[i]) >> 7 | 1) * (1 - 2 * flip)


@kernel
def _segment_dots(signs: Shorts, patch: Shorts, dots: Longs) -> None:
    for segment in range(len(dots)):
        start, mixed, squares = segment << SEGMENT_BITS, 0, 0
        own, moved = signs[start : start + (1 << SEGMENT_BITS)], patch[start : start + (1 << SEGMENT_BITS)]
        for i in range(len(moved)):
            mixed += np.int64(own[i]) * moved[i]
            squares += np.int64(moved[i]) * moved[i]
        dots[segment, 0], dots[segment, 1] = mixed, squares


def segment_dots(signs: Shorts, patch: Shorts) -> NDArray[np.int64]:
    """For each segment, the patch's dot products with the summed `signs` and with itself."""
    if len(signs) != len(patch):
        raise ValueError("the patch does not fit the block")
    dots = np.empty((-(-len(patch) >> SEGMENT_BITS), 2), np.int64)
    _segment_dots(signs, patch, dots)
    return dots


@kernel
def compare(entries: Ints, summed: int, signs: Shorts, patch: Shorts, dots: Longs) -> tuple[int, ...]:
    """Measure a contribution's signs against `signs`, the sum of all, which holds them `summed` times (0 or 1).

    Returns their dot products with that sum and with the patch, how many of them the patch shares, and two sums
    over the segments. In each segment, take the others' sum and project the patch out of it. The first is the sum
    of the squared dot products with that, and the second is what random signs in the same places would give.
    """
    dot = along = shared = np.int64(0)
    i = 0
    squares = chance = 0.0
    while i < len(entries):
        segment = entries[i] >> 8 + SEGMENT_BITS
        with_others = with_patch = others_squared = others_patch = patch_squared = np.int64(0)
        while i < len(entries) and entries[i] >> 8 + SEGMENT_BITS == segment:
            slot, sign = entries[i] >> 8, np.int64(np.int8(entries[i]) >> 7 | 1)
            other, moved = forwards(signs)[slot] - summed * sign, np.int64(forwards(patch)[slot])
            with_others += sign * other
            with_patch += sign * moved
            others_squared += other * other
            others_patch += other * moved
            patch_squared += moved * moved
            shared += sign * moved > 0
            i += 1
        share = (dots[segment, 0] - summed * with_patch) / max(1, dots[segment, 1])
        left = with_others - share * with_patch
        squares += left * left
        chance += others_squared - 2 * share * others_patch + share * share * patch_squared
        dot, along = dot + with_others, along + with_patch
    return int(dot) + summed * len(entries), int(along), int(shared), int(squares), int(chance)
