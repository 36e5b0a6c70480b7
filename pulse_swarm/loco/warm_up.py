"""Compiling the coders before the first round, which would wait seconds for them on a cold Numba cache."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from pulse_swarm import loco, sync


def warm_up(settings: loco.RoundSettings, device: torch.device) -> None:
    """One whole round on a few thousand weights."""
    before = {"w": torch.linspace(0.01, 1, 4096).bfloat16()}
    replica, settings = loco.Replica(before, device), replace(settings, step_bound=None)
    trained = replica.theta["w"].clone()
    trained[::50] *= 1.02
    with TemporaryDirectory(prefix="pulse-swarm-") as folder:
        contribution, patch_file = Path(folder, "contribution"), Path(folder, "patch")
        held = None if settings.rules.has_error_buffer else loco.DitheredWeights(before, {"w": trained})
        with contribution.open("wb") as file:
            if held:
                held.contribute(file, 1, 1, settings)
            else:
                loco.ErrorBuffer(replica).contribute(file, 1, 1, settings, {"w": trained})
        replica.decoded.clear()  # or the step would not decode
        replica.step([(b"", contribution)], 1, settings)
        patch = sync.diff(before, replica.visible)
        if held:
            patch_file.write_bytes(patch.data)
            held.apply([patch_file], 1, patch.result)
    replica.state_digest()
