"""Finding a checkpoint's safetensors files, and where each tensor lies in them.

The safetensors library neither tells a tensor's offset nor reads part of a flattened tensor, and
streaming block by block needs both.
"""

import json
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from pulse_swarm.sync.errors import PatchError
from pulse_swarm.sync.layout import DTYPES, Block, Bytes, Layout, TensorSpec

# The format's own limit.
_MAX_HEADER = 100_000_000
_AGAIN = "download or save it again"


@dataclass(frozen=True)
class Shard:
    path: Path
    header: bytes
    """The file's bytes up to its first tensor."""
    offsets: dict[TensorSpec, int]


def _parse_entry(path: Path, name: str, entry: Any) -> tuple[TensorSpec, int]:
    dtype, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if dtype not in DTYPES:
        raise PatchError(f"tensor {name!r} in {path} has the unsupported dtype {dtype!r}; save it as U8")
    if not all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, stop)):
        raise ValueError("a size is not a whole number")
    spec = TensorSpec(name.encode().decode(), dtype, shape)
    if stop - start != spec.nbytes:
        raise ValueError("a shape and its offsets disagree")
    return spec, start


def read_shard(path: Path) -> Shard:
    with open(path, "rb") as file:
        size, prefix = os.fstat(file.fileno()).st_size, file.read(9)
        length = int.from_bytes(prefix[:8], "little")
        if prefix[8:] != b"{" or not 2 <= length <= _MAX_HEADER:
            raise PatchError(f"{path} is not a safetensors file; give one, or a folder that holds them")
        if 8 + length > size:
            raise PatchError(f"{path} is truncated within its header; {_AGAIN}")
        header = prefix + file.read(length - 1)
    try:
        table = json.loads(header[8:])
        entries = [_parse_entry(path, name, entry) for name, entry in table.items() if name != "__metadata__"]
        end = 0
        for spec, start in sorted(entries, key=lambda entry: (entry[1], entry[0].nbytes)):
            if start != end:
                raise ValueError("tensors overlap or leave a hole")
            end += spec.nbytes
    except (ValueError, TypeError, KeyError, RecursionError):
        raise PatchError(f"{path} has a damaged safetensors header; {_AGAIN}") from None
    if len(header) + end != size:
        fault = "is truncated" if size < len(header) + end else "has trailing bytes"
        raise PatchError(f"{path} {fault}: {size:,} bytes, not {len(header) + end:,}; {_AGAIN}")
    return Shard(path, header, {spec: len(header) + start for spec, start in entries})


def _indexed_files(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not names or any(Path(name).name != name for name in names):
            raise ValueError("a shard lies outside the folder")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise PatchError(f"{index} is not a valid index of shards; {_AGAIN}") from None
    for name in names:
        if not (index.parent / name).is_file():
            raise PatchError(f"{index.parent} lacks the shard {name!r}; {_AGAIN}")
    return [index.parent / name for name in names]


def _weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise PatchError(f"{path} is not a file or folder; give a safetensors file or a model's folder")
    # The first two are what `from_pretrained` looks for, in its order.
    for pattern in ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json"):
        if len(found := list(path.glob(pattern))) == 1:
            return _indexed_files(found[0]) if found[0].suffix == ".json" else found
    found = list(path.glob("*.safetensors"))
    if not found:
        raise PatchError(f"{path} holds no safetensors file; save the model there with save_pretrained")
    if len(found) > 1:
        raise PatchError(f"{path} holds several safetensors files and no index; name the file to use")
    return found


def read_shards(path: Path) -> list[Shard]:
    shards = [read_shard(file) for file in _weight_files(path)]
    owners: dict[str, Path] = {}
    for shard in shards:
        for spec in shard.offsets:
            if owners.setdefault(spec.name, shard.path) != shard.path:
                raise PatchError(f"{spec.name!r} is in both {owners[spec.name]} and {shard.path}; {_AGAIN}")
    return shards


def as_bf16(spec: TensorSpec) -> TensorSpec:
    return replace(spec, dtype="BF16") if spec.dtype in ("F16", "F32", "F64") else spec


class FileSource:
    """A checkpoint as blocks of bytes, each read from disk when asked for. Use it in a `with`.

    With `bf16`, its FP16, FP32 and FP64 tensors are rounded to BF16 as they are read.
    """

    def __init__(self, path: Path, bf16: bool = False) -> None:
        self.shards = read_shards(path)
        self.layout = Layout(
            as_bf16(spec) if bf16 else spec for shard in self.shards for spec in shard.offsets
        )
        self._places: dict[str, tuple[TensorSpec, Path, int, int]] = {}
        with ExitStack() as files:
            for shard in self.shards:
                descriptor = files.enter_context(open(shard.path, "rb", buffering=0)).fileno()
                self._places |= {s.name: (s, shard.path, descriptor, at) for s, at in shard.offsets.items()}
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def read(self, block: Block) -> Bytes:
        stored, path, descriptor, offset = self._places[block.spec.name]
        scale = stored.itemsize // block.spec.itemsize
        data, done = np.empty(block.size * scale, np.uint8), 0
        while done < len(data):
            count = os.preadv(descriptor, [data[done:].data], offset + block.start * scale + done)
            if not count:
                raise PatchError(f"{path} shrank while it was read; try again once it is fully written")
            done += count
        if stored.dtype == block.spec.dtype:
            return data
        return torch.from_numpy(data).view(DTYPES[stored.dtype]).bfloat16().view(torch.uint8).numpy()
