"""`amend --config`: a run's data, rewards, lengths and batch, from a given round on."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_peers.organiser.config import Config, load_config, read_values
from pulse_peers.organiser.task import longest_prompt, pin_task
from pulse_swarm.errors import PulseError
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import fetch_task_file, open_task, refuse_external
from pulse_swarm.protocol.records import TaskChange
from pulse_swarm.protocol.spec import EXTERNAL, RunSpec, TaskSpec
from pulse_swarm.tasks.data.sources import kind_of

if TYPE_CHECKING:
    from pulse_swarm.net.interfaces import PayloadAccess

BATCH = ("prompts_per_step", "group_size")
CHANGEABLE = ("task", "data", "rewards", "max_new_tokens", *BATCH)
_FLAGS = {"lr": "--lr", "rounds": "--rounds", "voters": "--voters", "verifiers": "--verifiers"}


@dataclass(frozen=True)
class NewSettings:
    """What the file leaves out stays as it is, but a new task brings its own data settings and rewards."""

    path: Path
    config: Config
    given: frozenset[str]
    start: int | None

    @classmethod
    def read(cls, path: Path, founded: Path, start: int | None) -> "NewSettings":
        """The file may be an edited copy of the run's own, which is `founded`."""
        values = read_values(path)
        config = load_config(path, {"task": None if "task" in values else path.name})  # any with data will do
        before = load_config(founded, {}) if founded.is_file() else None
        for key in sorted(values.keys() - CHANGEABLE):
            if before is None or getattr(config, key) != getattr(before, key):
                remedy = f"use `amend {_FLAGS[key]}`" if key in _FLAGS else "that takes a new run"
                raise PulseError(f"{path}: --config cannot change {key}; {remedy}")
        if values.keys().isdisjoint(CHANGEABLE):
            raise PulseError(f"{path} changes nothing; it may set {', '.join(CHANGEABLE)}")
        if "data" in values and "task" not in values:
            raise PulseError(f"{path} has [data] settings but no task; name the data that they apply to")
        if config.task == EXTERNAL:
            raise PulseError("a run cannot change to your own loop; found a new one")
        if "task" in values and config.has_data:
            kind_of(config.task)  # a mistyped name fails before the run is joined
        return cls(path, config, frozenset(values), start)

    async def pin(self, swarm: "PayloadAccess") -> TaskChange:
        """The task's file goes into the swarm's store."""
        chain = swarm.chain
        refuse_external(swarm.run.spec, "change that loop instead")
        if self.start is not None and self.start <= chain.round:
            raise PulseError(f"round {self.start} is over; give --from-round a later one than {chain.round}")
        start = self.start or chain.round + 1
        spec = chain.spec_at(start)
        name, task = await self._task(swarm, spec)
        if (name, task) == (spec.settings.task, spec.task):  # so that scores before and after still compare
            name, task = None, None
        batch = {key: getattr(self.config, key) for key in self.given.intersection(BATCH)}
        return TaskChange(start=start, name=name, task=task, **batch)

    async def _task(self, swarm: "PayloadAccess", spec: RunSpec) -> tuple[str | None, TaskSpec | None]:
        from pulse_swarm.node.base_model import fetch_base_model

        config, old = self.config, spec.task
        if self.given.isdisjoint(("task", "rewards", "max_new_tokens")):
            return None, None
        if not config.has_data:
            return config.task, None
        if old and "max_new_tokens" not in self.given:
            config = config.model_copy(update={"max_new_tokens": old.max_new_tokens})
        folder = (await fetch_base_model(swarm)).folder
        if "task" in self.given:
            task, name = await compute(pin_task, config, folder, swarm.store)
            return name, task
        if old is None:
            raise PulseError(
                f"the task {spec.settings.task} has its own reward and length; name another task"
            )
        before = config.model_copy(update={"max_new_tokens": old.max_new_tokens})
        if longest_prompt(config, folder) < longest_prompt(before, folder):
            raise PulseError(f"some prompts may no longer fit the model; name the task in {self.path} too")
        rewards = tuple(config.rewards) or old.rewards
        task = old.model_copy(update={"rewards": rewards, "max_new_tokens": config.max_new_tokens})
        spec = spec.model_copy(update={"task": task})
        await compute(open_task, spec, await fetch_task_file(swarm, spec))  # which tries the rewards' names
        return spec.settings.task, task
