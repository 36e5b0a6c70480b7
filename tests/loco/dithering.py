"""Small dithered trainers and verifiers for the tests."""

import numpy as np
import torch

from pulse_swarm import sync
from pulse_swarm.loco import DitheredWeights
from tests.loco.rounds import STEP, flat, settings_for

SETTINGS = settings_for("dither", lr=STEP / 4)


class Trainer(DitheredWeights):
    def __init__(self, base, seed, settings=SETTINGS, device="cpu", folder=None):
        self.w = {name: tensor.float().to(device) for name, tensor in base.items()}
        super().__init__(base, self.w, folder)
        self.settings, self.random = settings, np.random.default_rng([seed, 2])
        self.scatter(settings, seed)

    def train(self, size=STEP, common=0.0):
        """Move at random, and by `common` in every weight. Returns the movement."""
        before = flat(self.w).astype(np.float64)
        for weight in self.w.values():
            moved = size * self.random.standard_normal(weight.shape) + common
            weight += torch.tensor(moved, dtype=torch.float32).to(weight.device)
        return flat(self.w) - before

    def send(self, path, steps=4, round=None):
        with open(path, "wb") as file:
            self.report = self.contribute(file, round or self.round + 1, steps, self.settings)
        return path


def seal(replica, contributions, round, patch, settings=SETTINGS):
    """Take the outer step and write its patch."""
    before = replica.copy_of_visible()
    report = replica.step(contributions, round, settings)
    patch.write_bytes(sync.diff(before, replica.visible).data)
    return report
