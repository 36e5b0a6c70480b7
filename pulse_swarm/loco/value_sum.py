"""The terms of the outer step under the exchanges that send values, and their agreement on the way."""

from collections.abc import Iterator, Sequence

import numpy as np

from pulse_kernels.gate import Sparse
from pulse_swarm.loco import agreement
from pulse_swarm.loco.layout import Span
from pulse_swarm.loco.screening import Survivor
from pulse_swarm.loco.signs import SignSum, packed_signs


class ValueSum:
    def __init__(self, blocks: Sequence[Span], survivors: Sequence[Survivor], sparse: bool) -> None:
        self._blocks, self._survivors, self._measured = blocks, survivors, sparse and len(survivors) > 1
        self._figures = np.zeros((len(blocks), len(survivors), 2), np.int64)  # entries, and dot product

    def terms(self, index: int) -> Iterator[Sparse]:
        """Block `index` of each contribution. The base must stay as it is until the iterator ends."""
        survivors, block = self._survivors, self._blocks[index]
        if not self._measured:
            yield from (survivor.scaled(survivor.payload.entries(index)) for survivor in survivors)
            return
        signs = SignSum(block.stop - block.start)
        for row, survivor in enumerate(survivors):
            entries = survivor.payload.entries(index)
            signs.add(row, packed := packed_signs(entries))
            self._figures[index, row, 0] = len(packed)
            yield survivor.scaled(entries)
        dots = signs.dots(lambda row: packed_signs(survivors[row].payload.entries(index)))
        self._figures[index, :, 1] = list(dots.values())

    def agreement(self) -> dict[bytes, int]:
        """Once every block's terms have been taken."""
        totals = zip(self._survivors, self._figures.sum(0).tolist(), strict=True)
        return agreement.measure(
            {each.peer: agreement.Signs(count, dot, True) for each, (count, dot) in totals}
        )
