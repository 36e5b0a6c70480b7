"""Decoding and verifying a chain of patches against weights that are only read."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from pulse_kernels.blocks import Buffer
from pulse_kernels.pool import map_all, scratch
from pulse_kernels.ranks import Ints
from pulse_swarm.sync.codec import apply_block
from pulse_swarm.sync.container import read_whole, split_blocks
from pulse_swarm.sync.errors import PatchError
from pulse_swarm.sync.hashing import block_hash, combine, require_digest, source_digest
from pulse_swarm.sync.layout import Block, BlockSource, Bytes

Output = TypeVar("Output")

_NOTHING: Ints = np.empty(0, np.int32)


class _UndecodableError(Exception):
    """Either the base is wrong or the patch is malformed; only the base's digest can tell which."""


def _short(digest: bytes) -> str:
    return digest.hex()[:12]


class PatchChain:
    """Patches whose checksums match, which fit the source's layout, and which follow one another."""

    def __init__(self, source: BlockSource, patches: Sequence[Buffer], labels: Sequence[str]) -> None:
        if not patches:
            raise PatchError("there is no patch to apply; give at least one")
        self._source, self._labels = source, labels
        self._infos = [read_whole(patch, label) for patch, label in zip(patches, labels, strict=True)]
        self._parts = [
            split_blocks(patch, info, source.layout, label)
            for patch, info, label in zip(patches, self._infos, labels, strict=True)
        ]
        for i in range(1, len(patches)):
            if self._infos[i].base != self._infos[i - 1].result:
                raise PatchError(
                    f"the chain is out of order or has a gap: {labels[i - 1]} leads to "
                    f"{_short(self._infos[i - 1].result)}, but {labels[i]} starts from "
                    f"{_short(self._infos[i].base)}; give every patch, oldest first"
                )
        self.base, self.result = self._infos[0].base, self._infos[-1].result

    def _require_base(self, actual: bytes) -> None:
        if actual == self.base:
            return
        remedy = "use the weights that it was made from"
        for info, label in zip(self._infos, self._labels, strict=True):
            if info.result == actual:
                remedy = f"{label} is already applied, so give only later patches"
        raise PatchError(
            f"wrong base: {self._labels[0]} starts from {_short(self.base)}, "
            f"but the weights are {_short(actual)}; {remedy}"
        )

    def _decode(self, index: int, block: Block) -> tuple[Bytes, Ints | None]:
        result, target = self._source.read(block), scratch("result", block.size, np.uint8)
        changed: Ints | None = _NOTHING
        for parts, label in zip(self._parts, self._labels, strict=True):
            if not len(parts[index]):
                continue
            try:
                entries, result = apply_block(block.spec, result, parts[index], target), target
            except ValueError as error:
                raise _UndecodableError(f"{label} is malformed at {block.spec.name!r}: {error}") from None
            if changed is None or entries is None or len(changed) + len(entries) > block.size:
                changed = None
            else:
                changed = np.concatenate([changed, entries])
        return result, changed

    def replay(
        self, base_digest: bytes | None, visit: Callable[[Block, Bytes, Ints | None], Output]
    ) -> list[tuple[bytes, Output]]:
        """Compute the result block by block, and raise unless it has the digest that the chain names.

        `visit` runs on the pool with each block, its new bytes (valid only during the call) and the
        entries that may have changed (None for all). Return each block's hash and what `visit` gave.
        """
        require_digest(base_digest)
        layout = self._source.layout
        # Changes are relative, so the right result proves the right base. A raw block overwrites its base unseen.
        if base_digest is None and any(
            len(part) == block.size
            for parts in self._parts
            for part, block in zip(parts, layout.blocks, strict=True)
        ):
            base_digest = source_digest(self._source)
        if base_digest is not None:
            self._require_base(base_digest)

        def work(item: tuple[int, Block]) -> tuple[bytes, Output]:
            result, changed = self._decode(*item)
            return block_hash(result), visit(item[1], result, changed)

        try:
            outputs = map_all(work, enumerate(layout.blocks))
            if combine(layout, (hashed for hashed, _ in outputs)) == self.result:
                return outputs
            fault = f"{self._labels[-1]} does not lead to the digest that it names"
        except _UndecodableError as error:
            fault = str(error)
        self._require_base(source_digest(self._source))
        raise PatchError(f"{fault}; make the patch again")
