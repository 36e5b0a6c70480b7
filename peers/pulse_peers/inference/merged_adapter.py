"""Serving a run that trains a LoRA adapter: each version is merged into the frozen model, for any engine."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from pulse_swarm import sync
from pulse_swarm.models import adapters
from pulse_swarm.node.base_model import BaseModel
from pulse_swarm.node.held_weights import HeldVersion, Holder, read_anchor, require_digest
from pulse_swarm.sync.checkpoint import map_patch, write_safetensors


class MergedAdapter:
    """Holds the adapter. The engine gets the same rounds, under the digests of the merged weights."""

    def __init__(self, adapter: BaseModel, adapted: BaseModel, engine: Holder) -> None:
        self._settings, self._adapted, self._engine = adapters.read_settings(adapter.folder), adapted, engine
        first = adapter.weights()
        self._switch(first, HeldVersion(0, sync.digest(first)))

    @property
    def round(self) -> int:
        return self._version.round

    @property
    def digest(self) -> bytes:
        return self._version.digest

    def apply(self, patches: Sequence[Path], round: int, digest: bytes) -> None:
        weights = {name: tensor.clone() for name, tensor in self._weights.items()}
        sync.apply(weights, [map_patch(path) for path in patches])
        self._switch(weights, HeldVersion(round, digest))

    def replace(self, anchor: Path, round: int, digest: bytes) -> None:
        self._switch(read_anchor(anchor, self._weights), HeldVersion(round, digest))

    def _switch(self, weights: Mapping[str, Tensor], version: HeldVersion) -> None:
        require_digest(sync.digest(weights), version, "the adapter's weights")
        merged = adapters.merged_model(weights, self._adapted.weights(), self._settings)
        digest, path = sync.digest(merged), self._adapted.cache / "merged.safetensors"
        path.parent.mkdir(exist_ok=True)
        try:
            path.unlink(missing_ok=True)  # an engine may still map the last one
            with path.open("wb") as file:
                write_safetensors(file, merged)
            del merged
            self._engine.replace(path, version.round, digest)
        finally:
            path.unlink(missing_ok=True)
        self._weights, self._version = weights, version
