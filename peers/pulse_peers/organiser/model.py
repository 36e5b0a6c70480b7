"""Pinning the model that a run starts from: by a Hugging Face revision, or by files that the swarm shares."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from pulse_peers.organiser.config import Config
from pulse_swarm.errors import PulseError
from pulse_swarm.models import adapters, hub
from pulse_swarm.models.files import (
    CHECKPOINT_MAP,
    TEMPLATE_OPTIONS,
    WEIGHTS,
    bare_file,
    processor_files,
    read_json,
    template_options,
)
from pulse_swarm.protocol.spec import Model, ModelFile
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store

if TYPE_CHECKING:
    from pulse_swarm.models.chat import ChatTokenizer
    from pulse_swarm.sync import Weights

_WRITTEN_ANEW = (adapters.BASE_DIGEST, TEMPLATE_OPTIONS)  # an export has those of its own run


def pin_model(config: Config, home: Home, store: Store) -> tuple[Model, Path]:
    """The model as the run spec names it, and where it lies on this machine."""
    local = Path(config.model).expanduser()
    if weights := bare_file(local):
        return _pin_weights(local.stem if weights == local else local.resolve().name, weights, store), local
    with TemporaryDirectory(dir=home.path) as scratch:
        model, folder = _pin_folder(config.model, None, Path(scratch), store)
    return _with_template_options(model, config, folder), folder


def pin_adapter(config: Config, home: Home, store: Store) -> tuple[Model, Model]:
    """The adapter in the config's folder, with any tokenizer beside it, and the model that it adapts."""
    local = Path(config.model).expanduser()
    with TemporaryDirectory(dir=home.path) as scratch:
        name, revision, folder = find_base(local, Path(scratch))
        base, _ = _pin_folder(name, revision, Path(scratch), store)
        settings = adapters.read_settings(local) | {
            "base_model_name_or_path": base.name,
            "revision": revision,
        }
        files = [
            _store(adapters.ADAPTER_CONFIG, adapters.config_file(settings), store),
            _store(adapters.BASE_DIGEST, json.dumps({"digest": base.digest.hex()}).encode(), store),
            *(
                _share(path, store)
                for path in adapters.companion_files(local)
                if path.name not in _WRITTEN_ANEW
            ),
        ]
        adapter = _pin_weights(local.resolve().name, local / adapters.ADAPTER_WEIGHTS, store, files)
        return _with_template_options(adapter, config, folder), base


def find_base(adapter: Path, scratch: Path) -> tuple[str, str | None, Path]:
    """The name and revision of the model that an adapter adapts, and a folder of it with the adapter's tokenizer.

    An adapter that a run has exported names its base by content too, and any other model is refused.
    """
    from pulse_swarm.models.bare import bare_weights
    from pulse_swarm.sync import digest

    settings, record = adapters.read_settings(adapter), adapter / adapters.BASE_DIGEST
    name, revision = settings["base_model_name_or_path"], settings.get("revision")
    try:
        if revision and not re.fullmatch("[0-9a-f]{40}", str(revision)):
            raise PulseError(f"its revision is {revision!r}; give a commit's hash, or none")
        revision, folder = find_model(name, revision)
        base = hub.base_weights(folder, scratch)
        adapters.targets(bare_weights(adapter / adapters.ADAPTER_WEIGHTS), base, settings)
        if record.is_file() and read_json(record).get("digest") != digest(base).hex():
            raise PulseError("it was trained on other weights; correct base_model_name_or_path")
    except PulseError as error:
        raise PulseError(f"the adapter in {adapter} has the base model {name!r}: {error}") from None
    return name, revision, adapters.base_folder_for(adapter, folder, scratch / "adapted")


def find_model(name: str, revision: str | None = None) -> tuple[str | None, Path]:
    """The revision and the folder of a Hugging Face model, which is downloaded. A local folder has no revision."""
    local = Path(name).expanduser()
    if local.suffix == ".safetensors" and not local.exists():
        raise PulseError(f"there is no file {name}; check the path")
    if local.is_dir():
        return None, local
    revision = revision or hub.resolve_revision(name)
    return revision, hub.download(name, revision)


def tokenizer_for(config: Config, folder: Path) -> "ChatTokenizer":
    """With the config's template options, over those that an export has from its own run."""
    from pulse_swarm.models.chat import ChatTokenizer

    tokenizer = ChatTokenizer(folder, template_options(folder) | config.chat_template_kwargs)
    tokenizer.require_known_options()
    return tokenizer


def _with_template_options(model: Model, config: Config, folder: Path) -> Model:
    if not config.chat_template_kwargs and not template_options(folder):
        return model
    options = tuple(sorted(tokenizer_for(config, folder).options.items()))
    return model.model_copy(update={"chat_template_kwargs": options})


def _pin_weights(name: str, path: Path, store: Store, adapter_files: Sequence[ModelFile] = ()) -> Model:
    from pulse_swarm.models.bare import bare_weights
    from pulse_swarm.sync.checkpoint import write_safetensors

    weights = bare_weights(path)
    payload, _ = store.add(lambda file: write_safetensors(file, weights))
    stored = ModelFile(name=adapters.ADAPTER_WEIGHTS if adapter_files else WEIGHTS, payload=payload)
    return _describe(name, None, [*adapter_files, stored], weights)


def _pin_folder(name: str, revision: str | None, cache: Path, store: Store) -> tuple[Model, Path]:
    revision, folder = find_model(name, revision)
    weights = hub.base_weights(folder, cache)
    shared = [] if revision else hub.model_files(folder) + processor_files(folder)
    files = [_share(path, store) for path in shared]
    if checkpoint_map := hub.map_to_share(folder, weights):
        files.append(_store(CHECKPOINT_MAP, checkpoint_map, store))
    return _describe(name if revision else folder.resolve().name, revision, files, weights), folder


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
    with path.open("rb") as source:
        return ModelFile(name=path.name, payload=store.add(lambda file: shutil.copyfileobj(source, file))[0])


def _store(name: str, content: bytes, store: Store) -> ModelFile:
    return ModelFile(name=name, payload=store.add(lambda file: file.write(content))[0])
