"""From a batch's logits to its next tokens, on the logits' device. Each row has settings of its own."""

import hashlib
import math
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_peers.inference.interface import Sampling

# Dividing FP32 logits by less would overflow, and the result is greedy anyway.
_GREEDY_BELOW = 1e-5
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
# A few tokens nearly always hold top_p's share, and finding them is far quicker than sorting the vocabulary.
_CANDIDATES, _WIDENING = 256, 16


class TokenLogprob(NamedTuple):
    """A token's log-probability under the model's own distribution, and the likeliest tokens with theirs."""

    token: int
    logprob: float
    top: Sequence[tuple[int, float]]


class Pick(NamedTuple):
    token: int
    sampled_logprob: float
    """NaN if the model's logits were not finite."""
    score: TokenLogprob | None


class Sampler:
    """What one choice's next token depends on, besides its logits."""

    def __init__(self, sampling: Sampling, sample: int, prompt: Sequence[int]) -> None:
        self.sampling = sampling
        # Its own generator makes a seeded choice independent of what else is in the batch.
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        key = hashlib.blake2b(f"{seed}:{sample}".encode(), digest_size=8).digest()
        self._generator = torch.Generator().manual_seed(int.from_bytes(key))
        self._prompt = frozenset(prompt if sampling.repetition_penalty != 1 else ())
        self.written: Counter[int] = Counter()

    def uniform(self) -> float:
        return float(torch.rand((), generator=self._generator, dtype=torch.float64))

    def adjustments(self) -> list[tuple[int, float, float]]:
        """Tokens whose logits change, each with a factor that makes it less likely and a term to add."""
        s = self.sampling
        penalised = s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty
        seen = self._prompt.union(self.written) if penalised else frozenset()

        def term(token: int) -> float:
            count = self.written[token]
            return s.logit_bias.get(token, 0) - s.frequency_penalty * count - s.presence_penalty * (count > 0)

        return [(t, s.repetition_penalty if t in seen else 1, term(t)) for t in seen.union(s.logit_bias)]


def pick(logits: Tensor, samplers: Sequence[Sampler]) -> list[Pick]:
    adjusted = _adjusted(logits, samplers)
    best, tokens = adjusted.max(-1)
    sampled = torch.zeros_like(best)
    if rows := [i for i, sampler in enumerate(samplers) if sampler.sampling.temperature >= _GREEDY_BELOW]:
        index, drawing = tokens.new_tensor(rows), [samplers[i] for i in rows]
        temperatures = best.new_tensor([[sampler.sampling.temperature] for sampler in drawing])
        probabilities = adjusted[index].sub_(best[index, None]).div_(temperatures).softmax(-1)
        drawn = _draw(probabilities, drawing)
        tokens[index], sampled[index] = drawn[:, 0], probabilities.gather(1, drawn)[:, 0].log()
    sampled = sampled.where(best.isfinite(), math.nan)

    scores: dict[int, TokenLogprob] = {}
    if counts := {i: n for i, sampler in enumerate(samplers) if (n := sampler.sampling.logprobs) is not None}:
        index = tokens.new_tensor(list(counts))
        scores = dict(zip(counts, score(logits[index], tokens[index], list(counts.values())), strict=True))
    picks = list(map(Pick, tokens.tolist(), sampled.tolist(), map(scores.get, range(len(samplers)))))
    for sampler, picked in zip(samplers, picks, strict=True):
        sampler.written[picked.token] += 1
    return picks


def score(logits: Tensor, tokens: Tensor, counts: Sequence[int]) -> list[TokenLogprob]:
    """Each row's token, with so many of its likeliest."""
    logprobs = logits.log_softmax(-1).clamp_(min=_LOWEST_LOGPROB)
    own = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    values, likeliest = logprobs.topk(min(max(counts, default=0), logprobs.shape[1]))
    rows = zip(tokens.tolist(), own, likeliest.tolist(), values.tolist(), counts, strict=True)
    return [TokenLogprob(t, value, list(zip(ids, top, strict=True))[:n]) for t, value, ids, top, n in rows]


def _adjusted(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    entries = [(row, *entry) for row, sampler in enumerate(samplers) for entry in sampler.adjustments()]
    if not entries:
        return logits
    rows, tokens, factors, terms = (torch.tensor(c, device=logits.device) for c in zip(*entries, strict=True))
    old = logits[rows, tokens]
    return logits.index_put((rows, tokens), torch.where(old > 0, old / factors, old * factors) + terms)


def _draw(weights: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """A column of tokens. The cuts come in vLLM's order: min_p, top_k, and top_p of what is left."""
    settings, size, device = [sampler.sampling for sampler in samplers], weights.shape[1], weights.device
    uniform = torch.tensor([[sampler.uniform()] for sampler in samplers], dtype=torch.float64, device=device)
    if any(s.min_p for s in settings):
        least = weights.new_tensor([[s.min_p] for s in settings]) * weights.amax(-1, keepdim=True)
        weights = weights * (weights >= least)
    cut = [i for i, s in enumerate(settings) if s.top_p < 1 or 0 < s.top_k < size]
    drawn = _invert(weights, uniform) if len(cut) < len(settings) else torch.zeros_like(uniform).long()
    if cut:
        index = drawn.new_tensor(cut)
        top_k = drawn.new_tensor([[min(settings[i].top_k or size, size)] for i in cut])
        top_p = weights.new_tensor([[settings[i].top_p] for i in cut])
        drawn[index] = _draw_from_top(weights[index], top_k, top_p, uniform[index], _CANDIDATES)
    return drawn


def _draw_from_top(weights: Tensor, top_k: Tensor, top_p: Tensor, uniform: Tensor, width: int) -> Tensor:
    """Draws among the `width` likeliest tokens, and again among more for the rows whose cut lies beyond."""
    size = weights.shape[1]
    ranked, tokens = weights.topk(min(width, size))
    ranks = torch.arange(ranked.shape[1], device=ranked.device)
    ranked = ranked * (ranks < top_k)
    totals = ranked.cumsum(-1)
    beyond = weights.sum(-1, keepdim=True).where(top_k == size, math.inf)
    needed = top_p * totals[:, -1:].where(top_k <= width, beyond)
    drawn = tokens.gather(1, _invert(ranked * ((totals - ranked < needed) | (ranks == 0)), uniform))
    if width < size and len(short := (totals[:, -1] < needed[:, 0]).nonzero()[:, 0]):
        wider = width * _WIDENING
        drawn[short] = _draw_from_top(weights[short], top_k[short], top_p[short], uniform[short], wider)
    return drawn


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    totals = weights.cumsum(-1, dtype=torch.float64)
    # A row of NaN would give an index past the end, which on a GPU is fatal.
    return torch.searchsorted(totals, (1 - uniform) * totals[:, -1:]).clamp_(max=weights.shape[1] - 1)
