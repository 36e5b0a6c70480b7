"""The block codec in plain torch and Python integers, as docs/reference/patch-format.md states it.

It shares no code with the Numba kernels, which must give the same bytes. Words are int64 tensors with
values from 0 to 65535. It is slow, and `decode` expects a valid stream.
"""

import functools
import itertools
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

_LOWEST = [*range(8), *(start << shift for shift in range(2, 31) for start in (2, 3))][:65]
_PLAIN = [(high - low).bit_length() - 1 for low, high in itertools.pairwise(_LOWEST)]


def _ordered(words: Tensor) -> Tensor:
    """This is its own inverse: the words 0x8000 to 0xFFFF swap with the places -1 to -32768."""
    return torch.where((words >= 0) & (words < 0x8000), words, 0x7FFF - words)


def find_changes(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    positions = (old != new).nonzero().view(-1)
    return positions, (_ordered(new) - _ordered(old))[positions]


def moved(words: Tensor, positions: Tensor, distances: Tensor) -> Tensor:
    return _ordered(_ordered(words).index_add(0, positions, distances))


def _classes(base: Tensor, shift: int, top: int) -> Tensor:
    return (top - ((base & 0x7FFF) >> shift)).clamp(0, 15)


def _token(number: int) -> int:
    return bisect_right(_LOWEST, number) - 1


def _frequencies(weights: list[int]) -> list[int]:
    scale = ((4096 - sum(map(bool, weights))) << 40) // sum(weights)
    frequencies = [bool(weight) + (weight * scale >> 40) for weight in weights]
    frequencies[weights.index(max(weights))] += 4096 - sum(frequencies)
    return frequencies + [0] * (64 - len(weights))


@functools.cache
def _geometric(mean: int) -> list[int]:
    scaled = (9 + 2 * (mean % 4)) << (mean // 4)
    ratio = (scaled << 64) // (scaled + 2048)

    @functools.cache
    def tail(n: int) -> int:
        return 1 << 64 if n == 0 else (tail(n - 1) * ratio if n <= 8 else tail(n // 2) ** 2) >> 64

    return _frequencies([(tail(low) - tail(high)) >> 40 for low, high in itertools.pairwise(_LOWEST)])


@functools.cache
def _cost(frequency: int) -> int:
    return 12 * 4096 + 1 - (frequency**4096).bit_length() if frequency else 1 << 40


def _step(step: int) -> str:
    code = f"{2 * step if step > 0 else 1 - 2 * step:b}"
    return "0" * (len(code) - 1) + code


def _describe(numbers: list[int], guess: int) -> tuple[str, list[int], int | None]:
    """The bits of the cheaper description, its frequencies, and its mean if it is geometric."""
    counts = Counter(map(_token, numbers))
    scaled = sum(numbers) * 1024 // len(numbers)
    mean = max(m for m in range(112) if m == 0 or (4 + m % 4) << (m // 4) <= scaled)
    levels = [(math.isqrt(4 * counts[token]) + 1) // 2 for token in range(max(counts) + 1)]
    listed = "".join(_step(after - before) for before, after in itertools.pairwise([0, *levels]))
    options = [
        ("0" + _step(mean - guess), _geometric(mean), mean),
        (f"1{max(counts):06b}{listed}", _frequencies([level**2 for level in levels]), None),
    ]
    return min(options, key=lambda o: 4096 * len(o[0]) + sum(n * _cost(o[1][t]) for t, n in counts.items()))


def encode(base: Tensor, shift: int, positions: Tensor, values: Tensor) -> bytes:
    exponents = (base[positions] & 0x7FFF) >> shift
    top = next((e for e in range(255) if (exponents >= e).sum() <= len(positions) // 128), 255)
    classes, dense = _classes(base, shift, top), torch.zeros_like(base).index_put((positions,), values)
    head, length, guesses = f"{top:08b}", 0, [0, 0]
    symbols: list[tuple[int, int, int]] = []  # Each is a first slot, a frequency and a precision.
    for index in range(16):
        members = dense[classes == index]
        ranks = members.nonzero().view(-1)
        head += _step(len(ranks).bit_length() - length) + f"{len(ranks):b}"[1:]
        length = len(ranks).bit_length()
        if not length:
            continue
        gaps = (ranks.diff(prepend=torch.tensor([-1])) - 1).tolist()
        tables = []
        for kind, numbers in enumerate((gaps, (members[ranks].abs() - 1).tolist())):
            bits, frequencies, mean = _describe(numbers, guesses[kind])
            head += bits
            guesses[kind] = guesses[kind] if mean is None else mean - (4, 0)[kind]
            tables.append([(sum(frequencies[:t]), frequencies[t], 12) for t in range(64)])
        for gap, value in zip(gaps, members[ranks].tolist(), strict=True):
            token = _token(gap)
            symbols += [tables[0][token], (2 * (gap - _LOWEST[token]) + (value < 0), 1, _PLAIN[token] + 1)]
            token = _token(abs(value) - 1)
            low_bits = _PLAIN[token] // 2
            high, low = divmod(abs(value) - 1 - _LOWEST[token], 2**low_bits)
            symbols += [tables[1][token], (high, 1, _PLAIN[token] - low_bits), (low, 1, low_bits)]
    state, groups = 2**24, []
    for first, frequency, precision in reversed(symbols):
        if state >= frequency << (48 - precision):
            state, group = divmod(state, 2**24)
            groups.append(group.to_bytes(3))
        state = (state // frequency << precision) + state % frequency + first
    head += "0" * (-len(head) % 8)
    return int(head, 2).to_bytes(len(head) // 8) + state.to_bytes(6) + b"".join(reversed(groups))


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._bits: Iterator[int] = (byte >> shift & 1 for byte in data for shift in range(7, -1, -1))
        self._used = self._state = 0

    def bits(self, count: int) -> int:
        self._used += count
        return sum(next(self._bits) << place for place in reversed(range(count)))

    def step(self) -> int:
        zeros: int = next(n for n in itertools.count() if self.bits(1))
        code = 1 << zeros | self.bits(zeros)
        return -(code // 2) if code % 2 else code // 2

    def start_symbols(self) -> None:
        self.bits(-self._used % 8)
        self._state = self.bits(48)

    def _settle(self, state: int) -> None:
        self._state = state if state >= 2**24 else state << 24 | self.bits(24)

    def plain(self, count: int) -> int:
        state, value = divmod(self._state, 1 << count)
        self._settle(state)
        return value

    def token(self, frequencies: list[int]) -> int:
        firsts = [0, *itertools.accumulate(frequencies)]
        state, slot = divmod(self._state, 4096)
        token = bisect_right(firsts, slot) - 1
        self._settle(state * frequencies[token] + slot - firsts[token])
        return token


def decode(base: Tensor, shift: int, data: bytes) -> tuple[Tensor, Tensor]:
    reader = _Reader(data)
    classes, dense = _classes(base, shift, reader.bits(8)), torch.zeros_like(base)
    plans, length, guesses = [], 0, [0, 0]
    for _ in range(16):
        length += reader.step()
        count, tables = 1 << (length - 1) | reader.bits(length - 1) if length else 0, []
        for kind in range(2 if count else 0):
            if reader.bits(1):
                levels = itertools.accumulate([reader.step() for _ in range(reader.bits(6) + 1)])
                tables.append(_frequencies([level**2 for level in levels]))
            else:
                mean = guesses[kind] + reader.step()
                guesses[kind] = mean - (4, 0)[kind]
                tables.append(_geometric(mean))
        plans.append((count, tables))
    reader.start_symbols()
    for index, (count, tables) in enumerate(plans):
        ranks, values = [-1], []
        for _ in range(count):
            token = reader.token(tables[0])
            rest, negative = divmod(reader.plain(_PLAIN[token] + 1), 2)
            ranks.append(ranks[-1] + 1 + _LOWEST[token] + rest)
            token = reader.token(tables[1])
            low_bits = _PLAIN[token] // 2
            rest = reader.plain(_PLAIN[token] - low_bits) << low_bits | reader.plain(low_bits)
            values.append((1 + _LOWEST[token] + rest) * (-1) ** negative)
        dense[(classes == index).nonzero().view(-1)[ranks[1:]]] = torch.tensor(values, dtype=torch.int64)
    positions = dense.nonzero().view(-1)
    return positions, dense[positions]
