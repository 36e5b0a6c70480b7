"""An anchor: a sealed version's weights, for a peer that has none of the patches before it."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pulse_swarm import sync
from pulse_swarm.protocol.spec import Ref, RunSpec
from pulse_swarm.storage.catch_up import CatchUpPlan
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.sync.checkpoint import apply_to_checkpoint, map_patch, write_safetensors
from pulse_swarm.sync.diffing import write_patch
from pulse_swarm.sync.shards import FileSource
from pulse_swarm.sync.tensors import TensorSource


def store_anchor(store: Store, spec: RunSpec, base: Callable[[], sync.Weights], weights: sync.Weights) -> Ref:
    """Every peer writes the same bytes: in a dithered run a patch from the base model, else a safetensors file."""
    if spec.is_dithered:
        patch = sync.diff(base(), weights, base_digest=spec.model.digest)
        return store.add(lambda file: file.write(patch.data))[0]
    return store.add(lambda file: write_safetensors(file, weights))[0]


@contextmanager
def built(store: Store, home: Home, base: Callable[[], sync.Weights], plan: CatchUpPlan) -> Iterator[Path]:
    """The plan's result as one file. For the compute thread, since a home has one scratch folder."""
    scratch = home.path / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        path = store.path(plan.whole) if plan.whole else scratch / "base.safetensors"
        if not plan.whole:
            with path.open("wb") as file:
                write_safetensors(file, base())
        if plan.patches:
            apply_to_checkpoint(path, list(map(store.path, plan.patches)), scratch / "result.safetensors")
            path = scratch / "result.safetensors"
        yield path
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def store_as_patch(
    store: Store, home: Home, base: Callable[[], sync.Weights], plan: CatchUpPlan, digest: bytes
) -> Ref:
    """The plan's result as one patch from the base model. Raises PatchError unless that has `digest`."""
    if not all(map(store.verify, plan.payloads)):
        raise sync.PatchError("a payload that leads to it is damaged or gone")
    with built(store, home, base, plan) as path, FileSource(path) as weights:
        ref, _ = store.add(lambda file: write_patch(file, TensorSource(base()), weights, None))
    if sync.inspect(map_patch(store.path(ref))).result != digest:
        raise sync.PatchError("its patches do not lead to its sealed digest")
    return ref
