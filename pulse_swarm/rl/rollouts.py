"""Sampling completions to learn from."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_swarm.rl.decoder import Decoder
from pulse_swarm.tasks.task import Example


@dataclass
class Rollout:
    prompt: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    """The completion, with its end token if it reached one."""
    logprobs: list[float] = field(default_factory=list)
    """Of each token, under the policy that sampled it, at the sampling temperature."""


class Group(NamedTuple):
    example: Example
    rollouts: Sequence[Rollout]


def draw(probabilities: Tensor, generator: torch.Generator, count: int = 1) -> Tensor:
    """`count` indices for each row of weights, by inverse CDF: torch.multinomial draws a number per entry."""
    totals = probabilities.cumsum(-1, dtype=torch.float64)
    uniform = torch.rand(len(totals), count, generator=generator, dtype=torch.float64).to(totals.device)
    return torch.searchsorted(totals, (1 - uniform) * totals[:, -1:])


def sample(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    end_tokens: Collection[int],
    temperature: float,
    generator: torch.Generator,
) -> tuple[list[Rollout], Tensor]:
    """One completion for each prompt, in one batch. Raises FloatingPointError if the model gives NaN.

    Also returns the tokens' log-probabilities as a (rollout, position) tensor padded with zeros, which
    carries gradients if the decoder does.
    """
    rollouts = [Rollout(prompt) for prompt in prompts]
    active, columns = list(range(len(prompts))), []
    logits = decoder.add(prompts)
    kinds = _numbered(map(tuple, prompts))
    while True:
        tokens, chosen = _next_tokens(kinds, logits, temperature, generator)
        columns.append(chosen.new_zeros(len(prompts)).index_copy(0, tokens.new_tensor(active), chosen))
        for i, token, logprob in zip(active, tokens.tolist(), chosen.tolist(), strict=True):
            rollouts[i].tokens.append(token)
            rollouts[i].logprobs.append(logprob)
        rows = [row for row, i in enumerate(active) if rollouts[i].tokens[-1] not in end_tokens]
        if not rows or len(columns) == max_new_tokens:
            return rollouts, torch.stack(columns, 1)
        kinds = _numbered((kinds[row], rollouts[active[row]].tokens[-1]) for row in rows)
        active = [active[row] for row in rows]
        decoder.keep(rows)
        logits = decoder.step([rollouts[i].tokens[-1] for i in active])


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _next_tokens(
    row_kinds: Sequence[int], logits: Tensor, temperature: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Each rollout's next token and its log-probability. Those of a kind, alike so far, share a softmax."""
    alike: dict[int, list[int]] = {}
    for row, kind in enumerate(row_kinds):
        alike.setdefault(kind, []).append(row)
    logprobs = (logits[[rows[0] for rows in alike.values()]] / temperature).log_softmax(-1)
    if logprobs[:, 0].isnan().any():
        raise FloatingPointError("the model's logits are not finite")
    drawn = draw(logprobs.detach().exp(), generator, max(map(len, alike.values())))
    places = sorted(
        (row, kind, turn) for kind, rows in enumerate(alike.values()) for turn, row in enumerate(rows)
    )
    _, kinds, turns = drawn.new_tensor(places).T
    tokens = drawn[kinds, turns]
    return tokens, logprobs[kinds, tokens]
