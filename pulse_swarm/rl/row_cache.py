"""A model's cache for a batch that rows join and leave: attention's keys and values, and recurrent states."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from pulse_swarm.models.devices import upload

# Keys and values are written in place. They are copied once in so many tokens, when the spare columns run out.
SPARE_COLUMNS = 32

# A layer's index, and 0 for its keys or 1 for its values.
Part = tuple[int, int]


class PromptCache(DynamicCache):
    """Takes one forward pass. It keeps every key, even outside a sliding window, so that all layers align."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(config=model.config)
        for layer in self.layers:
            if hasattr(layer, "cumulative_length_linear"):  # or the layer waits for the GPU to move it there
                layer.cumulative_length_linear = upload(0, model.device)
        self.parts: dict[Part, Tensor] = {}
        self.width = 0
        """The tokens that precede the next forward pass."""

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._store((layer_idx, 0), key_states), self._store((layer_idx, 1), value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.width

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.width + query_length, 0

    def states(self) -> Iterator[tuple[dict[int, Tensor], int]]:
        """Where the layers hold their convolutions' and recurrences' states. Each has a row for a sequence."""
        for layer in self.layers:
            for held in getattr(layer, "conv_states", {}), getattr(layer, "recurrent_states", {}):
                yield from ((held, key) for key, state in held.items() if state is not None)

    def _store(self, part: Part, new: Tensor) -> Tensor:
        self.parts[part] = new.contiguous()
        return self.parts[part]


class Prefill(NamedTuple):
    """A prompt after its forward pass: its tokens' positions in `cache`, and the next token's logits."""

    cache: PromptCache
    places: Sequence[int]
    logits: Tensor


class RowCache(PromptCache):
    """Rows are padded on the left, so each token adds a column, and the model's own masks and windows hold."""

    # Otherwise transformers waits for the device at each token, to see whether it can do without a mask.
    is_compileable = True

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.lengths: list[int] = []
        # Each part has its own, so that all stay whole when memory runs out halfway through them.
        self._ends: dict[Part, int] = {}

    def append(self, prefills: Sequence[tuple[Prefill, int]]) -> None:
        """Add so many rows of each prompt. After an error the rows are as they were."""
        lengths = [len(prefill.places) for prefill, copies in prefills for _ in range(copies)]
        try:
            self._append_keys(prefills, len(lengths), max(self.width, *lengths))
            self._append_states(prefills)
            self.lengths += lengths
        finally:
            self._trim()

    def move(self, moves: dict[int, int], rows: int) -> None:
        """Copy rows to the places that `moves` gives them, and keep the first `rows`."""
        tensors = [*self.parts.values(), *(held[key] for held, key in self.states())]
        if moves:
            sources, targets = upload([list(moves), list(moves.values())], tensors[0].device)
            for tensor in tensors:
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))
        for source, target in moves.items():
            self.lengths[target] = self.lengths[source]
        del self.lengths[rows:]
        self._trim()

    def advance(self) -> None:
        """Count the token that a forward pass has added."""
        self.lengths, self.width = [length + 1 for length in self.lengths], self.width + 1

    def _store(self, part: Part, new: Tensor) -> Tensor:
        rows = len(self.lengths)
        if self._ends[part] == self.parts[part].shape[2]:
            self._resize(part, rows, self.width)
        held, end = self.parts[part], self._ends[part]
        held[:rows, :, end : end + 1] = new
        self._ends[part] = end + 1
        return held[:rows, :, end - self.width : end + 1]

    def _append_keys(self, prefills: Sequence[tuple[Prefill, int]], count: int, width: int) -> None:
        row, first = len(self.lengths), prefills[0][0]
        for part, example in first.cache.parts.items():
            if part not in self.parts:
                self.parts[part], self._ends[part] = example[:0, :, :0], 0
            if len(self.parts[part]) < row + count or self._ends[part] < width:
                self._resize(part, row + count, width)
        widest = max(self._ends.values(), default=width)
        for prefill, copies in prefills:
            # Padding repeats the first token, which the mask hides. What lay there before might be NaN.
            places = upload([0] * (widest - len(prefill.places)) + list(prefill.places), first.logits.device)
            for part, source in prefill.cache.parts.items():
                end = self._ends[part]
                self.parts[part][row : row + copies, :, :end] = source.index_select(2, places[-end:])
            row += copies

    def _append_states(self, prefills: Sequence[tuple[Prefill, int]]) -> None:
        if not self.lengths:
            self.layers = copy.deepcopy(prefills[0][0].cache.layers)
        new = [
            [held[key].expand(copies, *held[key].shape[1:]) for held, key in prefill.cache.states()]
            for prefill, copies in prefills
        ]
        for (held, key), *states in zip(self.states(), *new, strict=True):
            held[key] = torch.cat([held[key][: len(self.lengths)], *states])

    def _resize(self, part: Part, rows: int, width: int) -> None:
        old, end, kept = self.parts[part], self._ends[part], len(self.lengths)
        new = old.new_zeros(rows, old.shape[1], width + SPARE_COLUMNS, old.shape[3])
        new[:kept, :, width - self.width : width] = old[:kept, :, end - self.width : end]
        self.parts[part], self._ends[part] = new, width

    def _trim(self) -> None:
        self.width = max(self.lengths, default=0)
        for held, key in self.states():
            held[key] = held[key][: len(self.lengths)]
