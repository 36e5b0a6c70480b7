"""Scoring a model on a task, with no training state."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.models import adapters
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.models.devices import explain_out_of_memory
from pulse_swarm.models.loading import compute_dtype, load_model
from pulse_swarm.rl.episodes import completion_of, play
from pulse_swarm.rl.loss import entropy
from pulse_swarm.rl.metrics.learning import StepStats
from pulse_swarm.rl.metrics.samples import score_groups
from pulse_swarm.rl.rollouts import Rollout, sample_in_batches
from pulse_swarm.tasks.task import Example, Task


class Evaluator:
    """Rounds the weights to BF16, as trainers and inference peers see them.

    `weights` replace the folder's. With a LoRA `adapter`, that is what is trained and rounded.
    """

    def __init__(
        self,
        folder: Path,
        tokenizer: ChatTokenizer,
        task: Task,
        device: torch.device,
        weights: Mapping[str, Tensor] | None = None,
        adapter: Path | None = None,
    ) -> None:
        self._model = load_model(folder, device, compute_dtype(device)).requires_grad_(False)
        trained = adapters.attach(self._model, adapter) if adapter else dict(self._model.named_parameters())
        for name, parameter in trained.items():
            parameter.copy_((weights[name] if weights else parameter).bfloat16())
        self._tokenizer, self._task = tokenizer, task

    def score(
        self,
        examples: Sequence[Example],
        size: int,
        temperature: float,
        seed: int,
        ended: Callable[[int], None],
    ) -> StepStats:
        """Sample and score `size` completions of each example. `ended` is told how many end at each token."""
        sampling = self._tokenizer.end_tokens, temperature, torch.Generator().manual_seed(seed)
        turns = count()

        def generate(prompts: Sequence[Sequence[int]], limits: Sequence[int]) -> list[Rollout]:
            told = (lambda _: None) if next(turns) else ended  # an episode counts once
            return sample_in_batches(self._model, prompts, limits, *sampling, len(prompts), on_ended=told)

        too_small = f"{self._model.device} has too little memory for one completion; use a larger one"
        try:
            with explain_out_of_memory(too_small):
                rollouts = play(self._task, self._tokenizer, examples, size, generate)
        except FloatingPointError as error:
            raise PulseError(f"{error}; if training led here, lower the learning rate") from None
        completions = [completion_of(self._tokenizer, examples[i // size], r) for i, r in enumerate(rollouts)]
        groups = score_groups(self._task, examples, completions, self._tokenizer.end_tokens)
        reward = sum(one.reward for group in groups for one in group.samples) / len(rollouts)
        return StepStats(reward, 0.0, groups, entropy(rollouts))
