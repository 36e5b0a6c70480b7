"""Checkpoints on disk: safetensors files and Hugging Face folders, sharded or not."""

import json
import mmap
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch

from pulse_kernels.blocks import Buffer
from pulse_swarm.disk import atomic_file, atomic_path
from pulse_swarm.sync.chain import PatchChain
from pulse_swarm.sync.container import HEADER_SIZE, PatchInfo
from pulse_swarm.sync.diffing import encode_blocks, write_patch
from pulse_swarm.sync.errors import PatchError
from pulse_swarm.sync.layout import DTYPES, Block, Bytes, Progress, TensorSpec, blocks_of
from pulse_swarm.sync.shards import FileSource, as_bf16, read_shards
from pulse_swarm.sync.tensors import TensorSource, Weights

# Copied into a patched folder, these would hold the old weights.
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack"}


def read_checkpoint(path: Path | str) -> dict[str, torch.Tensor]:
    """Map a checkpoint's tensors, in the order of their names. Writes to them never reach the files."""
    weights = {}
    for shard in read_shards(Path(path)):
        with open(shard.path, "rb") as file:
            mapped = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        for spec, offset in shard.offsets.items():
            data = mapped[offset : offset + spec.nbytes]
            aligned = data.clone() if offset % spec.itemsize else data
            weights[spec.name] = aligned.view(DTYPES[spec.dtype]).view(spec.shape)
    return dict(sorted(weights.items()))


def _header(
    specs: Iterable[TensorSpec], metadata: dict[str, str] | None
) -> tuple[bytes, dict[TensorSpec, int]]:
    """The start of a safetensors file, and each tensor's offset in that file, in order."""
    # The widest dtypes go first, which aligns every tensor.
    specs, starts = sorted(specs, key=lambda spec: -spec.itemsize), {}
    table: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))} if metadata else {}
    end = 0
    for spec in specs:
        table[spec.name] = {
            "dtype": spec.dtype,
            "shape": spec.shape,
            "data_offsets": [end, end + spec.nbytes],
        }
        starts[spec], end = end, end + spec.nbytes
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, {s: 8 + len(header) + at for s, at in starts.items()}


def write_safetensors(file: BinaryIO, weights: Weights, metadata: dict[str, str] | None = None) -> None:
    """Stream the weights to `file`. The same tensors and metadata always give the same bytes."""
    source = TensorSource(weights)
    header, offsets = _header(source.layout.specs, metadata)
    file.write(header)
    for spec in offsets:
        for block in blocks_of(spec):
            file.write(source.read(block).data)


def map_patch(path: Path) -> Buffer:
    """A patch file's bytes, which the system can drop from memory when it needs to."""
    if not path.is_file():
        raise PatchError(f"{path} is not a file; give a patch made by `pulse-swarm patch diff`")
    with open(path, "rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return b""
        # Python's mappings each keep a descriptor, and a long chain would use them all up. Torch's keep none.
        mapped = torch.from_file(f"/dev/fd/{file.fileno()}", False, size, dtype=torch.uint8, device="cpu")
        return mapped.numpy().data.toreadonly()


def _require_output(out: Path, inputs: Sequence[Path], folder: bool) -> None:
    if not out.absolute().parent.is_dir():
        raise PatchError(f"the folder {out.parent} does not exist; create it, or choose another output")
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise PatchError(f"the output {out} is also an input; choose another name")
    if folder and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise PatchError(f"{out} exists and is not an empty folder; remove it, or choose another name")
    if not folder and out.exists() and not out.is_file():
        raise PatchError(f"{out} exists and is not a regular file; give the name of a file to write")


def diff_checkpoints(
    old: Path, new: Path, out: Path, progress: Progress | None = None, bf16: bool = False
) -> PatchInfo:
    """Write the patch between two checkpoints to `out`, streaming from disk."""
    with FileSource(old, bf16) as before, FileSource(new, bf16) as after:
        _require_output(out, [shard.path for shard in before.shards + after.shards], folder=False)
        with atomic_file(out) as file:
            return write_patch(file, before, after, None, progress)


@dataclass
class ChangeCount:
    entries: int
    weight_bytes: int
    changed: int = 0
    patch_bytes: int = 0


def count_changes(
    old: Path, new: Path, progress: Progress | None = None, bf16: bool = False
) -> tuple[ChangeCount, dict[str, ChangeCount]]:
    """How much differs between two checkpoints, overall and by tensor, and the exact size of their patch."""
    with FileSource(old, bf16) as before, FileSource(new, bf16) as after:
        layout = after.layout
        tensors = {spec.name: ChangeCount(spec.entries, spec.nbytes) for spec in layout.specs}
        for block, (framed, changed, *_) in encode_blocks(before, after, False, progress):
            tensors[block.spec.name].changed += changed
            tensors[block.spec.name].patch_bytes += len(framed)
    body = min(sum(tensor.patch_bytes for tensor in tensors.values()), layout.nbytes)
    changed = sum(tensor.changed for tensor in tensors.values())
    return ChangeCount(layout.entries, layout.nbytes, changed, HEADER_SIZE + body), tensors


def _companions(folder: Path) -> list[Path]:
    """The config, tokenizer and such, relative to the folder: all but weights and hidden files."""
    files = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    return [
        file
        for file in files
        if file.suffix not in _WEIGHT_SUFFIXES
        and not file.name.endswith((".bin.index.json", ".onnx_data"))
        and not any(part.startswith(".") for part in file.parts)
    ]


def apply_to_checkpoint(
    base: Path, patches: Sequence[Path], out: Path, progress: Progress | None = None, bf16: bool = False
) -> bytes:
    """Write `base` with the patches applied to `out`, streaming from disk, and return its digest.

    A file gives a file, and a folder a folder with the same shards and companion files. `out` appears
    only once it is whole and verified.
    """
    with FileSource(base, bf16) as source, ExitStack() as stack:
        chain = PatchChain(source, [map_patch(path) for path in patches], [str(path) for path in patches])
        _require_output(out, [base, *patches], folder=base.is_dir())
        targets = [out]
        if base.is_dir():
            companions = _companions(base)
            folder = stack.enter_context(atomic_path(out.resolve()))
            folder.mkdir()
            for name in companions:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with open(base / name, "rb") as original, atomic_file(folder / name) as copy:
                    shutil.copyfileobj(original, copy)
            targets = [folder / shard.path.name for shard in source.shards]
        places: dict[str, tuple[int, int]] = {}
        for shard, target in zip(source.shards, targets, strict=True):
            file = stack.enter_context(atomic_file(target))
            rounded = bf16 and _header(map(as_bf16, shard.offsets), {"format": "pt"})
            header, offsets = rounded or (shard.header, shard.offsets)
            file.write(header)
            file.flush()
            places |= {spec.name: (file.fileno(), offset) for spec, offset in offsets.items()}

        def write(block: Block, result: Bytes, _: object) -> None:
            descriptor, offset = places[block.spec.name]
            done = 0
            while done < block.size:
                done += os.pwrite(descriptor, result[done:].data, offset + block.start + done)
            if progress:
                progress(block.size, source.layout.nbytes)

        chain.replay(None, write)
    return chain.result
