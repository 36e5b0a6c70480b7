"""Reading and writing the bytes of tensors in memory, whatever their device and strides."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from pulse_kernels.changes import scatter
from pulse_kernels.ranks import Ints
from pulse_swarm.sync.errors import PatchError
from pulse_swarm.sync.layout import DTYPES, Block, Bytes, Layout, TensorSpec

if TYPE_CHECKING:
    from pulse_kernels.backend import Backend

Weights = Mapping[str, torch.Tensor]
_Description = tuple[str, str, tuple[int, ...]]

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _describe(name: str, tensor: torch.Tensor) -> _Description:
    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        raise PatchError(f"{name!r} holds {type(tensor).__name__}; pass a mapping from names to tensors")
    if tensor.dtype not in _DTYPE_NAMES:
        raise PatchError(f"tensor {name!r} has the unsupported dtype {tensor.dtype}; view it as integers")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or hasattr(tensor, "placements"):
        raise PatchError(f"tensor {name!r} is sparse, sharded or has no data; pass whole, dense tensors")
    return name, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)


@functools.lru_cache(maxsize=8)
def _layout(*tensors: _Description) -> Layout:
    """A model is patched again and again, and while its layout is worked out the other threads idle."""
    return Layout(itertools.starmap(TensorSpec, tensors))


def _entry_range(block: Block) -> slice:
    return slice(block.start // block.spec.itemsize, (block.start + block.size) // block.spec.itemsize)


def _flat_array(bits: torch.Tensor) -> NDArray[Any] | None:
    """A flat view, if the entries are evenly spaced in host memory, as the high halves of FP32 are."""
    try:
        return bits.view(-1).numpy() if bits.is_cpu else None
    except RuntimeError:
        return None


def device_kernels(device: torch.device) -> "Backend":
    from pulse_kernels import backend

    return backend.REFERENCE if device.type == "cpu" else backend.check(device)


def synchronize(weights: Weights) -> None:
    """Wait for all work on the GPUs that hold the weights."""
    for device in {tensor.device for tensor in weights.values() if tensor.is_cuda}:
        torch.cuda.synchronize(device)


class TensorSource:
    """A state dict as blocks of bytes."""

    def __init__(self, weights: Weights) -> None:
        if not isinstance(weights, Mapping):
            raise PatchError(f"got {type(weights).__name__} for weights; pass a state dict")
        tensors = dict(weights)
        self.layout = _layout(*itertools.starmap(_describe, tensors.items()))
        # Copies of floats may alter NaNs, and copies of integers cannot.
        self._bits = {name: t.detach().view(_INTEGERS[t.itemsize]) for name, t in tensors.items()}
        self._arrays = {name: _flat_array(bits) for name, bits in self._bits.items()}
        # The pool's threads do not share the caller's CUDA stream, so its work must have finished.
        synchronize(self._bits)

    def entries(self, block: Block) -> torch.Tensor:
        """The block's entries as flat, contiguous integers on their own device, only to be read."""
        bits, span = self._bits[block.spec.name], _entry_range(block)
        if bits.is_contiguous():
            return bits.view(-1)[span]
        # Only the rows that the block touches are copied.
        row = block.spec.entries // len(bits)
        rows = bits[span.start // row : -(-span.stop // row)].contiguous()
        return rows.view(-1)[span.start % row :][: span.stop - span.start]

    def read(self, block: Block) -> Bytes:
        array = self._arrays[block.spec.name]
        entries = self.entries(block).cpu().numpy() if array is None else array[_entry_range(block)]
        return np.ascontiguousarray(entries).view(np.uint8)

    def tied(self) -> list[tuple[str, str]]:
        """Pairs of names for one tensor. Raises if writing in place could go wrong in another way."""
        pairs, spans = [], []
        owners: dict[object, str] = {}
        for name, bits in self._bits.items():
            if not bits.numel():
                continue
            if any(size > 1 and not stride for size, stride in zip(bits.shape, bits.stride(), strict=True)):
                raise PatchError(f"tensor {name!r} is expanded and cannot be written in place; clone it")
            view = (bits.device, bits.data_ptr(), bits.dtype, bits.shape, bits.stride())
            if owners.setdefault(view, name) != name:
                pairs.append((owners[view], name))
            elif bits.is_contiguous():
                spans.append((str(bits.device), bits.data_ptr(), bits.nbytes, name))
        for (device, start, size, name), after in itertools.pairwise(sorted(spans)):
            if after[0] == device and after[1] < start + size:
                raise PatchError(f"tensors {name!r} and {after[3]!r} overlap in memory; clone one of them")
        return pairs

    def writer(self, block: Block, changed: Ints | None, values: NDArray[Any]) -> Callable[[], None]:
        """A function that stores the integers `values` at the block's `changed` entries (None for all).

        It may be called twice. What can be slow or fail, such as loading a kernel, happens now instead.
        """
        bits, array, span = self._bits[block.spec.name], self._arrays[block.spec.name], _entry_range(block)
        if array is not None:
            target = array[span]
            if changed is None:
                return lambda: np.copyto(target, values)
            if block.spec.itemsize != 2:
                return lambda: target.__setitem__(changed, values)
            words, new_words = target.view(np.uint16), values.view(np.uint16)
            scatter(words, changed[:0], new_words[:0])
            return lambda: scatter(words, changed, new_words)
        if bits.is_contiguous() and changed is not None:
            kernels, entries = device_kernels(bits.device), self.entries(block)
            return torch.inference_mode()(lambda: kernels.scatter(entries, changed, values))

        @torch.inference_mode()
        def write() -> None:
            if bits.is_contiguous():
                self.entries(block).copy_(torch.from_numpy(values))
                return
            places = torch.arange(len(values), device="cpu") if changed is None else torch.from_numpy(changed)
            index = torch.unravel_index(places.to(bits.device).long() + span.start, bits.shape)
            bits[index] = torch.from_numpy(values).to(bits.device)

        return write


def mirror_source(mirror: Weights, weights: TensorSource) -> TensorSource:
    """A host copy of weights that are on a GPU. Coding and hashing read it, so only changes cross the bus."""
    source = TensorSource(mirror)
    if source.layout.specs != weights.layout.specs or not all(tensor.is_cpu for tensor in mirror.values()):
        raise PatchError("the mirror does not match the weights; give a CPU copy of each of their tensors")
    return source
