"""Decoding patches or an anchor into changes to BF16 weights, and verifying them before any weight is written."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulse_kernels.changes import find_changes
from pulse_kernels.gate import Sparse
from pulse_kernels.pool import map_all
from pulse_kernels.ranks import Ints, Words
from pulse_swarm.sync import PatchError
from pulse_swarm.sync.chain import PatchChain
from pulse_swarm.sync.checkpoint import map_patch
from pulse_swarm.sync.hashing import block_hash, combine
from pulse_swarm.sync.layout import Block, BlockSource, Bytes
from pulse_swarm.sync.shards import FileSource


def as_floats(words: Words) -> NDArray[np.float32]:
    return (words.astype(np.uint32) << 16).view(np.float32)


class BlockUpdate(NamedTuple):
    """A block's new BF16 words at `positions`, or all of its words if that is None."""

    positions: Ints | None
    words: Words
    moved: Sparse | None = (
        None  # see `movement`; it is worked out ahead only for a single patch, to save memory
    )

    def movement(self, base: Words) -> Sparse:
        """How far each of these weights moves from `base`, which must not have been written yet."""
        if self.moved is not None:
            return self.moved
        old = base if self.positions is None else base.take(self.positions)
        return Sparse(self.positions, as_floats(self.words) - as_floats(old))

    def write(self, base: Words) -> None:
        base[slice(None) if self.positions is None else self.positions] = self.words


def from_patches(base: BlockSource, held: bytes, patches: Sequence[Path], digest: bytes) -> list[BlockUpdate]:
    """The change to each block of `base`, whose digest is `held`. Raises PatchError unless it leads to `digest`."""
    if not patches and held == digest:
        return [BlockUpdate(np.empty(0, np.int32), np.empty(0, np.uint16))] * len(base.layout.blocks)
    chain = PatchChain(base, [map_patch(path) for path in patches], [str(path) for path in patches])
    _require_digest(chain.result, digest, "the patches lead to")

    def visit(block: Block, new: Bytes, changed: Ints | None) -> BlockUpdate:
        old = base.read(block)
        if len(patches) > 1:  # `changed` may then list an entry more than once
            return _change(old, new, None)
        update = _change(old, new, changed)
        return update._replace(moved=update.movement(old.view(np.uint16)))

    return [change for _, change in chain.replay(held, visit)]


def from_anchor(base: BlockSource, anchor: Path, digest: bytes) -> list[BlockUpdate]:
    with FileSource(anchor) as source:
        if source.layout.specs != base.layout.specs:
            raise PatchError(f"{anchor} does not hold this model's BF16 weights; fetch the anchor again")

        def visit(block: Block) -> tuple[bytes, BlockUpdate]:
            new = source.read(block)
            return block_hash(new), _change(base.read(block), new, None)

        visited = map_all(visit, base.layout.blocks)
    _require_digest(combine(base.layout, (hashed for hashed, _ in visited)), digest, f"{anchor} has")
    return [change for _, change in visited]


def _change(old: Bytes, new: Bytes, positions: Ints | None) -> BlockUpdate:
    words = new.view(np.uint16)
    if positions is None:
        positions = find_changes(old.view(np.uint16), words)[0]
    # A list of changes must not take more memory than the block.
    if 3 * len(positions) > len(words):
        return BlockUpdate(None, words.copy())
    return BlockUpdate(positions, words.take(positions))


def _require_digest(actual: bytes, expected: bytes, what: str) -> None:
    if actual != expected:
        raise PatchError(
            f"{what} digest {actual.hex()[:12]}, but the round has {expected.hex()[:12]}; fetch that round again"
        )
