"""A batch of sequences being generated, which rows may join and leave between any two tokens."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from pulse_swarm.models.devices import is_out_of_memory, upload
from pulse_swarm.rl.row_cache import SPARE_COLUMNS, Prefill, PromptCache, RowCache
from pulse_swarm.rl.tree import PrefixTree, accepts, cache_name, logits_at, pack, short_context, tree_depth

# A tree's mask and attention grow with the square of its size.
_PREFILL_NODES = 1024
# The kinds of transformers' cache layers whose whole content a RowCache holds.
_KNOWN_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "DummyLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


class Decoder(Protocol):
    """Holds the rows' caches, which are valid only for the weights that made them."""

    def add(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Append a row for each prompt. Returns the new rows' next-token logits."""

    def keep(self, rows: Sequence[int]) -> None:
        """Drop every other row."""

    def step(self, tokens: Sequence[int]) -> Tensor:
        """Extend each row by one token. Returns every row's next-token logits."""


def make_decoder(model: PreTrainedModel) -> Decoder:
    """A decoder for any model and any length, to be called without gradients."""
    new = partial(_BatchDecoder if can_batch(model) else _RowDecoder, model)
    limit = short_context(model)
    return new() if limit == math.inf else _LongRopeDecoder(new, limit)


def can_batch(model: PreTrainedModel) -> bool:
    return _measured(model) is not None


def row_bytes(model: PreTrainedModel, tokens: int) -> int:
    """About the most memory that one row of so many tokens takes while it is sampled."""
    config = model.config.get_text_config()
    size = _measured(model) or _RowSize(
        2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize, 0
    )
    # A layer is copied now and then, and a recurrence works on copies of its state. Then come the logits,
    # their softmax and its running sum.
    return int(1.1 * size.token * (tokens + SPARE_COLUMNS) + 1.5 * size.state + 32 * config.vocab_size)


class _RowSize(NamedTuple):
    token: int
    state: int


_sizes: WeakKeyDictionary[PreTrainedModel, _RowSize | None] = WeakKeyDictionary()


def _measured(model: PreTrainedModel) -> _RowSize | None:
    """The bytes that the model caches for each token and each row, or None if a RowCache can't hold them."""
    if model not in _sizes:
        try:
            _sizes[model] = _measure(model)
        except Exception as error:  # a model may want a cache of its own, and say so in any way
            if is_out_of_memory(error):
                raise
            _sizes[model] = None
    return _sizes[model]


@torch.no_grad()
def _measure(model: PreTrainedModel) -> _RowSize | None:
    cache = PromptCache(model)
    if not {type(layer).__name__ for layer in cache.layers} <= _KNOWN_LAYERS:
        return None
    model.base_model(input_ids=upload([[1, 2]], model.device), use_cache=True, **{cache_name(model): cache})
    for index, layer in enumerate(cache.layers):
        # A layer that has cached nothing keeps its state somewhere else.
        stored = (index, 0) in cache.parts or any(getattr(layer, "has_previous_state", {}).values())
        if not stored and type(layer).__name__ != "DummyLayer":
            return None
    if cache.parts and not accepts(model, "position_ids"):
        return None
    keys = sum(part.nbytes for part in cache.parts.values())
    size = _RowSize(keys // 2, sum(held[key].nbytes for held, key in cache.states()))
    return size if any(size) else None


class TreeDecoder:
    """All rows in one growing prefix tree. It frees nothing and suits few tokens, but can carry gradients."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._tree, self._cache = model, PrefixTree([]), DynamicCache()
        self._ends: list[int] = []

    def add(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        ends = [self._tree.insert(prompt)[-1] for prompt in prompts]
        self._ends += ends
        return self._tree.run(self._model, ends, self._cache)

    def keep(self, rows: Sequence[int]) -> None:
        self._ends = [self._ends[row] for row in rows]

    def step(self, tokens: Sequence[int]) -> Tensor:
        self._ends = [self._tree.child(end, token) for end, token in zip(self._ends, tokens, strict=True)]
        return self._tree.run(self._model, self._ends, self._cache)


class _BatchDecoder:
    """Each distinct prompt is read once, in a prefix tree if the model allows, and copied to its rows."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._depth, self._cache_name = model, tree_depth(model), cache_name(model)
        self._cache = RowCache(model)
        self._slots: list[int] = []
        """Each row's place in the cache, where the last rows fill the gaps that others leave."""
        self._last_prefill: dict[tuple[int, ...], Prefill] = {}
        """The last prompt's cache, kept because the rows of its group may join one by one."""

    def add(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        keys, read = list(map(tuple, prompts)), dict(self._last_prefill)
        unread = list(set(keys) - read.keys())
        for group in pack(unread, _PREFILL_NODES, self._depth):
            tree, cache = PrefixTree([unread[i] for i in group]), PromptCache(self._model)
            ends = tree.run(self._model, [path[-1] for path in tree.paths], cache)
            for i, path, end in zip(group, tree.paths, ends, strict=True):
                read[unread[i]] = Prefill(cache, path, end)
        logits = torch.stack([read[key].logits for key in keys])
        self._cache.append([(read[key], len(list(copies))) for key, copies in groupby(keys)])
        self._slots += range(len(self._slots), len(self._slots) + len(keys))
        self._last_prefill = {keys[-1]: read[keys[-1]]}
        return logits

    def keep(self, rows: Sequence[int]) -> None:
        if list(rows) == list(range(len(self._slots))):
            return
        if not rows:
            self._cache, self._slots, self._last_prefill = RowCache(self._model), [], {}
            return
        slots = [self._slots[row] for row in rows]
        gaps = sorted(set(range(len(slots))) - set(slots))
        moves = dict(zip((slot for slot in slots if slot >= len(slots)), gaps, strict=True))
        self._cache.move(moves, len(slots))
        self._slots = [moves.get(slot, slot) for slot in slots]

    def step(self, tokens: Sequence[int]) -> Tensor:
        cache, device = self._cache, self._model.device
        by_slot = [token for _, token in sorted(zip(self._slots, tokens, strict=True))]
        ids, lengths, slots = upload([by_slot, cache.lengths, self._slots], device)
        inputs = {"input_ids": ids[:, None], self._cache_name: cache, "use_cache": True}
        if cache.parts:
            inputs["attention_mask"] = (
                torch.arange(cache.width + 1, device=device) >= cache.width - lengths[:, None]
            )
            inputs["position_ids"] = lengths[:, None]
        logits: Tensor = self._model(**inputs).logits[:, -1]
        cache.advance()
        return logits.index_select(0, slots).float()


class _RowDecoder:
    """For models whose caches can't be padded and joined: each row runs alone, on the model's own cache."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._rows: list[tuple[list[int], Any]] = []

    def add(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        read = {prompt: self._run(prompt, None) for prompt in set(map(tuple, prompts))}
        self._rows += [(list(prompt), copy.deepcopy(read[tuple(prompt)][1])) for prompt in prompts]
        return torch.cat([read[tuple(prompt)][0] for prompt in prompts])

    def keep(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]

    def step(self, tokens: Sequence[int]) -> Tensor:
        logits = []
        for token, (sequence, cache) in zip(tokens, self._rows, strict=True):
            sequence.append(token)
            # A model that returns no cache reads its whole sequence again.
            logits.append(self._run(sequence if cache is None else [token], cache)[0])
        return torch.cat(logits)

    def _run(self, tokens: Sequence[int], cache: Any) -> tuple[Tensor, Any]:
        ids, last = upload([tokens], self._model.device), upload([len(tokens) - 1], self._model.device)
        past = {} if cache is None else {cache_name(self._model): cache}
        return logits_at(self._model, last, input_ids=ids, use_cache=True, **past)


@dataclass(eq=False)
class _Sequence:
    tokens: list[int]


class _LongRopeDecoder:
    """One decoder for rows within `short_context`, and one for longer rows. A row that outgrows it is moved."""

    def __init__(self, new: Callable[[], Decoder], limit: float) -> None:
        self._limit = limit
        self._rows: list[_Sequence] = []
        self._lanes: dict[bool, tuple[Decoder, list[_Sequence]]] = {
            long: (new(), []) for long in (False, True)
        }

    def add(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        rows = [_Sequence(list(prompt)) for prompt in prompts]
        logits = self._join(rows)
        self._rows += rows
        return torch.stack([logits[row] for row in rows])

    def keep(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]
        self._leave()

    def step(self, tokens: Sequence[int]) -> Tensor:
        for row, token in zip(self._rows, tokens, strict=True):
            row.tokens.append(token)
        self._leave()
        logits: dict[_Sequence, Tensor] = {}
        for decoder, members in self._lanes.values():
            if members:
                logits.update(zip(members, decoder.step([row.tokens[-1] for row in members]), strict=True))
        logits |= self._join([row for row in self._rows if row not in logits])
        return torch.stack([logits[row] for row in self._rows])

    def _join(self, rows: Sequence[_Sequence]) -> dict[_Sequence, Tensor]:
        logits: dict[_Sequence, Tensor] = {}
        for long, (decoder, members) in self._lanes.items():
            if joining := self._of_lane(rows, long):
                logits.update(zip(joining, decoder.add([row.tokens for row in joining]), strict=True))
                members += joining
        return logits

    def _leave(self) -> None:
        for long, (decoder, members) in self._lanes.items():
            staying = set(self._of_lane(self._rows, long))
            decoder.keep([i for i, row in enumerate(members) if row in staying])
            members[:] = [row for row in members if row in staying]

    def _of_lane(self, rows: Sequence[_Sequence], long: bool) -> list[_Sequence]:
        return [row for row in rows if (len(row.tokens) > self._limit) == long]
