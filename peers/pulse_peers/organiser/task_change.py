"""`amend --config`: a run's data, rewards, lengths and batch, from a given round on."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_peers.organiser.config import TASK_KEYS, Config, load_config, read_values
from pulse_peers.organiser.needs import needs_of, remember
from pulse_peers.organiser.sources import pin_task
from pulse_peers.organiser.task import longest_prompt
from pulse_swarm.errors import PulseError
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import fetch_task_file, open_task, refuse_external
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.records import TaskChange
from pulse_swarm.protocol.spec import EXTERNAL, RunSpec, TaskSpec
from pulse_swarm.tasks.rewards.code import tests_of
from pulse_swarm.tasks.rewards.judge import JUDGE

if TYPE_CHECKING:
    from pulse_swarm.net.interfaces import PayloadAccess

log = logging.getLogger(__name__)

BATCH = ("prompts_per_step", "group_size")
CHANGEABLE = ("task", *TASK_KEYS, *BATCH)
_NEW_TASK = ("task", "sources", "environment")  # any of these names what to read
_FLAGS = {
    "lr": "--lr",
    "max_crowd": "--max-crowd",
    "rounds": "--rounds",
    "voters": "--voters",
    "verifiers": "--verifiers",
    "title": "--title",
    "description": "--description",
    "how_to_join": "--how-to-join",
}


@dataclass(frozen=True)
class NewSettings:
    """What the file leaves out stays as it is, but a new task brings its own data settings and rewards."""

    path: Path
    config: Config
    given: frozenset[str]
    start: int | None
    home: Path
    """The run folder, where a new task's private answers go."""

    @classmethod
    def read(cls, path: Path, founded: Path, start: int | None) -> "NewSettings":
        """The file may be an edited copy of the run's own, which is `founded`."""
        values = read_values(path)
        is_new = any(values.get(key) for key in _NEW_TASK)
        config = load_config(path, {"task": None if is_new else path.name})  # any with data will do
        before = load_config(founded, {}) if founded.is_file() else None
        for key in sorted(values.keys() - CHANGEABLE):
            if before is None or getattr(config, key) != getattr(before, key):
                remedy = f"use `amend {_FLAGS[key]}`" if key in _FLAGS else "that takes a new run"
                raise PulseError(f"{path}: --config cannot change {key}; {remedy}")
        if values.keys().isdisjoint(CHANGEABLE):
            raise PulseError(f"{path} changes nothing; it may set {', '.join(CHANGEABLE)}")
        if not is_new and (alone := values.keys() & {*TASK_KEYS} - {"rewards", "max_new_tokens"}):
            raise PulseError(
                f"{path} has {min(alone)} settings but no task; name the data that they apply to"
            )
        if config.task == EXTERNAL:
            raise PulseError("a run cannot change to your own loop; found a new one")
        if is_new:
            config.check_tasks()  # a mistyped name fails before the run is joined
        return cls(path, config, frozenset(values) | ({"task"} if is_new else set()), start, founded.parent)

    async def pin(self, swarm: "PayloadAccess") -> TaskChange:
        """The task's file goes into the swarm's store."""
        chain = swarm.chain
        refuse_external(swarm.run.spec, "change that loop instead")
        start = _first_round(chain, self.start)
        spec = chain.spec_at(start)
        name, task = await self._task(swarm, spec)
        self._note_needs(chain, start, task)
        weights = task.weights if task and task.sources else {}
        # The same task is not named again, whatever its weights, so that scores before and after still compare.
        if (name, task) == (spec.settings.task, spec.task and spec.task.with_weights(weights)):
            name, task = None, None
        batch = {key: getattr(self.config, key) for key in self.given.intersection(BATCH)}
        return TaskChange(start=start, name=name, task=task, weights=tuple(weights.items()), **batch)

    def _note_needs(self, chain: Chain, start: int, task: TaskSpec | None) -> None:
        """A newcomer needs what the open round's task does, and what those still to come do."""
        later = (change.task for change in chain.task_changes if change.start > chain.round)
        known = needs_of(chain.spec_at(chain.round + 1).task).union(*map(needs_of, later))
        if new := needs_of(task) - known:
            log.warning(
                "warning: the new task needs the %s. From round %d, trainers wait until they have installed "
                "that; `invite --line` gives a line that does",
                " and the ".join(f"{kind} {name}" for kind, name in sorted(new)),
                start,
            )
        remember(self.home, known | new)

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
            task, name = await compute(pin_task, config, folder, swarm.store, self.home)
            return name, task
        if old is None:
            raise PulseError(
                f"the task {spec.settings.task} has its own reward and length; name another task"
            )
        before = config.model_copy(update={"max_new_tokens": old.max_new_tokens})
        if longest_prompt(config, folder) < longest_prompt(before, folder):
            raise PulseError(f"some prompts may no longer fit the model; name the task in {self.path} too")
        if config.rewards and (old.sources or any(r.hosted or r.name == JUDGE for r in config.rewards)):
            raise PulseError(
                f"a mix, tools or hosted rewards are read again with new rewards; name the task in {self.path} too"
            )
        rewards = tuple(config.rewards) or old.rewards
        task = old.model_copy(update={"rewards": rewards, "max_new_tokens": config.max_new_tokens})
        spec = spec.model_copy(update={"task": task})
        if config.rewards:
            opened = await compute(open_task, spec, await fetch_task_file(swarm, spec))  # tries their names
            if any(reward.name == "code" for reward in rewards):
                tests_of(opened.held_out()[0])
        return spec.settings.task, task


@dataclass(frozen=True)
class NewWeights:
    """`amend --weights`. The sources that it does not name keep theirs."""

    weights: dict[str, float]
    start: int | None

    @classmethod
    def parse(cls, text: str, start: int | None) -> "NewWeights":
        try:
            items = re.sub(r"\s*=\s*", "=", text).replace(",", " ").split()
            weights = {name: float(value) for name, value in (item.split("=") for item in items)}
            if 0 < len(weights) == len(items) and all(0 <= weight <= 1e6 for weight in weights.values()):
                return cls(weights, start)
        except ValueError:
            pass
        raise PulseError(
            f"--weights cannot be {text[:80]!r}; give each source once, with 0 to a million, as in math=2,code=0.5"
        )

    async def pin(self, swarm: "PayloadAccess") -> TaskChange:
        start = _first_round(swarm.chain, self.start)
        task = swarm.chain.spec_at(start).task
        if not task or not task.parts[0].name:
            raise PulseError("this run's task is not a mix; give `amend --config` a file with [[sources]]")
        if unknown := self.weights.keys() - task.weights.keys():
            raise PulseError(
                f"the run has no source {min(unknown)!r}; its sources are {', '.join(task.weights)}"
            )
        weights = task.weights | self.weights
        if not any(weights.values()):
            raise PulseError("every source would have weight 0; to stop training, use `amend --end`")
        return TaskChange(start=start, weights=tuple(weights.items()))


def _first_round(chain: Chain, asked: int | None) -> int:
    if asked is not None and asked <= chain.round:
        raise PulseError(f"round {asked} is over; give --from-round a later one than {chain.round}")
    return asked or chain.round + 1
