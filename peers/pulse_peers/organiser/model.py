"""Pinning the model that a run starts from."""

import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from pulse_peers.organiser.config import Config
from pulse_swarm.errors import PulseError
from pulse_swarm.models import adapters
from pulse_swarm.models.files import CHECKPOINT_MAP, WEIGHTS, bare_file, processor_files, template_options
from pulse_swarm.protocol.spec import Model, ModelFile
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store

if TYPE_CHECKING:
    from pulse_swarm.models.chat import ChatTokenizer
    from pulse_swarm.sync import Weights


def pin_model(config: Config, home: Home, store: Store, revision: str | None = None) -> tuple[Model, Path]:
    """The model as the run spec names it, and where it lies on this machine."""
    local = Path(config.model).expanduser()
    if weights := bare_file(local):
        return _pin_weights(local.stem if weights == local else local.resolve().name, weights, store), local
    try:
        model, folder = _pin_folder(config.model, revision, home.path / "converted", store)
    finally:
        shutil.rmtree(home.path / "converted", ignore_errors=True)
    if config.chat_template_kwargs or template_options(folder):
        options = tuple(sorted(tokenizer_for(config, folder).options.items()))
        model = model.model_copy(update={"chat_template_kwargs": options})
    return model, folder


def pin_adapter(config: Config, home: Home, store: Store) -> tuple[Model, Model]:
    """The adapter in the config's folder, and the model that it adapts."""
    from pulse_swarm.models import hub
    from pulse_swarm.models.bare import bare_weights
    from pulse_swarm.sync.checkpoint import write_safetensors

    local = Path(config.model).expanduser()
    settings, weights = adapters.read_settings(local), bare_weights(local / adapters.ADAPTER_WEIGHTS)
    name, revision = settings["base_model_name_or_path"], settings.get("revision")
    if revision and not re.fullmatch("[0-9a-f]{40}", str(revision)):
        raise PulseError(
            f"the adapter in {local} names the revision {revision!r}; give a commit's hash, or none"
        )
    try:
        adapted, folder = pin_model(config.model_copy(update={"model": name}), home, store, revision)
        adapters.targets(weights, hub.base_weights(folder, home.path / "converted"), settings)
    except PulseError as error:
        raise PulseError(f"the adapter in {local} has the base model {name!r}: {error}") from None
    finally:
        shutil.rmtree(home.path / "converted", ignore_errors=True)
    settings |= {"base_model_name_or_path": adapted.name, "revision": adapted.revision}
    payloads = {
        adapters.ADAPTER_CONFIG: store.add(lambda file: file.write(adapters.config_file(settings)))[0],
        adapters.ADAPTER_WEIGHTS: store.add(lambda file: write_safetensors(file, weights))[0],
    }
    files = [ModelFile(name=name, payload=payload) for name, payload in payloads.items()]
    return _describe(local.resolve().name, None, files, weights), adapted


def tokenizer_for(config: Config, folder: Path) -> "ChatTokenizer":
    """With the config's template options, over those that an export has from its own run."""
    from pulse_swarm.models.chat import ChatTokenizer

    tokenizer = ChatTokenizer(folder, template_options(folder) | config.chat_template_kwargs)
    tokenizer.require_known_options()
    return tokenizer


def _pin_weights(name: str, path: Path, store: Store) -> Model:
    from pulse_swarm.models.bare import bare_weights
    from pulse_swarm.sync.checkpoint import write_safetensors

    weights = bare_weights(path)
    payload, _ = store.add(lambda file: write_safetensors(file, weights))
    return _describe(name, None, [ModelFile(name=WEIGHTS, payload=payload)], weights)


def _pin_folder(name: str, revision: str | None, cache: Path, store: Store) -> tuple[Model, Path]:
    from pulse_swarm.models import hub

    local = Path(name).expanduser()
    if local.suffix == ".safetensors" and not local.exists():
        raise PulseError(f"there is no file {name}; check the path")
    revision = None if local.is_dir() else revision or hub.resolve_revision(name)
    folder = hub.download(name, revision) if revision else local
    weights = hub.base_weights(folder, cache)
    checkpoint_map = hub.map_to_share(folder, weights)
    files = (
        []
        if revision
        else [_share(path, store) for path in hub.model_files(folder) + processor_files(folder)]
    )
    if checkpoint_map:
        # Peers of the first release fetch this file too, and never read it.
        payload, _ = store.add(lambda file: file.write(checkpoint_map))
        files.append(ModelFile(name=CHECKPOINT_MAP, payload=payload))
    return _describe(name if revision else local.resolve().name, revision, files, weights), folder


def _describe(name: str, revision: str | None, files: list[ModelFile], weights: "Weights") -> Model:
    from pulse_swarm.sync import digest

    return Model(
        name=name,
        revision=revision,
        files=tuple(files),
        digest=digest(weights),
        parameters=sum(tensor.numel() for tensor in weights.values()),
        tensors=len(weights),
    )


def _share(path: Path, store: Store) -> ModelFile:
    def copy(file: BinaryIO) -> None:
        with path.open("rb") as source:
            shutil.copyfileobj(source, file)

    return ModelFile(name=path.name, payload=store.add(copy)[0])
