"""How much differs between two checkpoints, and what a patch between them would weigh."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from pulse_kernels.pool import map_ordered
from pulse_swarm.sync.codec import encode_block
from pulse_swarm.sync.container import HEADER_SIZE, pack_length
from pulse_swarm.sync.layout import DTYPES, Block, BlockSource, Bytes, Layout, Progress, require_same_layout
from pulse_swarm.sync.shards import FileSource


@dataclass
class ChangeCount:
    entries: int
    weight_bytes: int
    changed: int = 0
    patch_bytes: int = 0


class _RoundedSource:
    """A source whose FP16, FP32 and FP64 tensors read as a BF16 forward pass would see them."""

    def __init__(self, source: BlockSource) -> None:
        self._source = source
        self._wide = {spec.name: spec for spec in source.layout.specs if spec.dtype in ("F16", "F32", "F64")}
        self.layout = Layout(
            replace(spec, dtype="BF16") if spec.name in self._wide else spec for spec in source.layout.specs
        )

    def read(self, block: Block) -> Bytes:
        if not (spec := self._wide.get(block.spec.name)):
            return self._source.read(block)
        scale = spec.itemsize // 2
        data = torch.from_numpy(self._source.read(Block(spec, block.start * scale, block.size * scale)))
        return data.view(DTYPES[spec.dtype]).bfloat16().view(torch.int16).numpy().view(np.uint8)


def measure(
    old: Path, new: Path, as_bf16: bool = False, progress: Progress | None = None
) -> tuple[ChangeCount, dict[str, ChangeCount]]:
    """The change overall, whose `patch_bytes` is exactly a patch file's size, and by tensor."""
    with FileSource(old) as old_file, FileSource(new) as new_file:
        before, after = (_RoundedSource(file) if as_bf16 else file for file in (old_file, new_file))
        require_same_layout(before.layout, after.layout)
        layout = after.layout
        tensors = {spec.name: ChangeCount(spec.entries, spec.nbytes) for spec in layout.specs}

        def encode(block: Block) -> tuple[bytes, int]:
            return encode_block(block.spec, before.read(block), after.read(block))

        results = map_ordered(encode, layout.blocks)
        for block, (data, changed) in zip(layout.blocks, results, strict=True):
            tensors[block.spec.name].changed += changed
            tensors[block.spec.name].patch_bytes += len(pack_length(len(data))) + len(data)
            if progress:
                progress(block.size, layout.nbytes)
    body = min(sum(tensor.patch_bytes for tensor in tensors.values()), layout.nbytes)
    changed = sum(tensor.changed for tensor in tensors.values())
    return ChangeCount(layout.entries, layout.nbytes, changed, HEADER_SIZE + body), tensors
