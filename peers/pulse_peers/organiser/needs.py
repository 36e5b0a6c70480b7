"""What a run's task needs beyond pulse-swarm itself: extras, and the packages of its rewards and tools."""

import json
from collections.abc import Iterator
from importlib.metadata import Distribution, entry_points
from pathlib import Path

from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import TaskSpec
from pulse_swarm.storage.home import Home
from pulse_swarm.tasks.rewards.checks import BUILT_IN
from pulse_swarm.tasks.tools.loading import ENVIRONMENT, PYTHON

Need = tuple[str, str]
"""A kind (extra, reward, tool or environment) and a name."""

_AMENDED = "needs.json"  # since `invite` works offline, and the run folder may not have the newest log


def needs_of(task: TaskSpec | None) -> set[Need]:
    needs = set[Need]()
    for source in task.parts if task else ():
        rewards = {reward.name for reward in source.rewards if not reward.hosted}
        needs |= {("extra", name) for name in rewards & {"code", "gym"}}
        needs |= {("reward", name) for name in rewards - {*BUILT_IN, ENVIRONMENT}}
        needs |= {("extra", "code") if name == PYTHON else ("tool", name) for name in source.tools}
        needs |= {("environment", source.environment)} if source.environment else set()
    return needs


def needs_of_run(folder: Path) -> set[Need]:
    """Of the task that the run was founded with, or else of the newest ones that `amend` gave it."""
    if (folder / _AMENDED).is_file():
        return {(kind, name) for kind, name in json.loads((folder / _AMENDED).read_bytes())}
    run = Home(folder).run()
    return needs_of(run.spec.task if run else None)


def remember(folder: Path, needs: set[Need]) -> None:
    write_atomically(folder / _AMENDED, json.dumps(sorted(needs)).encode())


def distributions(needs: set[Need]) -> Iterator[Distribution]:
    """The installed packages that offer them."""
    for kind, name in sorted(need for need in needs if need[0] != "extra"):
        point = next(iter(entry_points(group=f"pulse_swarm.{kind}s", name=name)), None)
        if point is None or point.dist is None:
            raise PulseError(f"the run's {kind} {name!r} is not installed here; name its package with --with")
        yield point.dist
