"""Applying patches to tensors in place, wholly or not at all."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice, product
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pulse_kernels.blocks import Buffer
from pulse_kernels.ranks import Ints
from pulse_swarm.sync.chain import PatchChain
from pulse_swarm.sync.container import is_made_for, read_header
from pulse_swarm.sync.errors import PatchError
from pulse_swarm.sync.layout import DTYPES, Block, Bytes, Layout
from pulse_swarm.sync.tensors import TensorSource, Weights, mirror_source

# A block, the changed entries counted from its start (None for all), and their new bits as integers.
_BlockChanges = tuple[Block, Ints | None, NDArray[Any]]


class PreparedPatch:
    """Verified changes, not yet written. They hold only while the weights stay as `prepare` saw them."""

    def __init__(
        self,
        base: bytes,
        result: bytes,
        writes: list[Callable[[], None]],
        changes: Sequence[_BlockChanges] = (),
    ) -> None:
        self.base = base
        self.result = result
        self._writes, self._changes = writes, changes

    def changes(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For each tensor that changes: its name, rising int64 indices into it when flattened, and new values.

        Both are new CPU tensors. Where much of a tensor changes, some of the values may equal the old ones.
        """
        ordered = sorted(self._changes, key=lambda change: (change[0].spec.name, change[0].start))
        for spec, blocks in groupby(ordered, key=lambda change: change[0].spec):
            indices, values = map(np.concatenate, zip(*(_rising(*block) for block in blocks), strict=True))
            yield spec.name, torch.from_numpy(indices), torch.from_numpy(values).view(DTYPES[spec.dtype])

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


def _rising(block: Block, entries: Ints | None, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    indices = np.arange(len(values), dtype=np.int64) if entries is None else entries.astype(np.int64)
    if (indices[1:] <= indices[:-1]).any():  # a chain lists each patch's entries in turn
        indices, firsts = np.unique(indices, return_index=True)
        values = values[firsts]
    return indices + block.start // block.spec.itemsize, values


def _unsaved_names(source: TensorSource, patch: Buffer, label: str) -> set[str]:
    """The names of tied tensors that the patch leaves out.

    A state dict lists a tied tensor under each of its names, and a checkpoint stores it under only one. A patch
    holds a hash of its names and not the names, so each way of choosing is tried against that hash.
    """
    groups: dict[str, list[str]] = {}
    for first, other in source.tied():
        groups.setdefault(first, [first]).append(other)
    info, tied = read_header(patch, label), {name for group in groups.values() for name in group}
    if info.tensors < len(source.layout.specs):
        for saved in islice(product(*groups.values()), 256):
            unsaved = tied.difference(saved)
            if is_made_for(info, Layout(spec for spec in source.layout.specs if spec.name not in unsaved)):
                return unsaved
    return set()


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
    if patches and (unsaved := _unsaved_names(targets[0], patches[0], labels[0])):
        # The caller's digest may cover the names that are dropped here. The result's is verified all the same.
        saved = [{name: each[name] for name in each.keys() - unsaved} for each in (weights, mirror or {})]
        return prepare(saved[0], patches, mirror=saved[1] or None)
    chain = PatchChain(targets[-1], patches, labels)
    tied = [pair for target in targets for pair in target.tied()]

    changes: list[_BlockChanges] = []

    def plan(block: Block, result: Bytes, changed: Ints | None) -> list[Callable[[], None]]:
        if changed is not None and not len(changed):
            return []
        entries = result.view(f"i{block.spec.itemsize}")
        # A list of changes must not take more memory than the block.
        if changed is None or len(changed) * (changed.itemsize + entries.itemsize) > block.size:
            changed, values = None, entries.copy()
        else:
            values = entries.take(changed)
        changes.append((block, changed, values))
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
