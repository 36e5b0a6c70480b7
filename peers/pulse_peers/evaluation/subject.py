"""Finding what `evaluate` measures: the model that its SOURCE names, and the task that its options describe."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pulse_peers.organiser.config import Config, load_config
from pulse_peers.organiser.model import find_base, find_model
from pulse_peers.organiser.sources import as_task, read_sources, summary_of
from pulse_swarm.errors import PulseError
from pulse_swarm.models import adapters
from pulse_swarm.models.files import CONFIG
from pulse_swarm.node.run_task import open_task, refuse_external
from pulse_swarm.protocol.spec import EXTERNAL, RunSpec
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.tasks.task import Task, load_task


@dataclass(frozen=True)
class Subject:
    name: str
    folder: Path
    adapter: Path | None
    """A LoRA adapter's folder, to apply to the model."""
    task: Task
    config: Config


def find_subject(
    source: str | None,
    round: int | None,
    home: Path | None,
    file: Path | None,
    given: dict[str, Any],
    scratch: Path,
) -> Subject:
    """`source` is a model, an adapter, a run folder or a join code. With none, it is the config's model.

    A run brings its own task and settings, unless a config `file` or another task is `given`.
    """
    if source and _is_run(os.path.expanduser(source)):
        own = _checked(load_config(file, given)) if file or "task" in given else None
        return _from_run(source, round, home, own, given, scratch)
    if round is not None or home:
        raise PulseError("--round and --home are for a run; give its folder or join code, or drop them")
    if source and adapters.is_adapter(adapter := Path(source).expanduser()):
        if not file and "task" not in given:
            raise PulseError(
                f"{source} is a LoRA adapter, which has no task of its own; give one with --task"
            )
        config, (*_, folder) = _checked(load_config(file, given)), find_base(adapter, scratch)
        return Subject(source, folder, adapter, _own_task(config, folder), config)
    config = _checked(load_config(file, given | {"model": source}))
    _, folder = find_model(config.model)
    if not (folder / CONFIG).is_file():
        raise PulseError(f"{folder} is neither a model's folder nor a run's, since it has no {CONFIG}")
    return Subject(config.model, folder, None, _own_task(config, folder), config)


def _is_run(source: str) -> bool:
    if os.path.isdir(source):
        return Home(Path(source)).exists()
    is_code = re.fullmatch(r"\W*pulse\d+-[^/]*", source) is not None
    return is_code or (os.path.isfile(source) and not source.endswith(".safetensors"))


def _from_run(
    source: str,
    round: int | None,
    home: Path | None,
    own: Config | None,
    given: dict[str, Any],
    scratch: Path,
) -> Subject:
    from pulse_peers.organiser.exporting import export
    from pulse_swarm.node.base_model import open_base_model

    def check(spec: RunSpec) -> None:
        if spec.model.is_bare:
            raise PulseError("this run's model is bare weights, with no config or tokenizer to sample with")
        if not own:
            refuse_external(spec, "give one with --task")

    folder, adapter = scratch / "model", None
    written = export(source, folder, round, False, home or scratch / "home", check)
    spec, name = written.spec, f"{written.spec.model.name} at round {written.round}"
    store = Store(written.home.payloads)
    if spec.adapts:
        frozen = open_base_model(spec.adapts, Home(scratch / "frozen"), store).folder
        adapter, folder = folder, adapters.base_folder_for(folder, frozen, scratch / "adapted")
    if own:
        return Subject(name, folder, adapter, _own_task(own, folder), own)
    config = load_config(None, spec.settings.model_dump() | given)
    if spec.task and spec.task.sources and "rewards" in given:
        raise PulseError(
            "--reward cannot replace those of a mix, or of a task with tools or hosted rewards; give --config"
        )
    if spec.task:
        changes = {"rewards": tuple(config.rewards), "max_new_tokens": config.max_new_tokens}
        task = spec.task.model_copy(update={key: value for key, value in changes.items() if key in given})
        spec = spec.model_copy(update={"task": task})
    task_file = store.path(spec.task.examples) if spec.task else None
    return Subject(name, folder, adapter, open_task(spec, task_file, Path(source).expanduser()), config)


def _checked(config: Config) -> Config:
    if config.task == EXTERNAL:
        raise PulseError(
            "`evaluate` needs a model with a tokenizer, and a task; a run for your own loop has none"
        )
    config.check_tasks()  # a mistyped name fails before the model is fetched
    return config


def _own_task(config: Config, folder: Path) -> Task:
    if not config.has_data:
        return load_task(config.task)
    sources = read_sources(config, folder)
    print(summary_of(sources), file=sys.stderr)
    return as_task(config, sources)
