"""Getting the run's base model, from the hub or from other peers, and checking that it is the right one."""

import json
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.models import hub
from pulse_swarm.models.adapters import ADAPTER_WEIGHTS, is_adapter
from pulse_swarm.models.files import TEMPLATE_OPTIONS, WEIGHTS, model_files, processor_files
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.spec import Model
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.sync import Weights, digest
from pulse_swarm.sync.checkpoint import read_checkpoint

if TYPE_CHECKING:
    from pulse_swarm.net.interfaces import PayloadAccess

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BaseModel:
    folder: Path
    cache: Path
    bare: bool = False
    without_head: bool = False

    def weights(self) -> Weights:
        """Mapped afresh each time, so that the pages go when the caller is done with them."""
        if self.bare:
            return read_checkpoint(self.folder / WEIGHTS)
        if is_adapter(self.folder):
            return read_checkpoint(self.folder / ADAPTER_WEIGHTS)
        weights = hub.base_weights(self.folder, self.cache)
        return {name: t for name, t in weights.items() if not (self.without_head and name == hub.HEAD)}


def open_base_model(model: Model, home: Home, store: Store, place: str = "model") -> BaseModel:
    folder = origin = hub.download(model.name, model.revision) if model.revision else home.path / place
    if model.files or model.chat_template_kwargs:
        folder = home.path / place
        links = (
            {path.name: path for path in model_files(origin) + processor_files(origin)}
            if model.revision
            else {}
        )
        for file in model.files:
            if not store.holds(file.payload):
                raise PulseError(
                    f"{home.path} lacks the model's {file.name}; join the run once with this home"
                )
            links[file.name] = Path(os.path.relpath(store.path(file.payload), folder))
        _link(folder, links)
    if model.chat_template_kwargs:
        write_atomically(folder / TEMPLATE_OPTIONS, json.dumps(dict(model.chat_template_kwargs)).encode())
    base = BaseModel(folder, home.path / "converted", model.is_bare)
    # Some stored runs leave out an output layer that the config calls tied, even where it differs.
    base = replace(base, without_head=len(base.weights()) == model.tensors + 1)
    if digest(base.weights()) != model.digest:
        raise PulseError(
            f"the weights in {origin} are not the run's base model; delete that folder to fetch them again"
        )
    return base


def _link(folder: Path, targets: dict[str, Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, target in targets.items():
        if not (folder / name).is_symlink() or (folder / name).readlink() != target:
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(target)


async def fetch_base_model(swarm: "PayloadAccess") -> BaseModel:
    """The starting point of what the run trains: a whole model, or in a LoRA run the adapter."""
    return await _fetch(swarm, swarm.run.spec.model, "model")


async def fetch_whole_model(swarm: "PayloadAccess") -> BaseModel:
    """The run's whole base model. In a LoRA run, that is the frozen model under the adapter."""
    adapted = swarm.run.spec.adapts
    return await (_fetch(swarm, adapted, "model/adapted") if adapted else fetch_base_model(swarm))


async def _fetch(swarm: "PayloadAccess", model: Model, place: str) -> BaseModel:
    log.info("in run %s; getting %r", swarm.run.id.hex()[:12], model.name)
    await swarm.transfer.fetch_all([(file.payload, swarm.chain.voters) for file in model.files], "the model")
    return await compute(open_base_model, model, swarm.home, swarm.store, place)
