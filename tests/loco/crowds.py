"""A crowd whose movements look like gradients, with the real coder and verifier, for the tests of the crowd's rule."""

from dataclasses import replace

import numpy as np
import torch

from pulse_swarm import sync
from pulse_swarm.loco import DitheredWeights, Replica, RoundSettings

H, LR, SHAPE = 4, 2.0**-10, (256, 512)
SETTINGS = RoundSettings("dither", 1.0, 1.0, 0.5, H, 8 * H * LR, LR, max_crowd=64)


def peer(number):
    return number.to_bytes(32)


class Crowd:
    """Each trainer is a function of the crowd that gives its movement for a round, in units of the rate in force."""

    def __init__(self, folder, seed=0):
        self.folder, self.random, self.settings = folder, np.random.default_rng(seed), SETTINGS
        self.base = {"w": torch.from_numpy(0.02 * self.random.standard_normal(SHAPE)).bfloat16()}
        self.replica, self.round, self.held, self.live = Replica(self.base), 0, {}, {}
        self.inputs, self.patch = self.random.standard_normal(SHAPE[1]), np.zeros(SHAPE)

    @property
    def in_force(self):
        return self.settings.at(self.replica.rate_scale)

    def honest(self, steps=H):
        """An outer product, as a layer's gradient is, of which the trainers share a part."""
        slopes = self.slopes + self.random.standard_normal(SHAPE[0])
        inputs = self.inputs + 0.3 * self.random.standard_normal(SHAPE[1])
        return 0.3 * steps * np.sign(np.outer(slopes, inputs))

    def noise(self, size=1):
        return 0.3 * H * size * self.random.standard_normal(SHAPE)

    def offer(self, movements, claims=None):
        """The round's contributions as a commit lists them, from each trainer's movement by its number."""
        self.round, self.slopes, listed = self.round + 1, self.random.standard_normal(SHAPE[0]), []
        for number, move in movements.items():
            if number not in self.held:
                self.live[number] = {"w": self.replica.visible["w"].float()}
                self.held[number] = DitheredWeights(self.replica.visible, self.live[number])
                self.held[number].round = self.round - 1
                self.held[number].scatter(self.in_force, number)
            self.live[number]["w"] += torch.from_numpy(move(self) * self.in_force.lr + np.zeros(SHAPE))
            with open(path := self.folder / str(number), "wb") as file:
                self.held[number].contribute(file, self.round, (claims or {}).get(number, H), self.in_force)
            listed.append((peer(number), path))
        self.held = {number: self.held[number] for number in movements}
        return listed

    def seal(self, listed, rewards=None):
        before = self.replica.copy_of_visible()
        report = self.replica.step(listed, self.round, self.settings, rewards)
        (self.folder / "patch").write_bytes(sync.diff(before, self.replica.visible).data)
        self.patch = (self.replica.visible["w"].double() - before["w"].double()).numpy()
        for held in self.held.values():
            held.settle(True)
            held.apply([self.folder / "patch"], self.round, self.replica.digest)
            held.rescale(self.in_force)
        return report

    def play(self, movements, claims=None, rewards=None):
        return self.seal(self.offer(movements, claims), rewards)

    def amend(self, lr):
        self.settings = replace(self.settings, lr=lr, step_bound=8 * H * lr)


def honest(count):
    return dict.fromkeys(range(count), Crowd.honest)
