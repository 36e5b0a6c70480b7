"""The input behind the golden contributions. Run as a module to write the files of a new format version."""

from pathlib import Path

import numpy as np
import torch

from pulse_swarm.loco import DitheredWeights, Replica
from pulse_swarm.loco.header import VERSION
from tests.loco.dithering import SETTINGS
from tests.loco.rounds import EXCHANGES, settings_for, write

FOLDER = Path(__file__).parent / "golden_files"
ROUND, STEPS = 7, 3


def scatter(count, salt):
    """Numbers in [-1, 1) from integers alone, which no library version can change."""
    return torch.tensor([(i * i * salt + i * 7919) % 65521 / 32768 - 1 for i in range(count)])


def make_input():
    """A replica and trained weights that give a coded block, an empty one and a raw one."""
    coded = scatter(600, 31) * scatter(600, 57) / 16
    weights = {"coded": coded.view(20, 30), "empty": torch.ones(4), "raw": torch.tensor([0.0, -0.0, 1e-4])}
    replica = Replica({name: tensor.bfloat16() for name, tensor in weights.items()})
    local = {name: tensor.clone() for name, tensor in replica.theta.items()}
    local["coded"] += scatter(600, 101).view(20, 30) * 2**-15
    local["raw"] += torch.from_numpy(np.float32([1e-5, -3e-6, 1.0]))
    return replica, local


def make_dithered_input():
    """The same, with weights that have moved far enough to cross steps."""
    replica, _ = make_input()
    replica.reset(replica.visible | {"raw": torch.tensor([0.0, -0.0, 0.05], dtype=torch.bfloat16)})
    local = {name: tensor.clone() for name, tensor in replica.theta.items()}
    local["coded"] += scatter(600, 101).view(20, 30) * 2**-13
    local["raw"] += torch.from_numpy(np.float32([1e-4, -5e-5, 1.0]))
    return replica, local


def path_of(exchange, version=VERSION):
    return FOLDER / f"{exchange}-{version}.contribution"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for exchange in EXCHANGES:
        replica, local = make_input()
        write(path_of(exchange), replica, settings_for(exchange), local, ROUND, STEPS)
    replica, local = make_dithered_input()
    with path_of("dither").open("wb") as file:
        DitheredWeights(replica.visible, local).contribute(file, ROUND, STEPS, SETTINGS)
