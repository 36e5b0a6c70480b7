"""From a run's task spec and its task file to a task, with its sources, rewards and tools."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import TaskSource, TaskSpec
from pulse_swarm.tasks.data.task_file import DataTask, Examples
from pulse_swarm.tasks.mix import MixedTask
from pulse_swarm.tasks.rewards.scoring import ScoreFunction, Scorer, load_scorers
from pulse_swarm.tasks.task import Completion, Example, Task
from pulse_swarm.tasks.tools.loading import ENVIRONMENT, environment_reward, load_toolbox

HostedScoring = Callable[[int, int, Sequence[Example], Sequence[Completion]], Sequence[float | None]]
"""Scores completions with a hosted reward, given the places of the source and of the reward in it."""


def assemble(name: str, spec: TaskSpec, examples: Examples, hosted: HostedScoring | None = None) -> Task:
    if spec.hosting and hosted is None:
        raise PulseError(
            "the organiser hosts this run's rewards; give the run folder, or another task with --task"
        )
    tasks: list[Task] = []
    for index, (source, rows) in enumerate(
        zip(spec.parts, split_by_source(examples, spec.parts), strict=True)
    ):
        scorers: list[Scorer] = []
        given: dict[str, ScoreFunction] = {ENVIRONMENT: environment_reward} if source.environment else {}
        for place, reward in enumerate(source.rewards):
            own = {reward.name: partial(hosted, index, place)} if hosted and reward.hosted else {}
            scorers += load_scorers([reward], examples.packages, given | own)
        tasks.append(task := DataTask(source.name or name, rows, scorers, spec.max_new_tokens))
        task.toolbox = load_toolbox(source.tools, source.environment, source.max_turns, examples.packages)
    return (
        MixedTask(name, tasks, [source.weight for source in spec.parts]) if spec.parts[0].name else tasks[0]
    )


def joined(parts: Sequence[Examples]) -> Examples:
    """A mix has an ordinary task file: each source's held-out rows in turn, then each source's training rows."""
    return Examples(
        [line for part in parts for line in part.held_out],
        [line for part in parts for line in part.training],
        {name: package for part in parts for name, package in part.packages.items()},
    )


def split_by_source(examples: Examples, sources: Sequence[TaskSource]) -> Iterator[Examples]:
    if len(sources) == 1:
        yield examples
        return
    sizes = sum(source.held_out for source in sources), sum(source.training for source in sources)
    if sizes != (len(examples.held_out), len(examples.training)):
        raise PulseError("the run's task file does not fit its sources; ask the organiser to found it again")
    held_out = training = 0
    for source in sources:
        yield Examples(
            examples.held_out[held_out : (held_out := held_out + source.held_out)],
            examples.training[training : (training := training + source.training)],
            examples.packages,
        )
