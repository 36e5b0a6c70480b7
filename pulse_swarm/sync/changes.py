"""A decoded patch as indices and values for each tensor, which is how other engines take sparse updates."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pulse_kernels.ranks import Ints
from pulse_swarm.sync.layout import DTYPES, Block


class BlockChanges(NamedTuple):
    block: Block
    entries: Ints | None
    """Counted from the block's start. None means all."""
    values: NDArray[Any]
    """The new bits, as integers."""


def by_tensor(changes: Iterable[BlockChanges]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    ordered = sorted(changes, key=lambda change: (change.block.spec.name, change.block.start))
    for spec, blocks in groupby(ordered, key=lambda change: change.block.spec):
        indices, values = map(np.concatenate, zip(*map(_rising, blocks), strict=True))
        yield spec.name, torch.from_numpy(indices), torch.from_numpy(values).view(DTYPES[spec.dtype])


def _rising(change: BlockChanges) -> tuple[NDArray[np.int64], NDArray[Any]]:
    block, entries, values = change
    indices = np.arange(len(values), dtype=np.int64) if entries is None else entries.astype(np.int64)
    if (indices[1:] <= indices[:-1]).any():  # a chain lists each patch's entries in turn
        indices, firsts = np.unique(indices, return_index=True)
        values = values[firsts]
    return indices + block.start // block.spec.itemsize, values
