"""Compiling the coders before the first round, which would wait seconds for them on a cold Numba cache."""

from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch

from pulse_swarm import loco, sync


def warm_up(settings: loco.RoundSettings, device: torch.device) -> None:
    """One whole round on a few thousand weights."""
    before = {"w": torch.linspace(0.01, 1, 4096).bfloat16()}
    replica, settings = loco.Replica(before, device), replace(settings, step_bound=None)
    trained = replica.theta["w"].clone()
    trained[::50] *= 1.02
    with NamedTemporaryFile(prefix="pulse-swarm-") as temporary, open(temporary.name, "wb") as file:
        loco.ErrorBuffer(replica).contribute(file, 1, 1, settings, {"w": trained})
        replica.decoded.clear()  # or the step would not decode
        replica.step([(b"", Path(temporary.name))], 1, settings)
    sync.diff(before, replica.visible)
    replica.state_digest()
