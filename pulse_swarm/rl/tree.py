"""Running many sequences as one prefix tree, so that a shared prefix is computed once.

The tree's nodes form a single row. Each attends to its ancestors only and takes its depth as its position,
so logits and gradients equal those of the separate sequences.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from pulse_swarm.models.devices import upload

_ROOT = -1
# Unless a mask's rows start at such multiples, CUDA's attention keeps a padded copy of it for each layer.
_MASK_ALIGNMENT = 16


class PrefixTree:
    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self._tokens: list[int] = []
        self._parents: list[int] = []
        self._depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._computed = 0
        self.paths = [self.insert(sequence) for sequence in sequences]
        """For each sequence, the node of each of its tokens."""

    def __len__(self) -> int:
        return len(self._tokens)

    def insert(self, sequence: Sequence[int]) -> list[int]:
        return list(accumulate(sequence, self.child, initial=_ROOT))[1:]

    def child(self, parent: int, token: int) -> int:
        """The node that continues `parent` with `token`, to be computed by the next run."""
        node = self._children.setdefault((parent, token), len(self))
        if node == len(self):
            self._tokens.append(token)
            self._parents.append(parent)
            self._depths.append(0 if parent == _ROOT else self._depths[parent] + 1)
        return node

    def run(self, model: PreTrainedModel, nodes: Sequence[int], cache: DynamicCache | None = None) -> Tensor:
        """Compute the nodes added since the last run, and return the FP32 logits that follow `nodes`.

        `cache` carries earlier runs. Branches need a model that `tree_depth` allows.
        """
        start, device = self._computed, model.device
        inputs: dict[str, Any] = {"input_ids": upload([self._tokens[start:]], device)}
        if self._depths[-1] + 1 < len(self):
            inputs["position_ids"] = upload([self._depths[start:]], device)
            hidden = np.pad(~self._ancestry()[start:], ((0, 0), (0, -len(self) % _MASK_ALIGNMENT)))
            mask = upload(hidden, device).to(model.dtype).mul_(torch.finfo(model.dtype).min)
            inputs["attention_mask"] = mask[None, None, :, : len(self)]
        if cache is not None:
            inputs[cache_name(model)] = cache
        self._computed = len(self)
        self._children.clear()
        distinct, rows = (
            upload(part, device) for part in np.unique(np.subtract(nodes, start), return_inverse=True)
        )
        return logits_at(model, distinct, use_cache=cache is not None, **inputs)[0][rows]

    def _ancestry(self) -> NDArray[np.bool_]:
        sees = np.eye(len(self), dtype=np.bool_)
        for node, parent in enumerate(self._parents):
            if parent != _ROOT:
                sees[node] |= sees[parent]
        return sees


def logits_at(model: PreTrainedModel, positions: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
    """Run one row. Returns FP32 logits at `positions` only, and the model's cache."""
    if accepts(model, "logits_to_keep"):
        output = model(**inputs, logits_to_keep=positions)
        logits = output.logits[0]
    else:
        output = model(**inputs)
        logits = output.logits[0, positions]
    return logits.float(), output.get(cache_name(model))


def tree_depth(model: PreTrainedModel) -> float:
    """The longest sequence that may share a tree with others.

    It is 0 where a mask and positions do not decide what a token sees (state-space layers, ALiBi), and
    the window for sliding attention, since our mask replaces the model's own.
    """
    if not (model.is_backend_compatible() and accepts(model, "position_ids")):
        return 0
    layers = DynamicCache(config=model.config).layers
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
        return 0
    return min([short_context(model), *(getattr(layer, "sliding_window", math.inf) for layer in layers)])


def short_context(model: PreTrainedModel) -> float:
    """With longrope, one sequence longer than this changes the rotary frequencies of a whole forward pass.

    A token's probability is that of a pass over its own prefix alone, so short and long ones are kept apart.
    """
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(kind for kind in rope.values() if isinstance(kind, dict))]
    limits = [
        kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"
    ]
    return float(min(limits, default=math.inf))


def cache_name(model: PreTrainedModel) -> str:
    """The name of the model's cache argument, which differs between families and versions of transformers."""
    names = ("cache", "past_key_values", "cache_params")
    return next((name for name in names if accepts(model, name) or accepts(model.base_model, name)), "cache")


def pack(sequences: Sequence[Sequence[int]], max_nodes: int, max_depth: float) -> Iterator[list[int]]:
    """Group the sequences' indices into trees of at most `max_nodes`. A longer sequence gets its own."""
    group: list[int] = []
    nodes = 0
    # In sorted order a sequence shares its longest prefix with the one before it.
    for index in sorted(range(len(sequences)), key=lambda i: list(sequences[i])):
        sequence = sequences[index]
        if group:
            previous = sequences[group[-1]]
            added = len(sequence) - _shared_length(previous, sequence)
            if not added or (nodes + added <= max_nodes and max(len(previous), len(sequence)) <= max_depth):
                group.append(index)
                nodes += added
                continue
            yield group
        group, nodes = [index], len(sequence)
    if group:
        yield group


def _shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def accepts(model: torch.nn.Module, argument: str) -> bool:
    return argument in _arguments(type(model).forward)


@functools.cache
def _arguments(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
