"""Tasks: prompts to train on, prompts to measure with, and a reward that can be checked."""

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pulse_swarm.errors import PulseError

if TYPE_CHECKING:
    from pulse_swarm.tasks.tools.toolbox import Toolbox

Message = dict[str, str]


@dataclass(frozen=True)
class Example:
    messages: Sequence[Message]
    answer: str
    prefill: str = ""
    """The start of the assistant's turn, which the model continues."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The rest of its row, for rewards."""
    chat: bool = True
    """If not, the model sees the one message's text with no chat template."""
    source: str = ""
    """In a mix, the name of the source that it comes from."""

    def conversation(self) -> list[Message]:
        """The messages, with the prefill as a last, unfinished assistant message."""
        started = [{"role": "assistant", "content": self.prefill}] if self.prefill else []
        return [*self.messages, *started]


class Episode(NamedTuple):
    """The turns that followed a prompt which offered tools."""

    messages: Sequence[Mapping[str, Any]]
    """The model's turns, with their `tool_calls`, and the tools' results."""
    transcript: str = ""
    """The same, as one text for people to read."""
    observation: str = ""
    """What the environment's `reset` added to the prompt."""
    unfinished: bool = False
    """Whether the turns or the tokens ran out before the model's last call was answered."""
    environment: object = None
    reward: float | None = None
    """From the environment's `get_reward`."""


class Completion(NamedTuple):
    text: str
    """Of an episode, the last turn only."""
    tokens: Sequence[int] = ()
    thought: str = ""
    """What a reasoning model wrote before `text`, marks included. Rewards do not read it."""
    episode: Episode | None = None
    opening: str = ""
    """The mark that began the thought, if it was in the prompt and so is not in `thought`."""


class Scores(NamedTuple):
    total: list[float]
    """Of each completion: the weighted sum that training follows."""
    by_name: Mapping[str, Sequence[float | None]]
    """Each reward's own values, before its weight, in the run's order. None where it does not apply."""


class NotInstalled(PulseError):
    """This machine lacks a package that the task needs."""


class RewardFailed(PulseError):
    """A custom reward raised an exception, or gave something other than numbers."""


class Task(Protocol):
    """Subclass it to get `rewards`, `scores` and `accuracy`."""

    name: str
    max_new_tokens: int
    toolbox: "Toolbox | None" = None

    @property
    def sources(self) -> Mapping[str, "Task"]:
        """The task behind each value of `Example.source`."""
        return {"": self}

    @property
    def uses_tools(self) -> bool:
        return any(source.toolbox for source in self.sources.values())

    def examples(self, seed: int) -> Iterator[Example]:
        """An endless stream of training examples, none of them held out."""

    def held_out(self) -> list[Example]:
        """The examples that accuracy is measured on, the same on every peer."""

    def reward(self, example: Example, text: str) -> float:
        """Score the text that follows the prefill."""

    def rewards(self, examples: Sequence[Example], completions: Sequence[Completion]) -> list[float]:
        return [self.reward(example, c.text) for example, c in zip(examples, completions, strict=True)]

    def scores(self, examples: Sequence[Example], completions: Sequence[Completion]) -> Scores:
        total = self.rewards(examples, completions)
        return Scores(total, {"correct": total})

    def marks(self, examples: Sequence[Example], completions: Sequence[Completion]) -> list[float]:
        """How right each completion is, from 0 to 1."""
        return self.rewards(examples, completions)

    def accuracy(self, examples: Sequence[Example], completions: Sequence[Completion]) -> float:
        return sum(self.marks(examples, completions)) / len(examples)

    def accuracies(self, examples: Sequence[Example], completions: Sequence[Completion]) -> dict[str, float]:
        """Of each source that has any of the examples. The task's accuracy is their plain mean."""
        return {"": self.accuracy(examples, completions)}


class SmallerNumber(Task):
    """Name the smaller of two two-digit numbers. A 135M model learns this in minutes on a CPU."""

    name = "smaller-number"
    max_new_tokens = 2
    _HELD_OUT = 128

    def __init__(self) -> None:
        # Split by unordered pair, so that a held-out question is not trained on in reverse either.
        pairs = list(combinations(range(10, 100), 2))
        random.Random(0).shuffle(pairs)
        self._held_out, self._training = pairs[: self._HELD_OUT], pairs[self._HELD_OUT :]

    def examples(self, seed: int) -> Iterator[Example]:
        rng = random.Random(seed)
        while True:
            yield self._example(*rng.choice(self._training), small_first=rng.random() < 0.5)

    def held_out(self) -> list[Example]:
        # Alternating the order gives exactly 0.5 to a model that always repeats the first number.
        return [self._example(*pair, small_first=i % 2 == 0) for i, pair in enumerate(self._held_out)]

    def reward(self, example: Example, text: str) -> float:
        # Where a number is a single token, a second token follows it and is no part of the answer.
        number = re.match(r"\s*(\d+)", text)
        return float(number is not None and number[1] == example.answer)

    @staticmethod
    def _example(small: int, large: int, small_first: bool) -> Example:
        first, second = (small, large) if small_first else (large, small)
        question = {"role": "user", "content": f"Which is smaller, {first} or {second}?"}
        return Example([question], answer=str(small), prefill="Answer: ")


_TASKS: dict[str, Callable[[], Task]] = {SmallerNumber.name: SmallerNumber}


def load_task(name: str) -> Task:
    if name not in _TASKS:
        raise PulseError(f"There is no task called {name!r}. Choose one of: {', '.join(sorted(_TASKS))}.")
    return _TASKS[name]()
