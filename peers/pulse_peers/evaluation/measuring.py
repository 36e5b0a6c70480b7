"""What `evaluate` does: it samples and scores completions, and may take GRPO steps to try a learning rate."""

import gc
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from pulse_peers.evaluation.subject import Subject
from pulse_peers.organiser.model import tokenizer_for
from pulse_peers.progress import Progress
from pulse_swarm.errors import PulseError
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.models.devices import pick_device
from pulse_swarm.rl.evaluator import Evaluator
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.rl.metrics.learning import Learning, StepStats
from pulse_swarm.rl.metrics.samples import ScoredGroup, append_samples

MAX_GROUPS = 32


@dataclass(frozen=True)
class Plan:
    prompts: int | None
    steps: int
    seed: int
    device: str | None
    samples: Path | None


@dataclass(frozen=True)
class Measurements:
    held_out: StepStats
    """One greedy completion of each held-out prompt."""
    sampled: StepStats
    """A group for each of some training prompts, as a trainer would sample it."""
    steps: Sequence[Learning]
    after: StepStats | None
    """The held-out prompts again, after the steps."""
    thinks: bool


def accuracy(groups: Sequence[ScoredGroup]) -> float:
    """By the first reward alone, as `Task.accuracy`."""
    return fmean(min(1.0, max(0.0, next(iter(group.samples[0].rewards.values())))) for group in groups)


def measure(subject: Subject, plan: Plan) -> Measurements:
    if subject.adapter and plan.steps:
        raise PulseError("--steps trains a whole model, and this is a LoRA adapter; leave it out")
    task, config, device = subject.task, subject.config, pick_device(plan.device)
    tokenizer, held_out = tokenizer_for(config, subject.folder), task.held_out()[: plan.prompts]

    def keep(stats: StepStats, part: str, steps: int = 0) -> StepStats:
        if plan.samples:
            append_samples(plan.samples, stats.groups, part=part, steps=steps)
        return stats

    def answer(evaluator: Evaluator, steps: int) -> StepStats:
        progress = Progress("held-out prompts answered", len(held_out))
        return keep(evaluator.score(held_out, 1, 0.0, plan.seed, progress.advance), "held_out", steps)

    evaluator = Evaluator(subject.folder, tokenizer, task, device, adapter=subject.adapter)
    before = answer(evaluator, 0)
    examples = list(islice(task.examples(plan.seed), min(plan.prompts or MAX_GROUPS, MAX_GROUPS)))
    progress = Progress("completions sampled", len(examples) * config.group_size)
    sampled = evaluator.score(examples, config.group_size, config.temperature, plan.seed, progress.advance)
    keep(sampled, "sampled")
    if not plan.steps:
        return Measurements(before, sampled, [], None, tokenizer.thinks)

    del evaluator  # a card may have room for one model only
    steps, weights = _train(subject, plan, device, tokenizer, keep)
    gc.collect()
    after = answer(Evaluator(subject.folder, tokenizer, task, device, weights), plan.steps)
    return Measurements(before, sampled, steps, after, tokenizer.thinks)


def _train(
    subject: Subject,
    plan: Plan,
    device: torch.device,
    tokenizer: ChatTokenizer,
    keep: Callable[[StepStats, str, int], StepStats],
) -> tuple[list[Learning], Mapping[str, Tensor]]:
    settings = GrpoSettings(**subject.config.model_dump(include=set(GrpoSettings.__dataclass_fields__)))
    learner, steps = GrpoLearner(subject.folder, subject.task, settings, device, plan.seed), []
    learner.tokenizer = tokenizer  # with the config's template options, which the folder lacks
    learner.set_rule(subject.config.adam_beta1, subject.config.choose_prompts)
    for done in range(plan.steps):
        steps.append(step := Learning.of([keep(learner.step(), "training", done)]))
        print(
            f"step {done + 1} of {plan.steps}: reward {step.reward:.2f}, {step.describe()}", file=sys.stderr
        )
    return steps, {name: weight.to("cpu", torch.bfloat16) for name, weight in learner.weights.items()}
