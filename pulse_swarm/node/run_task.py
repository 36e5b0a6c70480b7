"""Getting the run's task, with its file from other peers and its rewards from this machine."""

from typing import TYPE_CHECKING

from pulse_swarm.errors import PulseError
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.spec import EXTERNAL, RunSpec
from pulse_swarm.tasks.data.task_file import DataTask, Examples
from pulse_swarm.tasks.rewards.scoring import load_scorer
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
    name, spec = swarm.run.spec.settings.task, swarm.run.spec.task
    if spec is None:
        return load_task(name)
    scorers = await compute(lambda: list(map(load_scorer, spec.rewards)))  # a missing one fails at once
    await swarm.transfer.fetch_all([(spec.examples, swarm.chain.voters)], "the task")
    examples = await compute(Examples.read, swarm.store.path(spec.examples))
    return DataTask(name, examples, scorers, spec.max_new_tokens)
