"""Storing a whole version of the weights as one payload, for peers that have none of the patches before it.

That is an anchor. Kept versions and rollbacks use one too.
"""

import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pulse_swarm import sync
from pulse_swarm.net.interfaces import PayloadAccess
from pulse_swarm.node.base_model import BaseModel
from pulse_swarm.node.process import housekeeping
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.catch_up import CatchUpPlan, digest_at
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.sync.checkpoint import apply_to_checkpoint, map_patch, write_safetensors
from pulse_swarm.sync.diffing import write_patch
from pulse_swarm.sync.shards import FileSource
from pulse_swarm.sync.tensors import TensorSource


@contextmanager
def built(store: Store, home: Home, base: Callable[[], sync.Weights], plan: CatchUpPlan) -> Iterator[Path]:
    """The plan's result as one file. For a `Worker`'s thread, each of which has one scratch folder in a home."""
    scratch = home.path / "scratch" / threading.current_thread().name
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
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


async def store_version(swarm: PayloadAccess, base: BaseModel, plan: CatchUpPlan, round: int) -> Ref:
    """Store a sealed round as one patch from the base model, using a plan whose payloads are on disk.

    Every peer writes the same bytes. Raises PatchError if they are damaged, or do not lead to the round's digest.
    """
    store, digest = swarm.store, digest_at(swarm.history, round)

    def write() -> Ref:
        if not all(map(store.verify, plan.payloads)):
            raise sync.PatchError("a payload that leads to it is damaged or gone")
        with built(store, swarm.home, base.weights, plan) as path, FileSource(path) as weights:
            ref, _ = store.add(lambda file: write_patch(file, TensorSource(base.weights()), weights, None))
        if sync.inspect(map_patch(store.path(ref))).result != digest:
            raise sync.PatchError("its patches do not lead to its sealed digest")
        return ref

    return await housekeeping(write)
