"""GRPO steps on FP32 master weights, for any Hugging Face causal language model."""

import ctypes
import logging
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pulse_swarm.errors import PulseError
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.models.devices import explain_out_of_memory, is_out_of_memory
from pulse_swarm.models.loading import check_fit, compute_dtype, load_model
from pulse_swarm.rl.arrangement import Arrangement
from pulse_swarm.rl.batch_sizes import BatchSizes
from pulse_swarm.rl.decoder import TreeDecoder, can_batch
from pulse_swarm.rl.episodes import completion_of, play
from pulse_swarm.rl.logprobs import LogprobReader
from pulse_swarm.rl.loss import Objective, entropy, group_advantages, mean_kl
from pulse_swarm.rl.metrics.learning import StepStats
from pulse_swarm.rl.metrics.samples import ScoredGroup, mean_reward, score_groups
from pulse_swarm.rl.offload import GradientsOnCard, GradientsOnHost
from pulse_swarm.rl.optimizer import InnerOptimizer, OptimizerKind, default_optimizer
from pulse_swarm.rl.precision import MasterWeights, master_weights
from pulse_swarm.rl.prompt_deck import PromptDeck
from pulse_swarm.rl.rollouts import Group, Rollout, sample, sample_in_batches
from pulse_swarm.rl.tree import PrefixTree, tree_depth
from pulse_swarm.tasks.task import Example, RewardFailed, Task

log = logging.getLogger(__name__)

T = TypeVar("T")

_OUT_OF_MEMORY = "A step ran out of memory. Free some, or use a larger device."
_TRIES_TO_SCORE = 4  # of the same completions, which may themselves be what a reward fails on


class StepFailed(PulseError):
    """A step gave NaN or ran out of memory. Weights and optimizer are as they were before it."""


class RewardsMissing(StepFailed):
    """A reward or an environment failed, perhaps because a service is down. A later step may succeed."""


@dataclass(frozen=True)
class GrpoSettings:
    lr: float
    prompts_per_step: int = 8
    group_size: int = 8
    temperature: float = 1.0
    warmup_steps: int = 0
    max_grad_norm: float = 1.0
    betas: tuple[float, float] = (0.9, 0.95)
    optimizer: OptimizerKind | None = None
    """By default 8-bit on CUDA only."""
    clip_low: float = 0.2
    clip_high: float = 0.28
    kl_coefficient: float = 0.0
    choose_prompts: bool = False
    """Whether to favour prompts that give signal, and replace groups that give none. See `PromptDeck`."""

    def __post_init__(self) -> None:
        for name, valid, rule in (
            ("lr", 0 <= self.lr < math.inf, "0 or more"),
            ("prompts_per_step", self.prompts_per_step >= 1, "1 or more"),
            ("group_size", self.group_size >= 2, "2 or more"),
            ("temperature", 0 < self.temperature < math.inf, "above 0"),
            ("warmup_steps", self.warmup_steps >= 0, "0 or more"),
            ("max_grad_norm", self.max_grad_norm > 0, "above 0"),
            ("betas", all(0 <= beta < 1 for beta in self.betas), "from 0 to below 1"),
            ("optimizer", self.optimizer in (None, "adamw", "adamw8bit"), "adamw or adamw8bit"),
            ("clip_low", 0 < self.clip_low < 1, "between 0 and 1"),
            ("clip_high", 0 < self.clip_high <= 1, "above 0, up to 1"),
            ("kl_coefficient", 0 <= self.kl_coefficient < math.inf, "0 or more"),
        ):
            if not valid:
                raise PulseError(f"{name} is {getattr(self, name)!r}. It must be {rule}.")


class _Played(NamedTuple):
    scored: ScoredGroup
    rollouts: Sequence[Rollout]


class GrpoLearner:
    """Holds a model and its optimizer, and takes GRPO steps on a task. Use it from one thread at a time.

    `seed` picks the prompts and samples. `base` is the BF16 reference model of the KL penalty, by default a copy
    of the weights in `folder`. On a GPU, `arrangement` says where the training state lives, and "disk" keeps it
    in memory-mapped files in `scratch`.
    """

    def __init__(
        self,
        folder: Path,
        task: Task,
        settings: GrpoSettings,
        device: torch.device | str,
        seed: int,
        base: Mapping[str, Tensor] | None = None,
        arrangement: Arrangement = "device",
        scratch: Path | None = None,
    ) -> None:
        device = torch.device(device)
        self._task, self._settings, self._lr = task, settings, settings.lr
        self.tokenizer = ChatTokenizer(folder)
        self._model = load_model(folder, device, compute_dtype(device))
        self.vocabulary: int = self._model.config.get_text_config().vocab_size
        scratch = scratch if arrangement == "disk" else None
        with explain_out_of_memory(f"{device} has too little memory to train this model. Use a larger one."):
            self._master = _arranged(self._model, arrangement, scratch)
            self.weights = self._master.weights
            kind = settings.optimizer or default_optimizer(device)
            self._optimizer = InnerOptimizer(
                self.weights, kind, settings.betas, _embeddings(self._model), scratch
            )
        self.deck = PromptDeck(task.examples(seed), seed, settings.choose_prompts)
        self._unscored: list[Group] = []
        self._failures_to_score = 0
        self._generator = torch.Generator().manual_seed(seed % 2**63)
        self._objective = Objective(settings.clip_low, settings.clip_high, settings.kl_coefficient)
        self._base = None
        if settings.kl_coefficient:
            self._base = base or {name: w.to("cpu", torch.bfloat16) for name, w in self.weights.items()}
        # A process that runs out of host memory is killed and gets no error, so a CPU has small micro-batches.
        self._reader = LogprobReader(
            self._model, settings.temperature, 4096 if device.type == "cuda" else 512
        )
        self._sizes = BatchSizes(settings.prompts_per_step * settings.group_size, self._reader)
        if not can_batch(self._model):
            log.warning("this kind of model is sampled one completion at a time, so steps will be slow")
        _release_free_memory()

    def load(self, theta: Mapping[str, Tensor]) -> None:
        """Copy `theta` into the master weights. The optimizer's state stays."""
        check_fit(self.weights, theta)
        for name, weight in self.weights.items():
            weight.copy_(theta[name])

    def set_lr(self, lr: float) -> None:
        """A trainer calls this once a round."""
        self._lr = GrpoSettings(lr).lr
        _release_free_memory()

    def set_task(self, task: Task, prompts_per_step: int, group_size: int, seed: int) -> None:
        self._settings = replace(self._settings, prompts_per_step=prompts_per_step, group_size=group_size)
        self._task, self._unscored = task, []
        self.deck = PromptDeck(task.examples(seed), seed, self._settings.choose_prompts)
        self._sizes.set_rows(prompts_per_step * group_size)

    def set_rule(self, beta1: float, choose_prompts: bool) -> None:
        self._settings = replace(self._settings, choose_prompts=choose_prompts)
        self._optimizer.betas = beta1, self._settings.betas[1]
        self.deck.choose = choose_prompts

    def save_optimizer(self, file: BinaryIO) -> None:
        self._optimizer.save(file)

    def load_optimizer(self, path: Path) -> None:
        self._optimizer.load(path)

    def logprobs_under(self, weights: Mapping[str, Tensor], rollouts: Sequence[Rollout]) -> Tensor:
        """The log-probability of every completion token, in order, under other BF16 weights."""
        with self._master.replaced(weights):
            return self._shrinking(rollouts, lambda: self._reader.logprobs(rollouts))

    def marks_under(self, weights: Mapping[str, Tensor], examples: Sequence[Example]) -> list[float]:
        """How right the greedy answers of other BF16 weights are. Raises StepFailed if that cannot be told."""
        greedy = self.tokenizer.end_tokens, 0.0, torch.Generator()

        def turns(prompts: Sequence[Sequence[int]], limits: Sequence[int]) -> list[Rollout]:
            return sample_in_batches(self._model, prompts, limits, *greedy, self._sizes.rows)

        try:
            with explain_out_of_memory(_OUT_OF_MEMORY, StepFailed), self._master.replaced(weights):
                rollouts = play(self._task, self.tokenizer, examples, 1, turns)
            completions = [
                completion_of(self.tokenizer, *pair) for pair in zip(examples, rollouts, strict=True)
            ]
            return self._task.marks(examples, completions)
        except (FloatingPointError, RewardFailed) as error:
            raise StepFailed(str(error)) from None

    def step(self, groups: Sequence[Group] = ()) -> StepStats:
        """Sample, score and take one AdamW step, or raise StepFailed and change nothing.

        `groups` were sampled elsewhere, and take the place of as many of the step's prompts. After
        RewardsMissing, the next call uses the completions that could not be scored.
        """
        groups, self._unscored = [*self._unscored, *groups][: self._settings.prompts_per_step], []
        try:
            with explain_out_of_memory(_OUT_OF_MEMORY, StepFailed):
                with self._master.rounded():
                    stats = self._compute_gradients(groups)
                norm = self._master.gradient_norm()
            if not math.isfinite(norm):
                raise FloatingPointError("its gradient is not finite")
        except FloatingPointError as error:
            raise StepFailed(
                f"A step was skipped: {error}. If this repeats, lower the learning rate."
            ) from None
        except RewardFailed as error:
            raise RewardsMissing(str(error)) from None
        clip = min(1, self._settings.max_grad_norm / (norm + 1e-6))
        warmup = min(1, (self._optimizer.steps + 1) / max(1, self._settings.warmup_steps))
        self._optimizer.step(self._lr * warmup, self._master.gradients(clip))
        self._sizes.stepped()
        return replace(stats, grad_norm=norm)

    def _compute_gradients(self, given: Sequence[Group]) -> StepStats:
        size, count, waiting = self._settings.group_size, self._settings.prompts_per_step, list(given)
        # The loss of each batch whose gradient was taken while it was sampled. None once any was not.
        losses: list[float] | None = None if given or self._base is not None else []
        self._master.clear_gradients()

        def play_groups(examples: list[Example]) -> list[_Played]:
            nonlocal losses
            if losses is not None and (done := self._in_one_pass(examples)):
                losses.append(done[1])
                return done[0]
            losses, rollouts = None, play(self._task, self.tokenizer, examples, size, self._sample_turns)
            rollouts += [rollout for group in waiting for rollout in group.rollouts]
            examples, waiting[:] = examples + [group.example for group in waiting], []
            return self._score(examples, rollouts)

        batch, groups = self.deck.fill(count, play_groups, lambda each: each.scored, len(given))
        rollouts = [rollout for each in batch for rollout in each.rollouts]
        base = None if self._base is None else self.logprobs_under(self._base, rollouts)

        def backward() -> float:
            self._master.clear_gradients()
            return self._objective.backward(self._reader, rollouts, _advantages(batch), base)

        loss = self._shrinking(rollouts, backward) if losses is None else sum(losses)
        kl = None if base is None else mean_kl(rollouts, base)
        return StepStats(mean_reward(groups), loss, groups, entropy(rollouts), kl)

    def _sample_turns(self, prompts: Sequence[Sequence[int]], limits: Sequence[int]) -> list[Rollout]:
        sizes = self._sizes
        return sample_in_batches(
            self._model, prompts, limits, *self._sampling, sizes.rows, sizes.shrink_sampling
        )

    def _in_one_pass(self, examples: Sequence[Example]) -> tuple[list[_Played], float] | None:
        """When the prompts fit one micro-batch, sampling is also the loss's forward pass.

        Adds to the gradients, and returns the groups with their share of the step's loss.
        """
        if self._task.uses_tools:
            return None
        size = self._settings.group_size
        prompts = [prompt for prompt in map(self.tokenizer.encode_example, examples) for _ in range(size)]
        later_tokens, reader = self._task.max_new_tokens - 1, self._reader
        tree_size = len(PrefixTree(prompts)) + len(prompts) * later_tokens
        longest = max(map(len, prompts)) + later_tokens
        if reader.checkpointing or tree_size > reader.micro_batch_tokens or longest > tree_depth(self._model):
            return None
        try:
            rollouts, logprobs = sample(TreeDecoder(self._model), prompts, later_tokens + 1, *self._sampling)
            played, share = self._score(examples, rollouts), len(examples) / self._settings.prompts_per_step
            advantages = [share * advantage for advantage in _advantages(played)]
            return played, self._objective.backward_on_policy(logprobs, rollouts, advantages)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._sizes.shrink_reading()
            return None

    def _shrinking(self, rollouts: Sequence[Rollout], read: Callable[[], T]) -> T:
        """When memory runs out, try again with gradient checkpointing, and then with half the micro-batch."""
        reader, shortest = self._reader, min(len(rollout.prompt) for rollout in rollouts)
        while True:
            torch.cuda.empty_cache()  # what sampling or a failed try has left
            try:
                return read()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or (
                    reader.checkpointing and reader.micro_batch_tokens <= shortest
                ):
                    raise
                self._sizes.shrink_reading()

    @property
    def _sampling(self) -> tuple[Collection[int], float, torch.Generator]:
        return self.tokenizer.end_tokens, self._settings.temperature, self._generator

    def _score(self, examples: Sequence[Example], rollouts: Sequence[Rollout]) -> list[_Played]:
        size = self._settings.group_size
        completions = [completion_of(self.tokenizer, examples[i // size], r) for i, r in enumerate(rollouts)]
        try:
            scored = score_groups(self._task, examples, completions, self.tokenizer.end_tokens)
        except RewardFailed:
            self._failures_to_score += 1
            if self._failures_to_score % _TRIES_TO_SCORE:
                self._unscored = [
                    Group(e, rollouts[i * size : (i + 1) * size]) for i, e in enumerate(examples)
                ]
            raise
        self._failures_to_score = 0
        rewards = [sample.reward for group in scored for sample in group.samples]
        if not all(map(math.isfinite, rewards)):
            raise StepFailed("A reward is not finite, so the step was skipped. Check the task's reward.")
        return [_Played(group, rollouts[i * size : (i + 1) * size]) for i, group in enumerate(scored)]


def _arranged(model: PreTrainedModel, arrangement: Arrangement, scratch: Path | None) -> MasterWeights:
    dtype = compute_dtype(model.device)
    if arrangement == "device":
        return master_weights(model, dtype)
    if dtype == torch.float32 or (arrangement == "disk" and scratch is None):
        raise ValueError(f"the arrangement {arrangement!r} needs a GPU, and on disk a folder")
    return GradientsOnCard(model) if arrangement == "split" else GradientsOnHost(model, scratch)


def _embeddings(model: nn.Module) -> set[str]:
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return {name for name, parameter in model.named_parameters() if parameter in tables}


def _advantages(batch: Sequence[_Played]) -> list[float]:
    rewards = [sample.reward for each in batch for sample in each.scored.samples]
    return group_advantages(rewards, len(batch[0].rollouts))


def _release_free_memory() -> None:
    """glibc's heap fragments and grows under a step's tensors. Once a round is enough to keep it flat."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
