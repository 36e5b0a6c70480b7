"""Small models and contributions for the tests of PULSELoCo."""

import numpy as np
import torch

from pulse_swarm.loco import ErrorBuffer, RoundSettings

EXCHANGES = ["pulse", "pulse-fp32", "dense"]
SHAPES = {"mlp": (67, 45), "bias": (1,), "scalar": (), "empty": (0, 3), "embed": (50, 97), "norm": (64,)}
STEP = 2e-5


def settings_for(exchange="pulse", **changes):
    return RoundSettings(**{"exchange": exchange, "inner_steps": 4, "step_bound": 8 * STEP, **changes})


def make_weights(shapes=SHAPES, seed=0):
    random = np.random.default_rng(seed)
    return {
        name: torch.tensor(0.05 * random.standard_normal(shape)).to(torch.bfloat16)
        for name, shape in shapes.items()
    }


def train(replica, seed, size=STEP):
    random = np.random.default_rng([seed, 1])
    return {
        name: theta
        + torch.tensor(size * random.standard_normal(theta.shape), dtype=torch.float32).to(theta.device)
        for name, theta in replica.theta.items()
    }


def write(path, replica, settings, local, round=1, steps=None, buffer=None):
    with open(path, "wb") as file:
        steps = settings.inner_steps if steps is None else steps
        (buffer or ErrorBuffer(replica)).contribute(file, round, steps, settings, local)
    return path


def flat(tensors):
    return np.concatenate([tensors[name].detach().float().cpu().numpy().ravel() for name in sorted(tensors)])


def state(replica):
    return [flat(part).tobytes() for part in (replica.theta, replica.momentum, replica.visible)]


def sent_by(path, replica):
    """A contribution's values, for every entry of the model."""
    buffer = ErrorBuffer(replica)
    buffer.refund(path)
    return flat(buffer.error)
