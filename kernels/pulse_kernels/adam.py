"""8-bit AdamW for the host, on bitsandbytes' state. Its own CPU code makes several FP32 copies of each tensor.

A moment is a byte that picks one of 256 levels, times the largest magnitude in its group of 256 entries.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulse_kernels.jit import inline, kernel
from pulse_kernels.pool import map_all, scratch

GROUP = 256
_PIECE = 1024 * GROUP

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


class Levels(NamedTuple):
    values: Floats
    edges: Floats
    """Halfway to the next value."""
    guesses: Bytes
    """By a number's top 16 bits, the least level that can be nearest to it. The only other is the next."""

    @classmethod
    def of(cls, values: Floats) -> "Levels":
        edges = np.append((values[1:] + values[:-1]) / 2, np.float32(np.inf))
        tops = np.arange(1 << 16, dtype=np.uint32) << 16
        least = np.where(tops >> 31, tops | 0xFFFF, tops).view(np.float32)
        return cls(values, edges, np.searchsorted(edges[:-1], least).astype(np.uint8))


class Moment(NamedTuple):
    codes: Bytes
    scales: Floats
    levels: Levels


def step(
    weights: Floats,
    gradient: Floats,
    moments: Sequence[Moment],
    betas: Sequence[float],
    lr: float,
    eps: float,
    count: int,
) -> None:
    """Take the step numbered `count`, from 1, in place."""
    root = math.sqrt(1 - betas[1] ** count)
    rule = np.array(
        [*betas, 1 - betas[0], 1 - betas[1], lr * root / (1 - betas[0] ** count), eps * root], np.float32
    )

    def work(start: int) -> None:
        part, groups = slice(start, start + _PIECE), slice(start // GROUP, (start + _PIECE) // GROUP)
        first, second = (Moment(m.codes[part], m.scales[groups], m.levels) for m in moments)
        room = scratch("moments", 2 * GROUP, np.float32)
        _step(weights[part], gradient[part], first, second, rule, room[:GROUP], room[GROUP:])

    map_all(work, range(0, len(weights), _PIECE))


@kernel
def _step(
    weights: Floats,
    gradient: Floats,
    first: Moment,
    second: Moment,
    rule: Floats,
    mean: Floats,
    square: Floats,
) -> None:
    beta1, beta2, rest1, rest2, size, eps = rule[0], rule[1], rule[2], rule[3], rule[4], rule[5]
    for group in range(len(first.scales)):
        own, slopes = (
            weights[group * GROUP : (group + 1) * GROUP],
            gradient[group * GROUP : (group + 1) * GROUP],
        )
        _expand(first, group, mean)
        _expand(second, group, square)
        for i in range(len(own)):
            mean[i] = beta1 * mean[i] + rest1 * slopes[i]
            square[i] = beta2 * square[i] + rest2 * slopes[i] * slopes[i]
            own[i] -= size * mean[i] / (np.sqrt(square[i]) + eps)
        _compress(mean, first, group)
        _compress(square, second, group)


@inline
def _expand(moment: Moment, group: int, out: Floats) -> None:
    codes, scale = moment.codes[group * GROUP : (group + 1) * GROUP], moment.scales[group]
    for i in range(len(codes)):
        out[i] = moment.levels.values[codes[i]] * scale


@inline
def _compress(values: Floats, moment: Moment, group: int) -> None:
    codes, bits = moment.codes[group * GROUP : (group + 1) * GROUP], values.view(np.uint32)
    # Magnitudes are ordered as their bits are, and a maximum of integers is vectorised.
    most = np.uint32(0)
    for i in range(len(codes)):
        most = max(most, np.uint32(bits[i] & 0x7FFFFFFF))
    scale = moment.scales[group] = np.uint32(most).view(np.float32)
    for i in range(len(codes)):
        values[i] = values[i] / scale if most else scale
    for i in range(len(codes)):
        guess = moment.levels.guesses[bits[i] >> 16]
        codes[i] = guess + (values[i] > moment.levels.edges[guess])
