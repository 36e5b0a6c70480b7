"""Scoring a model on a task, with no training state."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.models.devices import free_gpu_memory
from pulse_swarm.models.loading import compute_dtype, is_out_of_memory, load_model
from pulse_swarm.rl.decoder import Decoder, make_decoder, row_bytes
from pulse_swarm.rl.grpo import CPU_SAMPLING_BYTES
from pulse_swarm.rl.loss import entropy
from pulse_swarm.rl.metrics.learning import StepStats
from pulse_swarm.rl.metrics.samples import score_groups
from pulse_swarm.rl.rollouts import Rollout, sample
from pulse_swarm.tasks.task import Example, Task


class Evaluator:
    """Rounds the weights to BF16, as trainers and inference peers see them. `weights` replace the folder's."""

    def __init__(
        self,
        folder: Path,
        tokenizer: ChatTokenizer,
        task: Task,
        device: torch.device,
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._model = load_model(folder, device, compute_dtype(device)).requires_grad_(False)
        for name, parameter in self._model.named_parameters():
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
        """`size` completions of each example, greedy at temperature 0. `ended` hears how many end at each token."""
        prompts = [prompt for prompt in map(self._tokenizer.encode_example, examples) for _ in range(size)]
        try:
            rollouts = self._sample(prompts, temperature, torch.Generator().manual_seed(seed), ended)
        except FloatingPointError as error:
            raise PulseError(f"{error}; if training led here, lower the learning rate") from None
        completions = [
            self._tokenizer.completion(examples[i // size], r.tokens) for i, r in enumerate(rollouts)
        ]
        groups = score_groups(self._task, examples, completions, self._tokenizer.end_tokens)
        reward = sum(one.reward for group in groups for one in group.samples) / len(rollouts)
        return StepStats(reward, 0.0, groups, entropy(rollouts))

    @torch.no_grad()
    def _sample(
        self,
        prompts: Sequence[Sequence[int]],
        temperature: float,
        generator: torch.Generator,
        ended: Callable[[int], None],
    ) -> list[Rollout]:
        device, limit, rollouts = self._model.device, self._task.max_new_tokens, list[Rollout]()
        room = free_gpu_memory(device) if device.type == "cuda" else CPU_SAMPLING_BYTES
        rows = max(1, room // row_bytes(self._model, max(map(len, prompts)) + limit))
        while batch := prompts[len(rollouts) : len(rollouts) + rows]:
            decoder = _Watched(make_decoder(self._model), greedy=not temperature, ended=ended)
            try:
                rollouts += sample(
                    decoder, batch, limit, self._tokenizer.end_tokens, temperature or 1.0, generator
                )[0]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise PulseError(
                        f"{device} has too little memory for one completion; use a larger one"
                    ) from None
                rows = len(batch) // 2
            else:
                ended(decoder.rows)
        return rollouts


class _Watched:
    """A decoder that counts the rows that end, and if greedy leaves each row only its likeliest token."""

    def __init__(self, decoder: Decoder, greedy: bool, ended: Callable[[int], None]) -> None:
        self._decoder, self._greedy, self._ended, self.rows = decoder, greedy, ended, 0

    def add(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self.rows += len(prompts)
        return self._narrowed(self._decoder.add(prompts))

    def keep(self, rows: Sequence[int]) -> None:
        self._ended(self.rows - len(rows))
        self.rows = len(rows)
        self._decoder.keep(rows)

    def step(self, tokens: Sequence[int]) -> Tensor:
        return self._narrowed(self._decoder.step(tokens))

    def _narrowed(self, logits: Tensor) -> Tensor:
        if not self._greedy:
            return logits
        best, token = logits.max(-1, keepdim=True)
        return torch.full_like(logits, -torch.inf).scatter_(-1, token, best)
