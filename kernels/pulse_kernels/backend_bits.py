"""Kernels that treat a tensor as plain bits: what they compute, and the torch reference for them.

They take flat, contiguous tensors of any type. A word is one entry's bits, as a signed integer.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

WORD_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Difference(NamedTuple):
    """Where two tensors' bits differ, on the host and in order of position."""

    positions: NDArray[Any]  # int32, or int64 in a tensor of over 2**31 entries
    words: NDArray[Any]  # of the new tensor


def words(tensor: Tensor) -> Tensor:
    if tensor.ndim != 1 or not tensor.is_contiguous():
        raise ValueError("a kernel needs flat, contiguous tensors")
    return tensor.detach().view(WORD_TYPES[tensor.element_size()])


def position_type(length: int) -> torch.dtype:
    return torch.int32 if length <= 2**31 else torch.int64


def check_pair(old: Tensor, new: Tensor) -> None:
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        raise ValueError("a diff needs tensors of one length, type and device")


def check_scatter(target: Tensor, positions: NDArray[Any], values: NDArray[Any]) -> None:
    if positions.shape != values.shape or values.itemsize != target.element_size():
        raise ValueError("a scatter needs one word of the target's width for each position")
    if len(positions) and not 0 <= int(positions.min()) <= int(positions.max()) < len(target):
        raise ValueError("a position lies outside the tensor")


def host_words(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.require(values, requirements=["C", "W"]).view(f"i{values.itemsize}"))


def diff(old: Tensor, new: Tensor) -> Difference:
    check_pair(old, new)
    old, new = words(old), words(new)
    changed = (old != new).nonzero().flatten()
    return Difference(changed.to(position_type(len(old))).cpu().numpy(), new[changed].cpu().numpy())


def scatter(target: Tensor, positions: NDArray[Any], values: NDArray[Any]) -> None:
    """Store the words `values` at distinct `positions`."""
    check_scatter(target, positions, values)
    words(target)[host_words(positions).to(target.device, torch.int64)] = host_words(values).to(target.device)
