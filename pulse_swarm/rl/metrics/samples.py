"""Completions with their rewards, and the file that `--samples` writes."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pulse_swarm.tasks.task import Completion, Example, Task


@dataclass(frozen=True)
class ScoredCompletion:
    text: str
    length: int
    """In tokens, with the end token."""
    cut_off: bool
    """Whether it reached `max_new_tokens` before an end token, or an episode ended on an unanswered call."""
    reward: float
    """The weighted sum that training follows."""
    rewards: Mapping[str, float]
    """Each reward by name, before its weight."""
    messages: Sequence[Mapping[str, Any]] | None = None
    """An episode's turns and its tools' results, of which `text` is then a transcript."""
    observation: str = ""
    """What an environment added to the prompt."""

    @property
    def tool_calls(self) -> int | None:
        return None if self.messages is None else sum(len(m.get("tool_calls", ())) for m in self.messages)


@dataclass(frozen=True)
class ScoredGroup:
    example: Example
    samples: Sequence[ScoredCompletion]
    stands_for: float = 1.0
    """How many prompts like this one an even draw would have taken. Mean rewards are weighted by it."""

    @property
    def reward(self) -> float:
        return fmean(sample.reward for sample in self.samples)

    @property
    def has_signal(self) -> bool:
        """GRPO learns only from differences within a group."""
        return len({sample.reward for sample in self.samples}) > 1


def mean_reward(groups: Sequence[ScoredGroup]) -> float:
    """An estimate for the whole task, however the prompts were chosen."""
    return fmean([group.reward for group in groups], [group.stands_for for group in groups])


def score_groups(
    task: Task, examples: Sequence[Example], completions: Sequence[Completion], end_tokens: Collection[int]
) -> list[ScoredGroup]:
    """`completions` has equally many for each example, in the examples' order."""
    size = len(completions) // len(examples)
    totals, by_name = task.scores([example for example in examples for _ in range(size)], completions)
    samples = [
        _scored(
            completion,
            end_tokens,
            total,
            {name: value for name, values in by_name.items() if (value := values[i]) is not None},
        )
        for i, (completion, total) in enumerate(zip(completions, totals, strict=True))
    ]
    return [ScoredGroup(example, samples[i * size : (i + 1) * size]) for i, example in enumerate(examples)]


def _scored(
    completion: Completion, end_tokens: Collection[int], total: float, rewards: Mapping[str, float]
) -> ScoredCompletion:
    length, episode = len(completion.tokens), completion.episode
    cut_off = bool(length) and completion.tokens[-1] not in end_tokens
    if episode is None:
        return ScoredCompletion(completion.thought + completion.text, length, cut_off, total, rewards)
    cut_off = cut_off or episode.unfinished
    return ScoredCompletion(
        episode.transcript, length, cut_off, total, rewards, episode.messages, episode.observation
    )


def append_samples(path: Path, groups: Iterable[ScoredGroup], **labels: Any) -> None:
    """Add a line of JSON for each completion, with `labels` such as its round. Raises OSError."""
    lines = [
        {
            "version": 1,
            **labels,
            "group": index,
            "prompt": list(group.example.messages),
            "prefill": group.example.prefill,
            "answer": group.example.answer,
            "completion": sample.text,
            "reward": sample.reward,
            "rewards": dict(sample.rewards),
            "length": sample.length,
            "cut_off": sample.cut_off,
            **({"source": group.example.source} if group.example.source else {}),
            **({"messages": sample.messages} if sample.messages else {}),
            **({"observation": sample.observation} if sample.observation else {}),
        }
        for index, group in enumerate(groups)
        for sample in group.samples
    ]
    # Half a surrogate pair, which a task file can hold, becomes the escape that JSON has for it.
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
