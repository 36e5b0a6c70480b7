"""Where each of a run's parameters lies in its base checkpoint.

A run names its weights as transformers holds them in memory, which is not always as they are stored: loading
renames tensors, joins a layer's experts into one, and drops a vision tower. How it does so changes between its
versions. With this map a peer goes either way without transformers.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import BaseModel, NonNegativeInt, ValidationError
from torch import Tensor

from pulse_swarm.errors import PulseError

Tensors = Mapping[str, Tensor]
Shape = tuple[NonNegativeInt, ...]

_KEY_ENTRIES = 4  # stored tensors are looked up by their first entries


class UnmappableError(PulseError):
    """Loading does more to this checkpoint than rename and join tensors."""

    @classmethod
    def at(cls, name: str) -> Self:
        return cls(
            f"transformers rearranges the entries of {name} as it loads this model, so trained weights could not "
            "be exported in the checkpoint's form. Choose another model."
        )


class StoredTensors(BaseModel):
    shape: Shape
    parts: dict[str, Shape]
    """The stored tensors whose entries, one tensor after another, are the parameter's."""


class CheckpointMap(BaseModel):
    version: Literal[1] = 1
    parameters: dict[str, StoredTensors]
    copies: dict[str, str]
    """Stored tensors that repeat another, as a tied head does that was saved too."""

    @classmethod
    def trace(cls, stored: Tensors, base: Tensors) -> Self:
        """Find the base model's parameters in its checkpoint: by name if all are there, and else by their bits."""
        if all(name in stored and stored[name].shape == tensor.shape for name, tensor in base.items()):
            parts = {name: [name] for name in base}
        else:
            finder = _Finder(stored)
            parts = {name: finder.take(name, tensor) for name, tensor in base.items()}
        parameters = {
            name: StoredTensors(
                shape=tuple(base[name].shape), parts={p: tuple(stored[p].shape) for p in found}
            )
            for name, found in parts.items()
        }
        used = {part for found in parts.values() for part in found}
        return cls(parameters=parameters, copies=_copies(stored, used))

    @classmethod
    def read(cls, path: Path, stored: Tensors) -> Self:
        try:
            read = cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise PulseError(f"Can't read {path}. Upgrade pulse-swarm, or tell the run's owner.") from None
        if not read._fits(stored):
            raise PulseError(f"{path} does not describe the model beside it. Tell the run's owner.")
        return read

    def _fits(self, stored: Tensors) -> bool:
        sources = self.parameters.values()
        parts = [part for source in sources for part in source.parts.items()]
        shapes = dict(parts)
        repeated = [(copy, shapes.get(original)) for copy, original in self.copies.items()]
        return (
            len(shapes) == len(parts)  # or a small checkpoint could stand for any amount of memory
            and all(name in stored and stored[name].shape == shape for name, shape in parts + repeated)
            and all(s.parts and sum(map(math.prod, s.parts.values())) == math.prod(s.shape) for s in sources)
        )

    def is_identity(self, stored: Tensors) -> bool:
        """Whether the run's weights are, as they stand, the tensors of an export."""
        return (
            stored.keys() == self.parameters.keys()
            and all(source.parts == {name: source.shape} for name, source in self.parameters.items())
            and not self._kept_wide(stored)
        )

    def is_stored_whole(self, name: str, stored: Tensors) -> bool:
        """Whether `parameter` gives a view of the checkpoint, and so takes no memory."""
        first, *others = self.parameters[name].parts
        return not others and stored[first].dtype == torch.bfloat16

    def parameter(self, name: str, stored: Tensors) -> Tensor:
        source = self.parameters[name]
        parts = [stored[part].reshape(-1).bfloat16() for part in source.parts]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(source.shape)

    def views(self, weights: Tensors) -> dict[str, Tensor]:
        """The run's weights under the checkpoint's names, with no copy made."""
        views = {}
        for name, source in self.parameters.items():
            pieces = weights[name].view(-1).split([math.prod(shape) for shape in source.parts.values()])
            for (part, shape), piece in zip(source.parts.items(), pieces, strict=True):
                views[part] = piece.view(shape)
        return views | {copy: views[original] for copy, original in self.copies.items()}

    def checkpoint(self, weights: Tensors, stored: Tensors) -> dict[str, Tensor]:
        """Every stored tensor, with the run's values where the run has any."""
        trained = self.views(weights)
        for name in self._kept_wide(stored):
            # An entry that training has not moved keeps its low bits. It still rounds to the run's.
            unmoved = _bits(stored[name]) == _bits(trained[name])
            trained[name] = stored[name].where(unmoved.view(stored[name].shape), trained[name].float())
        return {**stored, **trained}

    def _kept_wide(self, stored: Tensors) -> list[str]:
        """The few FP32 tensors of a BF16 checkpoint. One that has no BF16 at all is exported in BF16."""
        dtypes = {part: stored[part].dtype for source in self.parameters.values() for part in source.parts}
        mixed = torch.bfloat16 in dtypes.values()
        return [name for name, dtype in dtypes.items() if mixed and dtype == torch.float32]


def same_bits(first: Tensor, second: Tensor) -> bool:
    """In BF16, as a run holds them."""
    return first.shape == second.shape and torch.equal(_bits(first), _bits(second))


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).bfloat16().view(torch.int16)


def _copies(stored: Tensors, used: set[str]) -> dict[str, str]:
    def tables(names: set[str]) -> list[str]:
        return sorted(n for n in names if stored[n].ndim == 2 and re.search("head|embed|wte", n))

    originals = tables(used)
    return {
        name: original
        for name in tables(stored.keys() - used)
        for original in originals
        if same_bits(stored[name], stored[original])
    }


class _Finder:
    """Hands out each stored tensor once."""

    def __init__(self, stored: Tensors) -> None:
        self._stored = stored
        self._starting: dict[tuple[int, ...], list[str]] = defaultdict(list)
        # In the order of their numbers, which is the order in which experts are joined.
        for name in sorted(stored, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)):
            if stored[name].is_floating_point():
                self._starting[self._key(name)].append(name)

    def _key(self, name: str) -> tuple[int, ...]:
        return tuple(_bits(self._stored[name].reshape(-1)[:_KEY_ENTRIES]).tolist())

    def take(self, name: str, parameter: Tensor) -> list[str]:
        rest, parts = _bits(parameter), []
        while len(rest):
            parts.append(self._next_part(name, rest))
            self._starting[self._key(parts[-1])].remove(parts[-1])
            rest = rest[self._stored[parts[-1]].numel() :]
        return parts

    def _next_part(self, name: str, rest: Tensor) -> str:
        start = tuple(rest[:_KEY_ENTRIES].tolist())
        candidates = [part for length in range(len(start), 0, -1) for part in self._starting[start[:length]]]
        # Some tensors are alike, as untrained norms are. Then the name decides.
        candidates.sort(key=lambda part: -SequenceMatcher(None, name.split("."), part.split(".")).ratio())
        for part in candidates:
            if torch.equal(_bits(self._stored[part]), rest[: self._stored[part].numel()]):
                return part
        raise UnmappableError.at(name)
