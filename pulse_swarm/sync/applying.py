"""Applying patches to tensors in place, wholly or not at all."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from torch import Tensor

from pulse_kernels.blocks import Buffer
from pulse_kernels.ranks import Ints
from pulse_swarm.sync.chain import PatchChain
from pulse_swarm.sync.changes import BlockChanges, by_tensor
from pulse_swarm.sync.errors import PatchError
from pulse_swarm.sync.layout import Block, Bytes
from pulse_swarm.sync.mirror import mirror_source
from pulse_swarm.sync.tensors import TensorSource, Weights


class PreparedPatch:
    """Verified changes, not yet written. They hold only while the weights stay as `prepare` saw them."""

    def __init__(
        self,
        base: bytes,
        result: bytes,
        writes: list[Callable[[], None]],
        changes: Sequence[BlockChanges] = (),
    ) -> None:
        self.base = base
        self.result = result
        self._writes, self._changes = writes, changes

    def changes(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For each tensor that changes: its name, rising int64 indices into it when flattened, and new values.

        Both are new CPU tensors. Where much of a tensor changes, some of the values may equal the old ones.
        """
        return by_tensor(self._changes)

    def apply(self) -> bytes:
        """Write the changes into the weights and return their new digest. A second call writes nothing."""
        writes, self._writes = self._writes, []
        try:
            for write in writes:
                write()
        except BaseException:
            # Ctrl-C must not leave half a version, and a write can safely be repeated.
            for write in writes:
                write()
            raise
        return self.result


def prepare(
    weights: Weights,
    patch: Buffer | Sequence[Buffer],
    *,
    base_digest: bytes | None = None,
    mirror: Weights | None = None,
) -> PreparedPatch:
    """Decode a patch, or a list of consecutive patches, and verify the result's digest.

    The weights are only read, so a model can go on serving until `PreparedPatch.apply`. With
    `base_digest`, the weights' known digest, a wrong base is refused before any decoding. `mirror`, a
    CPU copy of weights on a GPU, is read in their place and patched along with them.
    """
    patches = list(patch) if isinstance(patch, list | tuple) else [cast(Buffer, patch)]
    labels = [f"patch {i + 1}" for i in range(len(patches))] if len(patches) > 1 else ["the patch"]
    targets = [TensorSource(weights)]
    if mirror is not None:
        targets.append(mirror_source(mirror, targets[0]))
    chain = PatchChain(targets[-1], patches, labels)
    tied = [pair for target in targets for pair in target.tied()]

    changes: list[BlockChanges] = []

    def plan(block: Block, result: Bytes, changed: Ints | None) -> list[Callable[[], None]]:
        if changed is not None and not len(changed):
            return []
        entries = result.view(f"i{block.spec.itemsize}")
        # A list of changes must not take more memory than the block.
        if changed is None or len(changed) * (changed.itemsize + entries.itemsize) > block.size:
            changed, values = None, entries.copy()
        else:
            values = entries.take(changed)
        changes.append(BlockChanges(block, changed, values))
        return [target.writer(block, changed, values) for target in targets]

    outputs = chain.replay(base_digest, plan)
    hashes = defaultdict(list)
    for block, (hashed, _) in zip(targets[0].layout.blocks, outputs, strict=True):
        hashes[block.spec.name].append(hashed)
    for first, second in tied:
        if hashes[first] != hashes[second]:
            raise PatchError(f"{first!r} and {second!r} are tied here but differ after the patch; untie them")
    writes = [write for _, writes in outputs for write in writes]
    return PreparedPatch(chain.base, chain.result, writes, changes)


def apply(
    weights: Weights,
    patch: Buffer | Sequence[Buffer],
    *,
    base_digest: bytes | None = None,
    mirror: Weights | None = None,
) -> bytes:
    """Apply a patch, or a list of consecutive patches, in place, and return the weights' new digest.

    After a PatchError the weights are as they were. The options are those of `prepare`.
    """
    return prepare(weights, patch, base_digest=base_digest, mirror=mirror).apply()
