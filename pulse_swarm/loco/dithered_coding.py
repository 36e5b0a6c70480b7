"""One block of a dithered contribution, to bytes and back: whole numbers of steps, and their limits.

A block's length tells its form: nothing for no entries, a byte for each entry in order of class, and
anything between for the sparse code.
"""

from fractions import Fraction

import numpy as np

from pulse_kernels import accumulate, quantize
from pulse_kernels.blocks import BF16_SHIFT, decode_classes, encode_classes, padded
from pulse_kernels.ranks import Ints, Longs, Words
from pulse_swarm.loco.header import BadContribution
from pulse_swarm.loco.settings import RoundSettings


def top_exponent(settings: RoundSettings) -> int:
    """The base exponent from which on weights have the largest step."""
    return settings.floor_exponent + quantize.SPACING_BIAS + quantize.DEPTH


def count_limits(settings: RoundSettings, steps: int) -> Ints:
    """The most steps that an entry of each class may hold, after `steps` inner steps.

    A weight at its cell's edge crosses it with the least movement, so one step is always allowed.
    """
    if settings.step_bound is None:
        return np.full(quantize.DEPTH + 1, quantize.MAX_COUNT, np.int32)
    bound = Fraction(settings.step_bound) * max(steps, settings.inner_steps) / settings.inner_steps
    floors = bound // Fraction(2) ** settings.floor_exponent
    limits = [
        min(1 + (floors >> quantize.DEPTH - index), quantize.MAX_COUNT) for index in range(quantize.DEPTH + 1)
    ]
    return np.array(limits, np.int32)


def encode_counts(base: Words, top: int, positions: Ints, counts: Ints) -> bytes:
    if not len(positions):
        return b""
    sizes = np.bincount(quantize.classes(base[positions], top), minlength=quantize.DEPTH + 1)
    starts = np.concatenate([[0], sizes.cumsum()])
    if coded := encode_classes(padded(base), BF16_SHIFT, top, starts, positions, counts, len(base)):
        return coded
    every = np.zeros(len(base), np.int8)
    every[positions] = counts
    return every[np.argsort(quantize.classes(base, top), kind="stable")].tobytes()


def decode_counts(data: bytes, top: int, firsts: Longs, limits: Ints) -> tuple[Ints, int]:
    """Decode and check untrusted bytes, for a block whose classes start at the slots `firsts`.

    Returns packed entries, which are distinct and in range, and their L1 norm in smallest steps.
    """
    if not data:
        return np.empty(0, np.int32), 0
    starts, ranks, counts = _by_class(data, top, firsts)
    entries = np.empty(starts[-1], np.int32)
    norm = accumulate.pack(starts, ranks, counts, firsts, limits, entries)
    if norm == accumulate.TOO_LARGE:
        raise BadContribution("a value is past the bound")
    if norm <= 0:
        raise BadContribution("malformed: a block does not fit its base")
    return entries, norm


def _by_class(data: bytes, top: int, firsts: Longs) -> tuple[Longs, Ints, Ints]:
    if len(data) == firsts[-1]:
        every = np.frombuffer(data, np.int8)
        slots = np.flatnonzero(every)
        starts = np.searchsorted(slots, firsts)
        ranks = slots - np.repeat(firsts[:-1], np.diff(starts))
        return starts, ranks.astype(np.int32), every[slots].astype(np.int32)
    if data[0] != top:
        raise BadContribution("wrong step size")
    try:
        return decode_classes(int(firsts[-1]), data)
    except ValueError as error:
        raise BadContribution("malformed: a block does not decode") from error
