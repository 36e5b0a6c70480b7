"""The task file that travels to volunteers, and the task that it makes.

It is JSON lines: a header, the held-out examples, then the training examples.
"""

import json
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

from pydantic import BaseModel, Field, ValidationError

from pulse_swarm.errors import PulseError
from pulse_swarm.tasks.rewards.scoring import Scorer, correctness
from pulse_swarm.tasks.task import Completion, Example, Scores, Task

_FORMAT = "pulse-swarm task"
_VERSION = 1


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class _Line(BaseModel):
    messages: Annotated[list[_Message], Field(min_length=1)]
    answer: str
    prefill: str
    columns: dict[str, Any]
    chat: bool


def encode(example: Example) -> bytes:
    """What JSON has no type for travels as a list if it is an array, or else as text, as a date does."""
    fields = {name: getattr(example, name) for name in _Line.model_fields}
    return json.dumps(fields, separators=(",", ":"), default=_as_json, skipkeys=True).encode()


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def decode(line: bytes) -> Example:
    return Example(**_Line.model_validate(json.loads(line)).model_dump())


class _Packages(BaseModel):
    """The header comes from the organiser and this part is printed, so it must be names and versions."""

    packages: dict[str, Annotated[str, Field(pattern=r"^(?-u:[\w.-]{1,100} [\w.+!-]{1,50})$")]]


def packages_in(start: bytes) -> dict[str, str]:
    """Read, from the start of a task file, which package offered each custom reward to the organiser."""
    try:
        return _Packages.model_validate_json(start.partition(b"\n")[0]).packages
    except ValidationError:
        return {}


@dataclass
class Examples:
    """A task's examples, kept as encoded lines because those take a fraction of the memory of objects."""

    held_out: Sequence[bytes]
    training: Sequence[bytes]
    packages: dict[str, str] = field(default_factory=dict)

    def write(self, file: BinaryIO) -> None:
        header = {"format": _FORMAT, "version": _VERSION, "held_out": len(self.held_out)}
        if self.packages:
            header["packages"] = self.packages
        for line in (json.dumps(header).encode(), *self.held_out, *self.training):
            file.write(line + b"\n")

    @classmethod
    def read(cls, path: Path) -> "Examples":
        try:
            first, *lines = path.read_bytes().splitlines()
            header = json.loads(first)
            if header["format"] == _FORMAT and header["version"] > _VERSION:
                raise PulseError("the run's task file comes from a newer pulse-swarm; upgrade this one")
            if header["format"] != _FORMAT or not 0 < header["held_out"] < len(lines):
                raise ValueError
            for line in lines:
                decode(line)
            return cls(lines[: header["held_out"]], lines[header["held_out"] :], packages_in(first))
        except (ValueError, TypeError, KeyError, RecursionError):
            raise PulseError(
                "the run's task file is malformed; ask the organiser to found it again"
            ) from None


class DataTask(Task):
    def __init__(self, name: str, examples: Examples, scorers: Sequence[Scorer], max_new_tokens: int) -> None:
        self.name, self.max_new_tokens, self._examples = name, max_new_tokens, examples
        self.scorers = scorers

    def examples(self, seed: int) -> Iterator[Example]:
        rng, lines = random.Random(seed), self._examples.training
        while True:
            yield from map(decode, rng.sample(lines, len(lines)))

    def held_out(self) -> list[Example]:
        return list(map(decode, self._examples.held_out))

    def reward(self, example: Example, text: str) -> float:
        return self.rewards([example], [Completion(text)])[0]

    def rewards(self, examples: Sequence[Example], completions: Sequence[Completion]) -> list[float]:
        return self.scores(examples, completions).total

    def scores(self, examples: Sequence[Example], completions: Sequence[Completion]) -> Scores:
        weighted, by_name = list[list[float]](), dict[str, list[float | None]]()
        for place, (name, weight, score) in enumerate(self.scorers, 1):
            values, label = score(examples, completions), f"{name}_{place}" if name in by_name else name
            by_name[label] = [None if math.isnan(value) else value for value in values]
            weighted.append([weight * value for value in values])
        # As in TRL, a reward that has no say adds nothing, and a completion that none scored has no total.
        terms = ([term for term in row if not math.isnan(term)] for row in zip(*weighted, strict=True))
        return Scores([sum(row) if row else math.nan for row in terms], by_name)

    def marks(self, examples: Sequence[Example], completions: Sequence[Completion]) -> list[float]:
        """By the first reward alone, since the others only shape training."""
        name, _, score = self.scorers[0]
        return [correctness(name, value) for value in score(examples, completions)]
