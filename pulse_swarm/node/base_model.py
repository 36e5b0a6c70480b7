"""Getting the run's base model, from the hub or from other peers, and checking that it is the right one."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_swarm.errors import PulseError
from pulse_swarm.models import hub
from pulse_swarm.models.files import WEIGHTS
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.spec import Model
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.sync import Weights, digest
from pulse_swarm.sync.checkpoint import read_checkpoint

if TYPE_CHECKING:
    from pulse_swarm.net.swarm import Swarm

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BaseModel:
    folder: Path
    cache: Path
    bare: bool = False

    def weights(self) -> Weights:
        """Mapped afresh each time, so that the pages go when the caller is done with them."""
        if self.bare:
            return read_checkpoint(self.folder / WEIGHTS)
        return hub.base_weights(self.folder, self.cache)


def open_base_model(model: Model, home: Home, store: Store) -> BaseModel:
    if model.revision:
        folder = hub.download(model.name, model.revision)
    else:
        folder = home.path / "model"
        folder.mkdir(exist_ok=True)
        for file in model.files:
            if not store.holds(file.payload):
                raise PulseError(
                    f"{home.path} lacks the model's {file.name}; join the run once with this home"
                )
            (folder / file.name).unlink(missing_ok=True)
            (folder / file.name).symlink_to(os.path.relpath(store.path(file.payload), folder))
    base = BaseModel(folder, home.path / "converted", model.is_bare)
    if digest(base.weights()) != model.digest:
        raise PulseError(
            f"the weights in {folder} are not the run's base model; delete that folder to fetch them again"
        )
    return base


async def fetch_base_model(swarm: "Swarm") -> BaseModel:
    model = swarm.run.spec.model
    log.info("in run %s; getting %r", swarm.run.id.hex()[:12], model.name)
    await swarm.transfer.fetch_all([(file.payload, swarm.chain.voters) for file in model.files], "the model")
    return await compute(open_base_model, model, swarm.home, swarm.store)
