"""`init`: pin the model, sign the run spec, and lay out the run folder."""

import secrets
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from pulse_peers.organiser.config import Config, parse_verifiers, parse_voters, render
from pulse_peers.organiser.task import pin_task
from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.models.files import WEIGHTS
from pulse_swarm.node.disk_needs import DISK_BYTES_PER_PARAMETER
from pulse_swarm.protocol.invites import Invite
from pulse_swarm.protocol.spec import Model, ModelFile, Run, RunSpec, SignedSpec
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home, create_key
from pulse_swarm.storage.payloads import Store
from pulse_swarm.tasks.data.sources import kind_of

if TYPE_CHECKING:
    from pulse_swarm.sync import Weights

PATCH_BYTES_PER_PARAMETER = 2.02  # of one that stores every block raw


def found_run(folder: Path, config: Config) -> Run:
    """The folder is left as it was found unless the run is founded whole."""
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(path.suffix != ".toml" for path in folder.iterdir())):
        raise PulseError(f"{folder} is not empty; name a new folder for a new run")
    if config.has_data:
        kind_of(config.task)  # a mistyped name fails before the model is fetched
    if config.exchange == "publish" and (config.verifiers or config.open):
        raise PulseError("no peer can verify a publisher's weights; remove verifiers and open")
    if config.open and not config.verifiers:
        raise PulseError("an open run needs verifiers, or strangers could outvote its trainers; name some")
    before = set(folder.iterdir()) if existed else set()
    try:
        home = Home(folder)
        with home.locked():
            return _found(home, config)
    except BaseException:
        for path in set(folder.iterdir()) - before if folder.is_dir() else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not existed and folder.is_dir():
            folder.rmdir()
        raise


def _found(home: Home, config: Config) -> Run:
    from pulse_swarm.loco import max_contribution_size

    voters = parse_voters(config.voters, home.identity().id)
    verifiers = parse_verifiers(config.verifiers)
    store = Store(home.payloads)
    local = Path(config.model).expanduser()
    task, settings = None, config.settings()
    if local.is_file():
        model = _pin_weights(local, store)
    else:
        model, folder = _pin_model(config.model, home, store)
        if config.has_data:
            task, name = pin_task(config, folder, store)
            settings = settings.model_copy(update={"task": name})
            config = config.model_copy(update={"rewards": list(task.rewards)})
    if config.exchange == "publish":
        largest = model.max_size(PATCH_BYTES_PER_PARAMETER)
    else:
        largest = max_contribution_size(model.parameters, model.tensors, config.exchange)
    owner = create_key(home.owner_key)
    spec = RunSpec(
        codec=1,
        owner=owner.id,
        model=model,
        settings=settings,
        voters=voters,
        verifiers=verifiers,
        max_contribution=largest,
        task=task,
    )
    run = Run.open(SignedSpec.by(owner, spec.with_codec_needed()))
    History(home.log, run).close()
    home.save("invite", Invite.issue(owner, run.id, secrets.token_bytes(16), "trainer", 0))
    if not (record := home.path / "run.toml").exists():
        write_atomically(record, render(config).encode())
    home.save("spec", run.signed)
    return run


def _pin_weights(path: Path, store: Store) -> Model:
    from pulse_swarm.models.bare import bare_weights
    from pulse_swarm.sync.checkpoint import write_safetensors

    weights = bare_weights(path)
    payload, _ = store.add(lambda file: write_safetensors(file, weights))
    return _describe(path.stem, None, (ModelFile(name=WEIGHTS, payload=payload),), weights)


def _pin_model(name: str, home: Home, store: Store) -> tuple[Model, Path]:
    from pulse_swarm.models import hub

    local = Path(name).expanduser()
    if local.suffix == ".safetensors" and not local.exists():
        raise PulseError(f"there is no file {name}; check the path")
    revision = None if local.is_dir() else hub.resolve_revision(name)
    folder = hub.download(name, revision) if revision else local
    weights = hub.base_weights(folder, home.path / "converted")
    files = () if revision else tuple(_share(path, store) for path in hub.model_files(folder))
    model = _describe(name if revision else local.resolve().name, revision, files, weights)
    shutil.rmtree(home.path / "converted", ignore_errors=True)
    return model, folder


def _describe(name: str, revision: str | None, files: tuple[ModelFile, ...], weights: "Weights") -> Model:
    from pulse_swarm.sync import digest

    return Model(
        name=name,
        revision=revision,
        files=files,
        digest=digest(weights),
        parameters=sum(tensor.numel() for tensor in weights.values()),
        tensors=len(weights),
    )


def _share(path: Path, store: Store) -> ModelFile:
    def copy(file: BinaryIO) -> None:
        with path.open("rb") as source:
            shutil.copyfileobj(source, file)

    return ModelFile(name=path.name, payload=store.add(copy)[0])


def disk_needed(run: Run) -> int:
    return DISK_BYTES_PER_PARAMETER * run.spec.model.parameters + sum(ref.size for ref in run.spec.files)
