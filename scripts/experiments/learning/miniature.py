"""A language model of 45,000 parameters and its GRPO, at a millisecond a step, for runs of many trainers.

It is a perceptron that reads the last 12 characters. It starts out knowing some English, and answering the
demo's question with either number. As in the product, its forward pass sees weights rounded to BF16.
"""

import functools
import math
import random
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import BinaryIO

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding, gelu, linear

from pulse_swarm.rl.loss import group_advantages
from pulse_swarm.rl.metrics.learning import StepStats
from pulse_swarm.tasks.task import Example, SmallerNumber
from scripts.experiments.learning.parts import HELD_OUT_TOPIC

CONTEXT, ALPHABET, WIDTH, HIDDEN = 12, 96, 12, 120
SHAPES = [(ALPHABET, WIDTH), (HIDDEN, CONTEXT * WIDTH), (HIDDEN, HIDDEN), (ALPHABET, HIDDEN)]
SIZES = [math.prod(shape) for shape in SHAPES]
TASK = SmallerNumber()
NAME = "all"


def _logits(weights: Tensor, contexts: Tensor) -> Tensor:
    table, first, second, head = (part.view(s) for part, s in zip(weights.split(SIZES), SHAPES, strict=True))
    hidden = gelu(linear(4 * embedding(contexts, table).flatten(1), first))
    return linear(hidden + gelu(linear(hidden, second)), head)


def _encode(texts: Iterable[str]) -> Tensor:
    return torch.tensor([list(text.encode("ascii", "replace")) for text in texts]) - ord(" ")


def _numbers(example: Example) -> list[str]:
    return re.findall(r"\d+", example.messages[0]["content"])


def _prompt(example: Example) -> str:
    return "? {} or {}: ".format(*_numbers(example))


def _answers(examples: Iterable[Example], easy: bool) -> Tensor:
    return _encode(_numbers(example)[0] if easy else example.answer for example in examples)


def _then(contexts: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([contexts[:, 1:], tokens[:, None]], 1)


@functools.cache
def _prose(held_out: bool) -> Tensor:
    """Windows of a context and the character after it."""
    chosen = (text for name, text in sorted(topics.items()) if (name == HELD_OUT_TOPIC) == held_out)
    return _encode([" ".join(" ".join(chosen).split())])[0].unfold(0, CONTEXT + 1, 1)


@functools.cache
def base(steps: int = 1500) -> Tensor:
    generator, rng, examples = torch.Generator().manual_seed(0), random.Random(0), TASK.examples(0)
    weights = (0.08 * torch.randn(sum(SIZES), generator=generator)).requires_grad_()
    optimizer = torch.optim.AdamW([weights], betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        answered = _encode(_prompt(each) + rng.choice(_numbers(each)) for each in islice(examples, 32))
        prose = _prose(False)[torch.randint(len(_prose(False)), (64,), generator=generator)]
        windows = torch.cat([prose, answered[:, :-1], answered[:, 1:]])
        cross_entropy(_logits(weights, windows[:, :-1]), windows[:, -1]).backward()
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 2 * (1 - step / steps))
        optimizer.step()
        optimizer.zero_grad()
    return weights.detach().bfloat16()


class MiniatureLearner:
    """Each step is on policy, so GRPO's clipping never acts and its gradient is the plain policy gradient."""

    def __init__(self, lr: float, prompts: int, samples: int, seed: int, easy: bool) -> None:
        self._prompts, self._samples, self._easy = prompts, samples, easy
        self._examples, self._generator = TASK.examples(seed), torch.Generator().manual_seed(seed)
        self.weights = {NAME: base().float()}
        self._optimizer = torch.optim.AdamW(
            self.weights.values(), lr, (0.9, 0.95), weight_decay=0, fused=True
        )

    def save_optimizer(self, file: BinaryIO) -> None:
        torch.save(self._optimizer.state_dict(), file)

    def load_optimizer(self, path: Path) -> None:
        self._optimizer.load_state_dict(torch.load(path))

    def load(self, theta: Mapping[str, Tensor]) -> None:
        self.weights[NAME].copy_(theta[NAME])

    def step(self) -> StepStats:
        examples = list(islice(self._examples, self._prompts))
        contexts = _encode(map(_prompt, examples)).repeat_interleave(self._samples, 0)
        answers = _answers(examples, self._easy).repeat_interleave(self._samples, 0)
        visible, logprobs = self.weights[NAME].bfloat16().float().requires_grad_(), []
        for _ in range(answers.shape[1]):
            logits = _logits(visible, contexts)
            drawn = torch.rand(len(logits), 1, generator=self._generator)
            tokens = (logits.detach().softmax(-1).cumsum(-1) < drawn).sum(-1).clamp(max=ALPHABET - 1)
            logprobs.append(-cross_entropy(logits, tokens, reduction="none"))
            contexts = _then(contexts, tokens)
        rewards = (contexts[:, -answers.shape[1] :] == answers).all(1).float().tolist()
        loss = -(torch.stack(logprobs) * torch.tensor(group_advantages(rewards, self._samples))).mean()
        (gradient,) = torch.autograd.grad(loss, visible)
        self.weights[NAME].grad = gradient / max(1.0, float(gradient.norm()))
        self._optimizer.step()
        return StepStats(sum(rewards) / len(rewards), loss.item())


class Miniature:
    """With `easy`, the right answer is the first number, which it soon gives every time."""

    def __init__(self, easy: bool = False) -> None:
        held_out = TASK.held_out()
        self._contexts, self._answers = _encode(map(_prompt, held_out)), _answers(held_out, easy)
        self.learner = functools.partial(MiniatureLearner, easy=easy)

    def scores(self, weights: Mapping[str, Tensor]) -> dict[str, float]:
        visible, contexts, prose = weights[NAME].bfloat16().float(), self._contexts, _prose(True)[:1024]
        for _ in range(self._answers.shape[1]):
            contexts = _then(contexts, _logits(visible, contexts).argmax(-1))
        right = (contexts[:, -self._answers.shape[1] :] == self._answers).all(1)
        text_loss = cross_entropy(_logits(visible, prose[:, :-1]), prose[:, -1])
        return {"accuracy": right.float().mean().item(), "text_loss": text_loss.item()}
