"""The model and the task that a SOURCE and the task options stand for."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pulse_peers.organiser.config import Config, load_config
from pulse_peers.organiser.task import read_task
from pulse_swarm.errors import PulseError
from pulse_swarm.models import hub
from pulse_swarm.models.files import CONFIG, WEIGHTS
from pulse_swarm.node import process
from pulse_swarm.node.config import PeerConfig, read_join
from pulse_swarm.node.run_task import fetch_task_file, open_task, refuse_external
from pulse_swarm.protocol.spec import EXTERNAL, RunSpec
from pulse_swarm.storage.home import Home, HomeInUse
from pulse_swarm.storage.payloads import Store
from pulse_swarm.tasks.data.sources import kind_of
from pulse_swarm.tasks.task import Task, load_task


@dataclass(frozen=True)
class ModelSource:
    text: str | None
    """A model, an export, a run folder or a join code. With none, the config's model."""
    round: int | None
    home: Path | None

    @property
    def is_run(self) -> bool:
        path = os.path.expanduser(self.text or "")
        if os.path.isdir(path):
            return Home(Path(path)).exists()
        is_code = re.fullmatch(r"\W*pulse\d+-[^/]*", path) is not None
        return is_code or (os.path.isfile(path) and not path.endswith(".safetensors"))


@dataclass(frozen=True)
class Subject:
    name: str
    folder: Path
    task: Task
    config: Config


def find_subject(source: ModelSource, file: Path | None, given: dict[str, Any], scratch: Path) -> Subject:
    """A run brings its own task and settings, unless a config or another task is given."""
    if not source.is_run:
        if source.round is not None or source.home:
            raise PulseError("--round and --home are for a run; give its folder or join code, or drop them")
        config = _checked(load_config(file, given | {"model": source.text}))
        folder = _model_folder(config.model)
        return Subject(config.model, folder, _own_task(config, folder), config)
    own = _checked(load_config(file, given)) if file or "task" in given else None
    spec, name, task_file = _export(source, scratch, with_task=own is None)
    folder = scratch / "model"
    if own:
        return Subject(name, folder, _own_task(own, folder), own)
    config = load_config(None, spec.settings.model_dump() | given)
    if spec.task:
        changes = {"rewards": tuple(config.rewards), "max_new_tokens": config.max_new_tokens}
        task = spec.task.model_copy(update={key: value for key, value in changes.items() if key in given})
        spec = spec.model_copy(update={"task": task})
    return Subject(name, folder, open_task(spec, task_file), config)


def _checked(config: Config) -> Config:
    if config.task == EXTERNAL:
        raise PulseError(
            "`evaluate` needs a model with a tokenizer, and a task; a run for your own loop has none"
        )
    if config.has_data:
        kind_of(config.task)  # a mistyped name fails before the model is fetched
    return config


def _model_folder(name: str) -> Path:
    local = Path(name).expanduser()
    if not local.is_dir():
        return hub.download(name, hub.resolve_revision(name))
    if not (local / CONFIG).is_file():
        raise PulseError(
            f"{name} is neither a model's folder nor a run's, since it has no {CONFIG}; check the path"
        )
    return local


def _own_task(config: Config, folder: Path) -> Task:
    if not config.has_data:
        return load_task(config.task)
    built, summary = read_task(config, folder)
    print(summary, file=sys.stderr)
    return built.task


def _export(source: ModelSource, scratch: Path, with_task: bool) -> tuple[RunSpec, str, Path | None]:
    """Writes the run's model to `scratch`. Returns its spec, the version's name, and where its task file is."""
    from pulse_peers.inference.weights_file import verified_version
    from pulse_peers.organiser.exporting import export_from_home, export_from_swarm, stored_spec

    out, text = scratch / "model", source.text or ""

    def check(spec: RunSpec) -> None:
        if spec.model.is_bare:
            raise PulseError("this run's model is bare weights, with no config or tokenizer to sample with")
        if with_task:
            refuse_external(spec, "give one with --task")

    async def from_swarm(peer: PeerConfig) -> tuple[RunSpec, Path | None]:
        async with peer.join(None) as swarm:
            check(swarm.run.spec)
            await swarm.require_sync()
            spec = swarm.chain.spec_at(swarm.chain.sealed_round if source.round is None else source.round)
            found = spec, await fetch_task_file(swarm, spec) if with_task else None
        await export_from_swarm(peer, out, source.round)
        return found

    def from_home(home: Home) -> tuple[RunSpec, Path | None] | None:
        if not os.path.isdir(home.path) or not (run := home.run()):
            return None
        check(run.spec)
        try:
            export_from_home(home, out, source.round)
        except HomeInUse:
            if not home.join_file.exists():
                raise HomeInUse(f"a peer is running in {text}; stop it, or give the join code") from None
            return None
        written = verified_version(out / WEIGHTS)
        spec = stored_spec(home, written.round if written else 0)
        return spec, Store(home.payloads).path(spec.task.examples) if spec.task else None

    spec, task_file = from_home(Home(Path(text).expanduser())) or process.completed(
        from_swarm(PeerConfig(read_join(text), source.home or scratch / "home"))
    )
    version = verified_version(out / WEIGHTS)
    return spec, spec.model.name + (f" at round {version.round}" if version else ""), task_file
