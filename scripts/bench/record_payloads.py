"""Runs PULSELoCo with one trainer, and saves the contributions of its last rounds and the last round's patch."""

import argparse
from pathlib import Path

from platformdirs import user_cache_path

from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = user_cache_path("pulse-swarm") / "payloads"
LR = 1e-6
INNER_STEPS = 8
# Weights start at the centres of their BF16 cells, so the first 30 or so steps send too little.
ROUNDS = 8
KEPT = 4
PROMPTS, SAMPLES = 4, 16


def contribution_paths(folder: Path) -> list[Path]:
    return [folder / f"contribution{round}" for round in range(ROUNDS - KEPT + 1, ROUNDS + 1)]


def patch_path(folder: Path) -> Path:
    return folder / f"patch{ROUNDS}"


def record(folder: Path) -> None:
    # The benchmark imports this module, and mostly needs no trainer.
    import torch

    from pulse_swarm import loco, sync
    from pulse_swarm.models.devices import pick_device
    from pulse_swarm.models.hub import download, resolve_revision
    from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
    from pulse_swarm.tasks.task import SmallerNumber

    folder.mkdir(parents=True, exist_ok=True)
    source, device = download(MODEL, resolve_revision(MODEL)), pick_device(None)
    learner = GrpoLearner(source, SmallerNumber(), GrpoSettings(LR, PROMPTS, SAMPLES), device, 0)
    weights = {name: weight.detach().to("cpu", torch.bfloat16) for name, weight in learner.weights.items()}
    replica = loco.Replica(weights, device)
    errors = loco.ErrorBuffer(replica)
    settings = loco.RoundSettings(inner_steps=INNER_STEPS, step_bound=8 * INNER_STEPS * LR)
    for round in range(1, ROUNDS + 1):
        learner.load(replica.theta)
        reward = sum(learner.step().reward for _ in range(INNER_STEPS)) / INNER_STEPS
        path = folder / f"contribution{round}"
        with path.open("wb") as file:
            report = errors.contribute(file, round, INNER_STEPS, settings, learner.weights)
        for name, tensor in replica.visible.items():
            weights[name].copy_(tensor)
        if not replica.step([(bytes(32), path)], round, settings).counted:
            raise PulseError(f"the contribution of round {round} was left out; this is a bug")
        share, size = report.sent / report.total, path.stat().st_size
        print(f"round {round}: reward {reward:.2f}, sent {share:.2%} of entries in {size} bytes", flush=True)
    write_atomically(patch_path(folder), sync.diff(weights, replica.visible).data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=FOLDER, help=f"where payloads go (default: {FOLDER})")
    try:
        record(parser.parse_args().out)
    except (PulseError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
