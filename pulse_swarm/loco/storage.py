"""Outer state on disk: safetensors files that name their kind and version."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.loco.layout import mismatch
from pulse_swarm.sync.checkpoint import write_safetensors
from pulse_swarm.sync.layout import DTYPES, blocks_of
from pulse_swarm.sync.shards import FileSource

VERSION = "1"


def save(tensors: Mapping[str, Tensor], file: BinaryIO, kind: str, **notes: str) -> None:
    write_safetensors(file, tensors, {"kind": f"pulse-swarm {kind}", "version": VERSION, **notes})


class Saved:
    """An open file that `save` wrote. Its methods raise ValueError where it is not what the caller expects."""

    def __init__(self, source: FileSource, notes: dict[str, Any]) -> None:
        self.source, self.notes = source, notes
        self.specs = {spec.name: spec for spec in source.layout.specs}

    def require(self, targets: Mapping[str, Tensor]) -> None:
        """The tensors that have not been taken must be just these."""
        if problem := mismatch(targets, self.specs):
            raise ValueError(problem)
        for name, target in targets.items():
            if DTYPES[self.specs[name].dtype] != target.dtype:
                raise ValueError(f"its tensors are not {'FP32' if target.itemsize == 4 else 'BF16'}")

    def take(self, name: str, dtype: torch.dtype) -> Tensor | None:
        """Read a flat tensor of any length, if it is there."""
        if (spec := self.specs.get(name)) is None:
            return None
        if DTYPES[spec.dtype] != dtype or len(spec.shape) != 1:
            raise ValueError(f"{name!r} has the wrong type or shape")
        self.read_into({name: (tensor := torch.empty(spec.shape, dtype=dtype, device="cpu"))})
        del self.specs[name]
        return tensor

    def read_into(self, targets: Mapping[str, Tensor]) -> None:
        # In blocks: Linux refuses a private mapping of a file that is larger than the machine's memory.
        for name, tensor in targets.items():
            for block in blocks_of(self.specs[name]):
                target = tensor.view(-1).view(torch.uint8)[block.start : block.start + block.size]
                target.copy_(torch.from_numpy(self.source.read(block)))


@contextmanager
def opened(path: Path, kind: str) -> Iterator[Saved]:
    """Open a saved file. A ValueError within the block refuses it."""

    def refuse(problem: object) -> PulseError:
        return PulseError(f"{path} is no {kind} of this run ({problem}): delete it")

    try:
        source = FileSource(path)
    except OSError as error:
        raise refuse(error) from error
    with source:
        notes = json.loads(source.shards[0].header[8:]).get("__metadata__")
        if not isinstance(notes, dict) or notes.get("kind") != f"pulse-swarm {kind}":
            raise refuse("it is another kind of file")
        if notes.get("version") != VERSION:
            raise PulseError(f"{path} has an unknown {kind} format version: upgrade pulse-swarm")
        try:
            yield Saved(source, notes)
        except ValueError as error:
            raise refuse(error) from None


def restore(targets: Mapping[str, Tensor], path: Path, kind: str) -> None:
    """Copy a saved file into `targets`, or raise and change none of them."""
    with opened(path, kind) as saved:
        saved.require(targets)
        saved.read_into(targets)
