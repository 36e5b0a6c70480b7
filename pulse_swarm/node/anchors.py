"""An anchor: a sealed version's weights, for a peer that has none of the patches before it."""

from collections.abc import Callable

from pulse_swarm import sync
from pulse_swarm.protocol.spec import Ref, RunSpec
from pulse_swarm.storage.payloads import Store
from pulse_swarm.sync.checkpoint import write_safetensors


def store_anchor(store: Store, spec: RunSpec, base: Callable[[], sync.Weights], weights: sync.Weights) -> Ref:
    """Every peer writes the same bytes: in a dithered run a patch from the base model, else a safetensors file."""
    if spec.is_dithered:
        patch = sync.diff(base(), weights, base_digest=spec.model.digest)
        return store.add(lambda file: file.write(patch.data))[0]
    return store.add(lambda file: write_safetensors(file, weights))[0]
