"""Our copy, in host memory, of the weights that vLLM should hold, and the files in which they reach it."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from pulse_peers.inference.vllm.worker import COUNTS, INDICES, VALUES, Part
from pulse_swarm.node.held_weights import HeldVersion
from pulse_swarm.sync import PreparedPatch, Weights
from pulse_swarm.sync.checkpoint import write_safetensors

Export = Callable[[Path, Weights, HeldVersion], None]
"""Writes a Hugging Face folder that does not exist yet."""

_PART_ENTRIES = 1 << 24  # which vLLM hashes in about the time of a token


class HostCopy:
    def __init__(self, weights: Weights, version: HeldVersion, export: Export, scratch: Path) -> None:
        self.weights, self.version = weights, version
        self.folder, self.changes = scratch / "model", scratch / "changes.safetensors"
        self._export, self._scratch = export, scratch

    def write_folder(self) -> None:
        """File by file, since a running vLLM may read the tokenizer at any time."""
        staged = self._scratch / "next"
        shutil.rmtree(staged, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._export(staged, self.weights, self.version)
        for path in staged.iterdir():
            path.replace(self.folder / path.name)

    def write_changes(self, patch: PreparedPatch | None) -> None:
        """Write what a patch has changed in the copy. A tensor goes whole if that is smaller, or with no patch.

        The other tensors' entries are joined, since opening a tensor takes vLLM longer than writing its changes.
        """
        tensors, counts = {} if patch else dict(self.weights), dict.fromkeys(self.weights, 0)
        index_type = torch.int32 if max(t.numel() for t in self.weights.values()) < 2**31 else torch.int64
        sparse = {}
        for name, indices, values in patch.changes() if patch else ():
            if len(indices) * index_type.itemsize + values.nbytes < self.weights[name].nbytes:
                sparse[name], counts[name] = (indices.to(index_type), values), len(indices)
            else:
                tensors[name] = self.weights[name]
        if joined := [sparse[name] for name in self.weights if name in sparse]:
            tensors[INDICES], tensors[VALUES] = map(torch.cat, zip(*joined, strict=True))
            tensors[COUNTS] = torch.tensor(list(counts.values()))
        with self.changes.open("wb") as file:
            write_safetensors(file, tensors)

    def parts(self) -> Iterator[list[Part]]:
        """All rows of all tensors, in groups of about the same size."""
        group, size = list[Part](), 0
        for name, tensor in self.weights.items():
            step = max(1, _PART_ENTRIES // tensor[0].numel())
            for start in range(0, len(tensor), step):
                group.append((name, start, start + step))
                size += tensor[start : start + step].numel()
                if size >= _PART_ENTRIES // 2:
                    yield group
                    group, size = [], 0
        if group:
            yield group

    def remove(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
