"""Adding up dithered contributions on the host, in integers.

The coder names an entry by its class and its rank in that class. Every contribution to a block has the same
classes, so they are checked and added in that order, and only their sum is put back in order of position.
An entry's slot is its place in that order. An entry is packed as `slot << 8 | count & 255`.
"""

import numpy as np
from numpy.typing import NDArray

from pulse_kernels.blocks import BF16_SHIFT, padded
from pulse_kernels.jit import kernel
from pulse_kernels.quantize import DEPTH, class_steps
from pulse_kernels.ranks import Ints, Longs, Words
from pulse_kernels.simd import CLASSES, LANES, add_class_sizes, class_planes, forwards

Shorts = NDArray[np.int16]
Floats = NDArray[np.float32]

OUTSIDE, TOO_LARGE = -1, -2


@kernel
def _count_classes(base: Words, top: int, sizes: Longs) -> None:
    for group in range(0, len(base), LANES):
        add_class_sizes(sizes, 0, class_planes(base, group, BF16_SHIFT, top))
        for index in range(CLASSES):
            forwards(sizes)[index] = forwards(sizes)[CLASSES + index]


def first_slots(base: Words, top: int) -> Longs:
    """The slot at which each class of a block starts, and then the block's length."""
    sizes = np.zeros(2 * CLASSES, np.int64)
    _count_classes(padded(base), top, sizes)
    # Padding falls at the end of the last class.
    return np.concatenate([[0], sizes[: CLASSES - 1].cumsum(), [len(base)]])


@kernel
def pack(starts: Longs, ranks: Ints, counts: Ints, firsts: Longs, limits: Ints, entries: Ints) -> int:
    """Fill `entries` from decoded entries by class, whose ranks rise within each.

    Return the sum of their magnitudes in units of the smallest step, or OUTSIDE or TOO_LARGE.
    """
    norm = 0
    for index in range(CLASSES):
        start, stop, first = starts[index], starts[index + 1], firsts[index]
        if start < stop and first + ranks[stop - 1] >= firsts[index + 1]:
            return OUTSIDE
        total = largest = 0
        for i in range(start, stop):
            count = forwards(counts)[i]
            forwards(entries)[i] = first + forwards(ranks)[i] << 8 | count & 255
            total, largest = total + abs(count), max(largest, abs(count))
        if largest > limits[index]:
            return TOO_LARGE
        norm += total << DEPTH - index
    return norm


@kernel
def add_counts(entries: Ints, counts: Shorts) -> None:
    for i in range(len(entries)):
        forwards(counts)[entries[i] >> 8] += np.int8(entries[i])


@kernel
def add_signs(entries: Ints, signs: Shorts) -> None:
    for i in range(len(entries)):
        forwards(signs)[entries[i] >> 8] += np.int8(entries[i]) >> 7 | 1


@kernel
def dot_signs(entries: Ints, signs: Shorts) -> int:
    total = 0
    for i in range(len(entries)):
        total += forwards(signs)[entries[i] >> 8] * (np.int8(entries[i]) >> 7 | 1)
    return total


@kernel
def add_scaled(entries: Ints, scale: int, sums: Ints) -> None:
    for i in range(len(entries)):
        forwards(sums)[entries[i] >> 8] += scale * np.int8(entries[i])


@kernel
def _spread(base: Words, top: int, cursors: Longs, steps: Floats, sums: Ints, values: Floats) -> None:
    for i in range(len(base)):
        index = min(max(top - (np.int64(base[i]) >> BF16_SHIFT & 0xFF), 0), DEPTH)
        slot = forwards(cursors)[index]
        values[i] = np.float32(forwards(sums)[slot]) * forwards(steps)[index]
        forwards(cursors)[index] = slot + 1


def spread(base: Words, top: int, firsts: Longs, sums: Ints, values: Floats) -> None:
    """Fill `values`, in order of position, with `sums` by slot times their steps. `firsts` is the base's."""
    if not len(base) == len(sums) == len(values) == firsts[-1]:
        raise ValueError("the sums do not fit the block")
    _spread(base, top, firsts.copy(), class_steps(top), sums, values)
