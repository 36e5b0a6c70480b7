"""The exponent-class codec: sparse signed integers, coded against one block of base weights.

Whether a weight changes depends mostly on its exponent, which the receiver already knows. So positions
are coded as gaps within classes of equal exponent. docs/reference/patch-format.md gives the bytes.
"""

import numpy as np

from pulse_kernels import entropy, ranks, tables
from pulse_kernels.pool import scratch
from pulse_kernels.ranks import Ints, Longs, Words
from pulse_kernels.simd import CLASSES, LANES

BLOCK = 1 << 20
BF16_SHIFT = 7

Buffer = bytes | memoryview


def padded(words: Words) -> Words:
    """The words as kernels take them: contiguous, and followed by zeros up to a multiple of 64."""
    if words.dtype != np.uint16 or words.ndim != 1 or len(words) > BLOCK:
        raise ValueError(f"a block is a flat uint16 array of at most {BLOCK} words")
    if len(words) % LANES:
        return np.concatenate([words, np.zeros(-len(words) % LANES, np.uint16)])
    return np.ascontiguousarray(words)


def encode_entries(base: Words, shift: int, positions: Ints, values: Ints, limit: int) -> bytes | None:
    """Code one or more valid entries, or return None if that takes `limit` bytes or more.

    A word's exponent is its low 15 bits shifted right by `shift`, and is below 256.
    """
    starts = np.empty(CLASSES + 1, np.int64)
    work = scratch("work", ranks.WORK_SIZE, np.int64)
    words = padded(base)
    top = ranks.plan_classes(words, shift, positions, starts, work)
    return encode_classes(words, shift, top, starts, positions, values, limit)


def encode_classes(
    words: Words, shift: int, top: int, starts: Longs, positions: Ints, values: Ints, limit: int
) -> bytes | None:
    """As `encode_entries`, for padded `words` and a given `top`, whose classes the entries fill as `starts` says."""
    work = scratch("work", ranks.WORK_SIZE, np.int64)
    class_ranks = scratch("class ranks", len(positions), np.int32)
    class_values = scratch("class values", len(positions), np.int32)
    if not ranks.to_ranks(words, shift, top, positions, values, starts, class_ranks, class_values, work):
        raise ValueError("it changed while it was being read")
    data = scratch("stream", limit, np.uint8)
    data[0] = top
    frequencies = np.empty((CLASSES, 2, tables.TOKENS), np.int64)
    head = 1 + tables.write_tables(data[1:], starts, class_ranks, class_values, frequencies, work)
    tail = entropy.write_entries(data, starts, class_ranks, class_values, frequencies, work)
    return data[:head].tobytes() + data[tail:].tobytes() if head < tail else None


def decode_classes(size: int, data: Buffer) -> tuple[Longs, Ints, Ints]:
    """A stream's entries by class, for a block of `size` words: starts, ranks and values.

    They last until this thread next codes a block. Raises ValueError unless `data` is a whole, valid stream.
    """
    starts = np.empty(CLASSES + 1, np.int64)
    work = scratch("work", ranks.WORK_SIZE, np.int64)
    class_ranks = scratch("class ranks", size, np.int32)
    class_values = scratch("class values", size, np.int32)
    stream = np.frombuffer(memoryview(data).toreadonly(), np.uint8)[1:]
    frequencies, tokens = (
        np.empty((CLASSES, 2, tables.TOKENS), np.int64),
        np.empty((2, tables.TOTAL), np.uint8),
    )
    head = tables.read_tables(stream, size, starts, frequencies, work)
    if head < 0 or not entropy.read_entries(
        stream[head:], size, starts, class_ranks, class_values, frequencies, tokens, work
    ):
        raise ValueError("a block's stream is damaged")
    return starts, class_ranks, class_values


def decode_entries(base: Words, shift: int, data: Buffer) -> tuple[Ints, Ints]:
    """The inverse of `encode_entries`. Raises ValueError unless `data` is a whole, valid stream."""
    words = padded(base)
    starts, class_ranks, class_values = decode_classes(len(base), data)
    work = scratch("work", ranks.WORK_SIZE, np.int64)
    positions, values = np.empty(starts[CLASSES], np.int32), np.empty(starts[CLASSES], np.int32)
    placed = ranks.to_positions(
        words, shift, data[0], starts, class_ranks, class_values, positions, values, work
    )
    if placed < len(positions) or positions[-1] >= len(base):
        raise ValueError("a block names entries that its base does not have")
    return positions, values


def max_encoded_size(n: int) -> int:
    """The most bytes that `encode_signed` returns for a block of `n` entries."""
    return 4 * n


def encode_signed(base: Words, positions: Ints, values: Ints) -> bytes:
    """Code `values` (0 < |value| < 2**31) at strictly rising `positions`, against BF16 bits `base`.

    The same input always gives the same bytes. No entries give no bytes.
    """
    positions, values = np.ascontiguousarray(positions, np.int32), np.ascontiguousarray(values, np.int32)
    if positions.ndim != 1 or positions.shape != values.shape:
        raise ValueError("positions and values must be flat and equally long")
    if not len(positions):
        return b""
    if positions[0] < 0 or positions[-1] >= len(base) or (positions[1:] <= positions[:-1]).any():
        raise ValueError("positions must rise strictly and lie within the block")
    if not values.all() or values.min() == -(2**31):
        raise ValueError("values must be non-zero and above -2**31")
    data = encode_entries(base, BF16_SHIFT, positions, values, max_encoded_size(len(base)))
    if data is not None:
        return data
    dense = np.zeros(len(base), "<i4")
    dense[positions] = values
    return dense.tobytes()


def decode_signed(base: Words, data: Buffer) -> tuple[Ints, Ints]:
    """The positions and values that `encode_signed` was given. Raises ValueError on malformed data."""
    if not len(data):
        return np.empty(0, np.int32), np.empty(0, np.int32)
    if len(data) < max_encoded_size(len(base)):
        return decode_entries(base, BF16_SHIFT, data)
    if len(data) > max_encoded_size(len(base)):
        raise ValueError("a block is longer than its base allows")
    dense = np.frombuffer(data, "<i4")
    positions = np.flatnonzero(dense).astype(np.int32)
    if not len(positions) or dense.min() == -(2**31):
        raise ValueError("a raw block is empty or holds a value out of range")
    return positions, dense[positions]
