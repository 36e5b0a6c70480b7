"""The sum of the contributions' signs in one block, from which their agreement follows."""

from collections.abc import Callable, Iterator

import numpy as np

from pulse_kernels import accumulate
from pulse_kernels.gate import Sparse
from pulse_kernels.pool import scratch
from pulse_kernels.ranks import Ints

# Decoded entries that a thread keeps while it works on a block, at 4 bytes each.
KEPT_ENTRIES = 1 << 23


def packed_signs(entries: Sparse) -> Ints:
    """The signs of values, packed as `accumulate` packs counts."""
    positions, values = entries
    if positions is None:
        positions = np.flatnonzero(values).astype(np.int32)
        values = values[positions]
    return positions << 8 | values.view(np.int32) >> 31 & 255


class SignSum:
    """Its memory belongs to the thread, so a thread may use only one at a time. A row is one contribution."""

    def __init__(self, length: int) -> None:
        self.signs = scratch("signs", length, np.int16)
        self.signs.fill(0)
        self._kept: dict[int, Ints | None] = {}
        self._room = KEPT_ENTRIES

    def add(self, row: int, entries: Ints, summed: bool = True) -> None:
        if summed:
            accumulate.add_signs(entries, self.signs)
        self._room -= len(entries)
        self._kept[row] = entries if self._room >= 0 else None

    def rows(self, decode_again: Callable[[int], Ints]) -> Iterator[tuple[int, Ints]]:
        """Each row's entries once more. Those that there was no room to keep are decoded again."""
        for row, entries in self._kept.items():
            yield row, decode_again(row) if entries is None else entries

    def dots(self, decode_again: Callable[[int], Ints]) -> dict[int, int]:
        """Each row's dot product with the sum."""
        return {row: accumulate.dot_signs(entries, self.signs) for row, entries in self.rows(decode_again)}
