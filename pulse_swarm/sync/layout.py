"""Names, dtypes and shapes of a model's tensors, and how they are cut into blocks."""

import functools
import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray

from pulse_kernels.blocks import BF16_SHIFT, BLOCK
from pulse_swarm.sync.errors import PatchError

Bytes = NDArray[np.uint8]
# Called, from any thread, with the bytes of weights just done and the bytes in all.
Progress = Callable[[int, int], None]

# By their names in safetensors files, which digests use too.
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
}
_MANTISSA_BITS = {"F16": 10, "F8_E4M3": 3, "F8_E4M3FNUZ": 3, "F8_E5M2": 2, "F8_E5M2FNUZ": 2}
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @functools.cached_property
    def entries(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @functools.cached_property
    def nbytes(self) -> int:
        return self.entries * self.itemsize

    @functools.cached_property
    def shift(self) -> int:
        """How far right a word's low 15 bits shift to leave its exponent."""
        return _MANTISSA_BITS.get(self.dtype, BF16_SHIFT)


class Block(NamedTuple):
    """Bytes `start` to `start + size` of a tensor in row-major order."""

    spec: TensorSpec
    start: int
    size: int


def blocks_of(spec: TensorSpec) -> list[Block]:
    step, nbytes = BLOCK * min(spec.itemsize, 2), spec.nbytes
    return [Block(spec, start, min(step, nbytes - start)) for start in range(0, nbytes, step)]


class Layout:
    """All tensors in the order of their names."""

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = sorted(specs, key=lambda spec: spec.name)
        self.blocks = [block for spec in self.specs for block in blocks_of(spec)]
        self.entries = sum(spec.entries for spec in self.specs)
        self.nbytes = sum(block.size for block in self.blocks)

    @functools.cached_property
    def hash(self) -> bytes:
        hasher = blake3()
        for spec in self.specs:
            for text in (spec.name.encode(), spec.dtype.encode()):
                hasher.update(struct.pack("<Q", len(text)) + text)
            hasher.update(struct.pack(f"<{1 + len(spec.shape)}Q", len(spec.shape), *spec.shape))
        return hasher.digest()

    def wrapper_advice(self) -> str | None:
        """What to do about a name that a training wrapper has altered, if there is one."""
        for spec in self.specs:
            for prefix in _WRAPPER_PREFIXES:
                if f".{prefix}" in f".{spec.name}":
                    return f"unwrap the model, or remove {prefix!r} from names such as {spec.name!r}"
        return None


class BlockSource(Protocol):
    """Weights that several threads can read block by block."""

    layout: Layout

    def read(self, block: Block) -> Bytes:
        """The block's bytes, which the caller must not change."""


def _resaving_advice(olds: set[str], news: set[str]) -> str | None:
    """For a hub file against its own fine-tune, which transformers has saved in another form."""
    advice = "load the base model with transformers, save it once with save_pretrained, and use that copy"
    for side, longer, shorter in (("new", news, olds), ("old", olds, news)):
        for name in sorted(longer - shorter):
            prefix, _, rest = name.partition(".")
            if rest in shorter and rest not in longer:
                return f"the {side} names have the prefix '{prefix}.'; {advice}"
    return f"transformers drops tensors that it does not use, so {advice}" if news < olds else None


def require_same_layout(old: Layout, new: Layout) -> None:
    if old.specs == new.specs:
        return
    olds, news = ({spec.name: spec for spec in layout.specs} for layout in (old, new))
    remedy = "a patch needs the same names, shapes and dtypes on both sides"
    if strays := sorted(olds.keys() ^ news.keys()):
        side = "old" if strays[0] in olds else "new"
        more = f" ({len(strays)} names are on one side only)" if len(strays) > 1 else ""
        remedy = (
            old.wrapper_advice() or new.wrapper_advice() or _resaving_advice(set(olds), set(news)) or remedy
        )
        raise PatchError(f"tensor {strays[0]!r} is only in the {side} weights{more}; {remedy}")
    before, after = next(pair for pair in zip(old.specs, new.specs, strict=True) if pair[0] != pair[1])
    raise PatchError(
        f"tensor {before.name!r} is {before.dtype} {list(before.shape)} in the old weights "
        f"but {after.dtype} {list(after.shape)} in the new; {remedy}"
    )
