"""Getting the run's task, with its file from other peers and its rewards from this machine."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from pulse_swarm.concurrency import Notice, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.hosting.private import PrivateFolder
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.spec import EXTERNAL, RunSpec
from pulse_swarm.tasks.assembly import HostedScoring, assemble
from pulse_swarm.tasks.data.task_file import Examples
from pulse_swarm.tasks.task import NotInstalled, Task, load_task

if TYPE_CHECKING:
    from pulse_swarm.net.interfaces import PayloadAccess, ServerAccess

SYNC_SECONDS, RETRY_SECONDS = 5.0, 2.0


def refuse_publishing(spec: RunSpec, command: str) -> None:
    if not spec.exchange.has_outer_step:
        raise PulseError(
            f"one trainer publishes this run's versions from its own loop, so there is nothing to {command}; "
            "join with `serve` or `follow`"
        )


def refuse_external(spec: RunSpec, remedy: str) -> None:
    if spec.settings.task == EXTERNAL:
        raise PulseError(f"this run has no task, since its trainers bring their own loop; {remedy}")


class RunTask:
    """The task of one round, and the spec as the owner has amended it for that round."""

    def __init__(self, swarm: "ServerAccess", spec: RunSpec, task: Task) -> None:
        self._swarm, self.spec, self.task = swarm, spec, task
        self._lacking = Notice("the new task has arrived")

    @classmethod
    async def fetch(cls, swarm: "ServerAccess") -> Self:
        """The task of the round that is open now."""
        await swarm.sync(SYNC_SECONDS)  # a newcomer should need no task that the run has left behind
        spec = swarm.chain.spec_at(swarm.chain.round + 1)
        return cls(swarm, spec, await _fetch_task(swarm, spec))

    async def move_to(self, round: int) -> bool:
        """Whether anything has changed. The files of later tasks are fetched meanwhile."""
        from pulse_swarm.net.transfer.download import Unavailable

        swarm, chain = self._swarm, self._swarm.chain
        later = [
            change.task.examples for change in chain.task_changes if change.task and change.start > round
        ]
        swarm.transfer.want("tasks", dict.fromkeys(later, frozenset(chain.voters)), background=True)
        if (spec := chain.spec_at(round)) == self.spec:
            return False
        if (spec.task, spec.settings.task) != (self.spec.task, self.spec.settings.task):

            async def load() -> Task:
                return await _fetch_task(swarm, spec)

            def lacking(error: Exception) -> None:
                self._lacking.set(f"waiting for the task of round {round}: {error}")

            self.task = await retry(
                load, Unavailable, OSError, NotInstalled, seconds=RETRY_SECONDS, on_error=lacking
            )
        self._lacking.set(None)
        self.spec = spec
        return True


async def fetch_task_file(swarm: "PayloadAccess", spec: RunSpec) -> Path | None:
    """None for a built-in task."""
    if (task := spec.task) is None:
        return None
    await swarm.transfer.fetch_all([(task.examples, swarm.chain.voters)], "the task")
    return swarm.store.path(task.examples)


async def _fetch_task(swarm: "ServerAccess", spec: RunSpec) -> Task:
    from pulse_swarm.hosting.client import HostClient

    hosted = HostClient(swarm, spec.task).score if spec.task and spec.task.hosting else None
    return await compute(open_task, spec, await fetch_task_file(swarm, spec), swarm.home.path, hosted)


def open_task(
    spec: RunSpec, file: Path | None, home: Path | None = None, hosted: HostedScoring | None = None
) -> Task:
    """Hosted rewards run in this process if `home` has their folder, and otherwise through `hosted`."""
    if spec.task is None or file is None:
        return load_task(spec.settings.task)
    if home and (hosting := spec.task.hosting) and PrivateFolder(home).holds(hosting.task):
        hosted = PrivateFolder(home).open(hosting.task).score_examples
    return assemble(spec.settings.task, spec.task, Examples.read(file), hosted)
