"""Getting the run's task, with its file from other peers and its rewards from this machine."""

from pathlib import Path
from typing import TYPE_CHECKING

from pulse_swarm.errors import PulseError
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.spec import EXTERNAL, RunSpec
from pulse_swarm.tasks.data.task_file import DataTask, Examples
from pulse_swarm.tasks.rewards.scoring import load_scorers
from pulse_swarm.tasks.task import Task, load_task

if TYPE_CHECKING:
    from pulse_swarm.net.swarm import Swarm


def refuse_publishing(spec: RunSpec, command: str) -> None:
    if spec.settings.exchange == "publish":
        raise PulseError(
            f"one trainer publishes this run's versions from its own loop, so there is nothing to {command}; "
            "join with `serve` or `follow`"
        )


def refuse_external(spec: RunSpec, remedy: str) -> None:
    if spec.settings.task == EXTERNAL:
        raise PulseError(f"this run has no task, since its trainers bring their own loop; {remedy}")


async def fetch_task(swarm: "Swarm") -> Task:
    return await compute(open_task, swarm.run.spec, await fetch_task_file(swarm))


async def fetch_task_file(swarm: "Swarm") -> Path | None:
    """None for a built-in task."""
    if (task := swarm.run.spec.task) is None:
        return None
    await swarm.transfer.fetch_all([(task.examples, swarm.chain.voters)], "the task")
    return swarm.store.path(task.examples)


def open_task(spec: RunSpec, file: Path | None) -> Task:
    if spec.task is None or file is None:
        return load_task(spec.settings.task)
    examples = Examples.read(file)
    scorers = load_scorers(spec.task.rewards, examples.packages)
    return DataTask(spec.settings.task, examples, scorers, spec.task.max_new_tokens)
