"""Several sources as one task."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from statistics import fmean

from pulse_swarm.tasks.task import Completion, Example, Scores, Task


class MixedTask(Task):
    """Each prompt's source is drawn by weight. All of a group share a prompt, so rewards need no common scale."""

    def __init__(self, name: str, tasks: Sequence[Task], weights: Sequence[float]) -> None:
        self.name, self.max_new_tokens = name, max(task.max_new_tokens for task in tasks)
        self._tasks = {task.name: task for task in tasks}
        self.weights = dict(zip(self._tasks, weights, strict=True))

    @property
    def sources(self) -> Mapping[str, Task]:
        return self._tasks

    def examples(self, seed: int) -> Iterator[Example]:
        rng, names, weights = random.Random(seed), list(self._tasks), list(self.weights.values())
        streams = {name: task.examples(rng.getrandbits(62)) for name, task in self._tasks.items()}
        while True:
            [name] = rng.choices(names, weights)
            yield replace(next(streams[name]), source=name)

    def held_out(self) -> list[Example]:
        """The sources take turns, so that the first few examples are a fair sample."""
        sets = ([replace(e, source=name) for e in task.held_out()] for name, task in self._tasks.items())
        return [example for row in zip_longest(*sets) for example in row if example]

    def reward(self, example: Example, text: str) -> float:
        return self._tasks[example.source].reward(example, text)

    def rewards(self, examples: Sequence[Example], completions: Sequence[Completion]) -> list[float]:
        return self.scores(examples, completions).total

    def scores(self, examples: Sequence[Example], completions: Sequence[Completion]) -> Scores:
        """A reward is named SOURCE/REWARD, and is None for the other sources' completions."""
        total, by_name = [0.0] * len(examples), dict[str, list[float | None]]()
        for source, places in self._places(examples).items():
            own = self._tasks[source].scores([examples[i] for i in places], [completions[i] for i in places])
            for place, value in zip(places, own.total, strict=True):
                total[place] = value
            for name, values in own.by_name.items():
                found = dict(zip(places, values, strict=True))
                by_name[f"{source}/{name}"] = list(map(found.get, range(len(examples))))
        return Scores(total, by_name)

    def marks(self, examples: Sequence[Example], completions: Sequence[Completion]) -> list[float]:
        found: dict[int, float] = {}
        for source, places in self._places(examples).items():
            own = self._tasks[source].marks([examples[i] for i in places], [completions[i] for i in places])
            found.update(zip(places, own, strict=True))
        return [found[place] for place in range(len(examples))]

    def accuracies(self, examples: Sequence[Example], completions: Sequence[Completion]) -> dict[str, float]:
        return {
            source: self._tasks[source].accuracy(
                [examples[i] for i in places], [completions[i] for i in places]
            )
            for source, places in self._places(examples).items()
        }

    def accuracy(self, examples: Sequence[Example], completions: Sequence[Completion]) -> float:
        """Whatever the weights, so that it compares across a change of them."""
        return fmean(self.accuracies(examples, completions).values())

    def _places(self, examples: Sequence[Example]) -> dict[str, list[int]]:
        places = {name: [i for i, e in enumerate(examples) if e.source == name] for name in self._tasks}
        return {name: own for name, own in places.items() if own}
