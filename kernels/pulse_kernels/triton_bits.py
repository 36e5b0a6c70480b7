"""The diff and the scatter on a GPU. Each gives the same result as its namesake in `backend_bits`."""

from typing import Any

import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from pulse_kernels import triton_launch
from pulse_kernels.backend_bits import Difference, check_pair, check_scatter, position_type, words
from pulse_kernels.triton_launch import compact_slots, jit, launch, tile_offsets, tiles


@jit
def count_changes(old: tl.tensor, new: tl.tensor, counts: tl.tensor, length: tl.tensor) -> None:
    offsets = tile_offsets()
    inside = offsets < length
    changed = tl.load(old + offsets, inside, 0) != tl.load(new + offsets, inside, 0)
    tl.store(counts + tl.program_id(0), tl.sum(changed.to(tl.int32), 0))


@jit
def write_changes(
    old: tl.tensor,
    new: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
    length: tl.tensor,
) -> None:
    offsets = tile_offsets()
    inside = offsets < length
    after = tl.load(new + offsets, inside, 0)
    changed = tl.load(old + offsets, inside, 0) != after
    slots = compact_slots(changed, ends)
    tl.store(positions + slots, offsets.to(positions.dtype.element_ty), changed)
    tl.store(values + slots, after, changed)


@triton_launch.jit_for_any_count
def scatter_entries(
    target: tl.tensor, positions: tl.tensor, values: tl.tensor, count: tl.tensor, ADD: tl.constexpr
) -> None:
    slots = tile_offsets()
    inside = slots < count
    places = target + tl.load(positions + slots, inside, 0).to(tl.int64)
    value = tl.load(values + slots, inside, 0)
    if ADD:
        # Positions are distinct, so no two threads meet.
        value = tl.load(places, inside, 0) + value
    tl.store(places, value, inside)


def diff(old: Tensor, new: Tensor) -> Difference:
    check_pair(old, new)
    old, new = words(old), words(new)
    length, programs = len(old), tiles(len(old))
    counts = old.new_empty(programs, dtype=torch.int32)
    launch(count_changes, programs, old, new, counts, length)
    ends = counts.cumsum(0, dtype=torch.int64)
    total = int(ends[-1]) if programs else 0
    positions, values = old.new_empty(total, dtype=position_type(length)), new.new_empty(total)
    launch(write_changes, programs if total else 0, old, new, ends, positions, values, length)
    return Difference(triton_launch.to_host(positions), triton_launch.to_host(values))


def scatter(target: Tensor, positions: NDArray[Any], values: NDArray[Any]) -> None:
    check_scatter(target, positions, values)
    place(words(target), positions, values.view(f"i{values.itemsize}"), add=False)


def place(target: Tensor, positions: NDArray[Any], values: NDArray[Any], add: bool) -> None:
    """Store or add entries that have been checked against the target."""
    entries = [triton_launch.to_device(array, target.device) for array in (positions, values)]
    launch(scatter_entries, tiles(len(values)), target, *entries, len(values), add)
