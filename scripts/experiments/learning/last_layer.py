"""GRPO on one matrix of SmolLM2-135M's last layer, at about 2 ms a step, so that 64 trainers fit one core.

The matrix is the attention's output projection, with 332,000 weights. The feed-forward block after it keeps the
output that it has in the base model, so it need not be run. A reply is one of the 32 answers' tokens.

The step is a trainer's: prompts come from its deck, the forward pass sees weights rounded to BF16, and the
gradient is clipped before its optimizer takes it.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pulse_swarm.rl.grpo import GrpoSettings
from pulse_swarm.rl.loss import group_advantages
from pulse_swarm.rl.metrics.learning import StepStats
from pulse_swarm.rl.metrics.samples import ScoredCompletion, ScoredGroup, mean_reward
from pulse_swarm.rl.optimizer import InnerOptimizer
from pulse_swarm.rl.prompt_deck import PromptDeck
from pulse_swarm.tasks.task import Example
from scripts.experiments.learning.topics import WORDS

NAME = "o_proj"
NORM_EPSILON = 1e-5
OFFSET = 24.0  # where BF16's spacing is 1/8
WRONG, RIGHT = (ScoredCompletion("", 1, False, reward, {}) for reward in (0.0, 1.0))
Floats = NDArray[np.float32]


class Forward(NamedTuple):
    """A row for each prompt."""

    chances: Floats  # of each answer
    normed: Floats  # the residual stream after the final norm, before that norm's weights
    size: Floats  # by which the norm divided it


class LastLayer:
    """The model and its task. `features` is what `topics.features` gives.

    With `solved_by`, the task has only the prompts that the base model gets right with that probability or more.

    This task needs so high a rate that a round moves a weight by many BF16 spacings, where a whole model's moves by
    a small part of one. With `coarse`, each weight is stored as its change plus `OFFSET`, which mimics that.
    """

    def __init__(self, features: Mapping[str, Tensor], solved_by: float = 0.0, coarse: bool = False) -> None:
        self.base = {NAME: (torch.full_like(features[NAME], OFFSET) if coarse else features[NAME]).bfloat16()}
        self._shift = features[NAME] - OFFSET if coarse else None
        self.features = {name: tensor.numpy() for name, tensor in features.items()}
        self.head = self.features["head"] * self.features["norm"]
        words, chances = list(WORDS.values()), self.forward(self.visible(self.base)).chances
        self._examples = [
            Example([{"role": "user", "content": f"message {row}"}], words[label], columns={"row": row})
            for row, label in enumerate(self.features["train.label"].tolist())
            if chances[row, label] >= solved_by
        ]

    def examples(self, seed: int) -> Iterator[Example]:
        rng = np.random.default_rng(seed)
        while True:
            yield from map(self._examples.__getitem__, rng.permutation(len(self._examples)).tolist())

    def visible(self, weights: Mapping[str, Tensor]) -> Tensor:
        rounded = weights[NAME].bfloat16().float()
        return rounded if self._shift is None else rounded.add_(self._shift)

    def forward(
        self, visible: Tensor, rows: list[int] | slice = slice(None), split: str = "train"
    ) -> Forward:
        inputs = torch.from_numpy(self.features[f"{split}.inputs"][rows])
        stream = self.features[f"{split}.rest"][rows] + (inputs @ visible.T).numpy()
        size = np.sqrt(np.square(stream).mean(1, keepdims=True) + np.float32(NORM_EPSILON))
        logits = (normed := stream / size) @ self.head.T
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return Forward(odds / odds.sum(1, keepdims=True), normed, size)

    def scores(self, weights: Mapping[str, Tensor]) -> dict[str, float]:
        chances = self.forward(self.visible(weights), split="test").chances
        return {"accuracy": float((chances.argmax(1) == self.features["test.label"]).mean())}

    def learner(self, settings: GrpoSettings, seed: int) -> "LastLayerLearner":
        return LastLayerLearner(self, settings, seed)


class Played(NamedTuple):
    group: ScoredGroup
    tokens: list[int]
    forward: tuple[Floats, ...]  # its row of a `Forward`


class LastLayerLearner:
    """Each step is on policy, so GRPO's clipping never acts and its gradient is the plain policy gradient."""

    def __init__(self, model: LastLayer, settings: GrpoSettings, seed: int) -> None:
        self._model, self._settings, self._lr = model, settings, settings.lr
        self._random = random.Random(f"samples {seed}")
        self.deck = PromptDeck(model.examples(seed), seed, settings.choose_prompts)
        self.weights = {NAME: model.base[NAME].float()}
        self._optimizer = InnerOptimizer(self.weights, "adamw", settings.betas)

    def set_lr(self, lr: float) -> None:
        self._lr = lr

    def step(self) -> StepStats:
        settings, visible = self._settings, self._model.visible(self.weights)
        batch, groups = self.deck.fill(
            settings.prompts_per_step, lambda examples: self.play(examples, visible), lambda each: each.group
        )
        slopes, inputs = self.gradient(batch)
        norm = max(0.0, float((slopes @ slopes.T * (inputs @ inputs.T)).sum())) ** 0.5
        slopes *= min(1.0, settings.max_grad_norm / (norm + 1e-6))
        gradient = torch.mm(torch.from_numpy(slopes).T, torch.from_numpy(inputs), out=visible)
        self._optimizer.step(self._lr, [(NAME, 0, gradient.view(-1))])
        return StepStats(mean_reward(groups), 0.0, groups, grad_norm=norm)

    def play(self, examples: Sequence[Example], visible: Tensor) -> list[Played]:
        rows, played = [example.columns["row"] for example in examples], []
        forward, labels = self._model.forward(visible, rows), self._model.features["train.label"][rows]
        for example, label, own in zip(examples, labels.tolist(), zip(*forward, strict=True), strict=True):
            tokens = self._random.choices(range(len(WORDS)), own[0].tolist(), k=self._settings.group_size)
            samples = [RIGHT if token == label else WRONG for token in tokens]
            played.append(Played(ScoredGroup(example, samples), tokens, own))
        return played

    def gradient(self, batch: Sequence[Played]) -> tuple[Floats, Floats]:
        """Of the batch's mean loss, as two factors with a row for each group: it is `slopes.T @ inputs`."""
        chances, normed, size = map(np.stack, zip(*(each.forward for each in batch), strict=True))
        rewards = [sample.reward for each in batch for sample in each.group.samples]
        advantages = np.reshape(group_advantages(rewards, self._settings.group_size), (len(batch), -1))
        by_logit = chances * advantages.sum(1, keepdims=True)
        np.subtract.at(by_logit, (np.arange(len(batch))[:, None], [e.tokens for e in batch]), advantages)
        by_normed = (by_logit / len(rewards)).astype(np.float32) @ self._model.head
        slopes = (by_normed - normed * (by_normed * normed).mean(1, keepdims=True)) / size
        return slopes, self._model.features["train.inputs"][[e.group.example.columns["row"] for e in batch]]
