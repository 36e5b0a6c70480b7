"""Making a patch."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
from blake3 import blake3

from pulse_kernels.pool import map_ordered
from pulse_swarm.sync.codec import encode_block
from pulse_swarm.sync.container import HEADER_SIZE, PatchInfo, inspect, pack_header, pack_length
from pulse_swarm.sync.hashing import block_hash, combine, require_digest
from pulse_swarm.sync.layout import Block, BlockSource, Bytes, Progress, require_same_layout
from pulse_swarm.sync.tensors import TensorSource, Weights, device_kernels, mirror_source


@dataclass(frozen=True)
class Patch:
    """A lossless patch from the weights whose digest is `base` to those whose digest is `result`."""

    data: bytes = field(repr=False)
    """All that a receiver needs."""
    base: bytes
    result: bytes
    changed: int
    """How many entries differ in their bits."""


def encode_blocks(
    old: BlockSource, new: BlockSource, hash_old: bool, progress: Progress | None
) -> Iterator[tuple[Block, tuple[bytes, int, bytes, bytes]]]:
    """For each block: its part of the patch, how many entries changed, its old hash (if `hash_old`) and its new."""
    require_same_layout(old.layout, new.layout)

    def encode(block: Block) -> tuple[bytes, int, bytes, bytes]:
        before, after = old.read(block), new.read(block)
        data, changed = encode_block(block.spec, before, after)
        new_hash = block_hash(after)  # second, since BLAKE3 is a quarter faster on what is in cache
        if progress:
            progress(block.size, new.layout.nbytes)
        old_hash = block_hash(before) if changed and hash_old else new_hash
        return pack_length(len(data)) + data, changed, old_hash, new_hash

    return zip(new.layout.blocks, map_ordered(encode, new.layout.blocks), strict=True)


def write_patch(
    file: BinaryIO,
    old: BlockSource,
    new: BlockSource,
    base_digest: bytes | None,
    progress: Progress | None = None,
) -> PatchInfo:
    """Write the patch into an empty, seekable file, holding only a few blocks at a time."""
    require_digest(base_digest)
    layout = new.layout
    file.write(bytes(HEADER_SIZE))
    body, size, total = blake3(), 0, 0
    old_hashes, new_hashes = [], []
    for _, (framed, changed, old_hash, new_hash) in encode_blocks(old, new, not base_digest, progress):
        file.write(framed)
        body.update(framed)
        size, total = size + len(framed), total + changed
        old_hashes.append(old_hash)
        new_hashes.append(new_hash)
    if size >= layout.nbytes:
        # Without the lengths, a patch exceeds the weights by its header at most.
        file.seek(HEADER_SIZE)
        body, size = blake3(), layout.nbytes
        for block in layout.blocks:
            raw = new.read(block).data
            file.write(raw)
            body.update(raw)
        file.truncate()
    base = base_digest or combine(layout, old_hashes)
    header = pack_header(layout, base, combine(layout, new_hashes), total, size, body.digest())
    file.seek(0)
    file.write(header)
    return inspect(header)


class _RebuiltSource:
    """`new`, rebuilt on the host from the mirror of `old` and a diff taken on the device."""

    def __init__(self, mirror: TensorSource, old: TensorSource, new: TensorSource) -> None:
        require_same_layout(old.layout, new.layout)
        self.layout = new.layout
        self._mirror, self._old, self._new = mirror, old, new

    def read(self, block: Block) -> Bytes:
        old, new = self._old.entries(block), self._new.entries(block)
        if old.device != new.device:
            return self._new.read(block)
        changes = device_kernels(old.device).diff(old, new)
        entries = self._mirror.read(block).view(changes.words.dtype).copy()
        entries[changes.positions] = changes.words
        return entries.view(np.uint8)


def diff(
    old: Weights, new: Weights, *, base_digest: bytes | None = None, mirror: Weights | None = None
) -> Patch:
    """The patch that turns `old` into `new`. The same tensors always give the same bytes.

    `base_digest`, if given, is taken on trust as `digest(old)`, which saves hashing `old`. So is
    `mirror`, a CPU copy of `old`: with it, only changed entries leave the device that holds the weights.
    """
    file = io.BytesIO()
    before, after = TensorSource(old), TensorSource(new)
    if mirror is None:
        info = write_patch(file, before, after, base_digest)
    else:
        host = mirror_source(mirror, before)
        info = write_patch(file, host, _RebuiltSource(host, before, after), base_digest)
    return Patch(file.getvalue(), info.base, info.result, info.changed)
