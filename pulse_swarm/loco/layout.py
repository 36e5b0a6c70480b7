"""How a model's tensors lie in memory and fall into blocks."""

import math
import mmap
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.loco.header import BLOCK
from pulse_swarm.sync.layout import TensorSpec

# In entries. Each tensor starts on a cache line.
ALIGNMENT = 32


class Span(NamedTuple):
    name: str
    start: int
    stop: int

    def of(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """This block of contiguous tensors, as a view."""
        return tensors[self.name].view(-1)[self.start : self.stop]

    def words(self, visible: Mapping[str, Tensor]) -> NDArray[np.uint16]:
        return self.of(visible).view(torch.uint16).numpy()


def split(tensors: Mapping[str, Tensor]) -> list[Span]:
    """The blocks of a model, in the order of a contribution."""
    return [
        Span(name, start, min(start + BLOCK, tensors[name].numel()))
        for name in sorted(tensors)
        for start in range(0, tensors[name].numel(), BLOCK)
    ]


def zeros(
    like: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device, folder: Path | None = None
) -> dict[str, Tensor]:
    """Zeroed, contiguous tensors of the same names and shapes, in name order.

    With a `folder`, host tensors lie in a file there, whose pages the system can take back when it needs to.
    """
    shapes = {name: like[name].shape for name in sorted(like)}
    if device.type != "cpu":
        return {name: torch.zeros(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
    # One large NumPy allocation gets huge pages from Linux and never fragments the heap.
    room = {name: math.ceil(shape.numel() / ALIGNMENT) * ALIGNMENT for name, shape in shapes.items()}
    count, word = sum(room.values()) + ALIGNMENT, f"i{dtype.itemsize}"
    # Written at once, so that a lack of memory shows at the start and no round waits for page faults.
    memory = (
        np.frombuffer(_mapped(folder, count * dtype.itemsize), word) if folder else np.full(count, 0, word)
    )
    start = -memory.ctypes.data // dtype.itemsize % ALIGNMENT
    tensors = {}
    for name, shape in shapes.items():
        tensors[name] = torch.from_numpy(memory[start : start + shape.numel()]).view(dtype).view(shape)
        start += room[name]
    return tensors


def _mapped(folder: Path, size: int) -> mmap.mmap:
    """The file has no name, so it goes with the process, however that ends."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            if sys.platform == "linux":  # or a full disk would end the process with SIGBUS in mid-step
                os.posix_fallocate(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise PulseError(
            f"cannot keep {size:,} bytes of outer state in {folder} ({error.strerror}); make room there"
        ) from None


def mismatch(expected: Mapping[str, Tensor], given: Mapping[str, Tensor | TensorSpec]) -> str | None:
    """The first way in which `given` differs in names or shapes, if any."""
    for name in sorted(expected.keys() | given.keys()):
        if name not in given:
            return f"{name!r} is missing"
        if name not in expected:
            return f"{name!r} is not a tensor of the model"
        if given[name].shape != expected[name].shape:
            return f"{name!r} has shape {list(given[name].shape)}, not {list(expected[name].shape)}"
    return None
