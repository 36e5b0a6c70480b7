"""Sampling completions to learn from."""

import functools
import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pulse_swarm.models.devices import free_gpu_memory, is_out_of_memory, upload
from pulse_swarm.rl.decoder import Decoder, make_decoder, row_bytes
from pulse_swarm.tasks.task import Completion, Example

CPU_SAMPLING_BYTES = 1 << 30
GPU_SAMPLING_SHARE = 0.9  # of the free GPU memory; the rest is for the forward pass over new prompts


@dataclass
class Rollout:
    prompt: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    """What the model sampled, with the end token of each turn that reached one."""
    logprobs: list[float] = field(default_factory=list)
    """Of each token, under the policy that sampled it, at the sampling temperature."""
    given: dict[int, list[int]] = field(default_factory=dict)
    """Tools' results, by the index in `tokens` that they stand before. The model reads them, and learns none."""
    completion: Completion | None = None
    """Of an episode, whose tokens alone do not say what happened."""
    session: object = None
    """Holding it keeps the episode's environment from being used again."""

    def sequence(self) -> list[int]:
        """All that the model has read and written, in order."""
        sequence, start = list(self.prompt), 0
        for index, given in self.given.items():
            sequence += self.tokens[start:index] + given
            start = index
        return sequence + self.tokens[start:]

    def positions(self) -> list[int]:
        """The index in `sequence()` of each of `tokens`."""
        steps = (1 + len(self.given.get(index, ())) for index in range(len(self.tokens)))
        return list(accumulate(steps, initial=len(self.prompt) - 1))[1:]


class Group(NamedTuple):
    example: Example
    rollouts: Sequence[Rollout]


def draw(probabilities: Tensor, generator: torch.Generator, count: int = 1) -> Tensor:
    """Draw `count` indices from each row by inverse CDF. torch.multinomial needs a random number per entry."""
    totals = probabilities.cumsum(-1, dtype=torch.float64)
    uniform = torch.rand(len(totals), count, generator=generator, dtype=torch.float64)
    return torch.searchsorted(totals, upload(1 - uniform, totals.device) * totals[:, -1:])


def sample(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | Sequence[int],
    end_tokens: Collection[int],
    temperature: float,
    generator: torch.Generator,
    slots: Callable[[int], float] = lambda _: math.inf,
    on_ended: Callable[[int], None] = lambda _: None,
) -> tuple[list[Rollout], Tensor]:
    """Sample one completion for each prompt, greedily at temperature 0. NaN logits raise FloatingPointError.

    `slots(length)` is how many rows fit in the batch beside a prompt of that length. As rows end, waiting
    prompts take their places, and `on_ended` is told how many ended. The second result is the tokens'
    log-probabilities as a (rollout, position) tensor padded with zeros, with gradients if the decoder has them.
    """
    limits = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
    rollouts, waiting = [Rollout(prompt) for prompt in prompts], deque(range(len(prompts)))
    if slots(max(map(len, prompts))) < len(prompts):
        # Rows are as wide as the widest. So the long prompts go first, and the batch grows when they are done.
        waiting = deque(sorted(waiting, key=lambda i: -len(prompts[i])))
    active: list[int] = []
    kinds: list[Hashable] = []
    places, pieces = list[tuple[int, int]](), list[Tensor]()
    while active or waiting:
        logits = [decoder.step([rollouts[i].tokens[-1] for i in active])] if active else []
        room = min(len(waiting), slots(len(prompts[(active or waiting)[0]])) - len(active))
        if joining := [waiting.popleft() for _ in range(int(room))]:
            logits.append(decoder.add([prompts[i] for i in joining]))
            active += joining
            kinds += [("prompt", *prompts[i]) for i in joining]
        numbers = _numbered(kinds)
        tokens, chosen = _next_tokens(
            numbers, torch.cat(logits) if logits[1:] else logits[0], temperature, generator
        )
        pieces.append(chosen)
        # The one time in a token that the host waits for a GPU. FP32 holds a token's number exactly.
        for i, (token, logprob) in zip(
            active, torch.stack([tokens, chosen.detach()], 1).tolist(), strict=True
        ):
            if math.isnan(logprob):
                raise FloatingPointError("the model's logits are not finite")
            places.append((i, len(rollouts[i].tokens)))
            rollouts[i].tokens.append(int(token))
            rollouts[i].logprobs.append(logprob)
        written = [rollouts[i].tokens for i in active]
        rows = [
            row
            for row, own in enumerate(written)
            if own[-1] not in end_tokens and len(own) < limits[active[row]]
        ]
        on_ended(len(active) - len(rows))
        active, kinds = [active[row] for row in rows], [(numbers[row], written[row][-1]) for row in rows]
        decoder.keep(rows)
    table = pieces[0].new_zeros(len(prompts), max(len(rollout.tokens) for rollout in rollouts))
    return rollouts, table.index_put(tuple(upload(places, table.device).T), torch.cat(pieces))


@torch.no_grad()
def sample_in_batches(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | Sequence[int],
    end_tokens: Collection[int],
    temperature: float,
    generator: torch.Generator,
    max_rows: int,
    on_shrunk: Callable[[int], None] = lambda _: None,
    on_ended: Callable[[int], None] = lambda _: None,
) -> list[Rollout]:
    """`sample`, with as many rows at once as fit in memory, up to `max_rows`.

    If memory runs out all the same, the batch is halved, and `on_shrunk` is told its new size.
    """
    on_gpu = model.device.type == "cuda"
    room = int(GPU_SAMPLING_SHARE * free_gpu_memory(model.device)) if on_gpu else CPU_SAMPLING_BYTES
    most = max_new_tokens if isinstance(max_new_tokens, int) else max(max_new_tokens, default=0)
    fitting = functools.cache(lambda length: max(1, room // row_bytes(model, length + most)))

    def slots(length: int) -> int:
        return min(max_rows, fitting(length))

    while prompts:
        try:
            return sample(
                make_decoder(model),
                prompts,
                max_new_tokens,
                end_tokens,
                temperature,
                generator,
                slots,
                on_ended,
            )[0]
        except (RuntimeError, MemoryError) as error:
            tried = min(slots(min(map(len, prompts))), len(prompts))
            if not is_out_of_memory(error) or tried == 1:
                raise
            # All start again: keeping those that have ended would favour short completions.
            on_shrunk(max_rows := tried // 2)
    return []


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _next_tokens(
    row_kinds: Sequence[int], logits: Tensor, temperature: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Each rollout's next token and its log-probability. Rows with the same tokens so far share a softmax."""
    if not temperature:
        best, tokens = logits.max(-1)
        return tokens, best - best  # 0, or NaN if the logits are not finite
    alike: dict[int, list[int]] = {}
    for row, kind in enumerate(row_kinds):
        alike.setdefault(kind, []).append(row)
    if len(alike) < len(row_kinds):
        logits = logits[upload([rows[0] for rows in alike.values()], logits.device)]
    logprobs = (logits / temperature).log_softmax(-1)
    drawn = draw(logprobs.detach().exp(), generator, max(map(len, alike.values())))
    places = sorted(
        (row, kind, turn) for kind, rows in enumerate(alike.values()) for turn, row in enumerate(rows)
    )
    _, kinds, turns = upload(places, logits.device).T
    tokens = drawn[kinds, turns].clamp(max=logits.shape[1] - 1)  # NaN draws one past the end
    return tokens, logprobs[kinds, tokens]
