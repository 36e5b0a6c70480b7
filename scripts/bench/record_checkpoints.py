"""Trains with GRPO on FP32 master weights, and saves the BF16 weights of consecutive late steps."""

import argparse
from pathlib import Path

import torch
from platformdirs import user_cache_path

from pulse_swarm.disk import atomic_file
from pulse_swarm.errors import PulseError
from pulse_swarm.sync.checkpoint import write_safetensors

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = user_cache_path("pulse-swarm") / "checkpoints"
RATES = [1e-6, 3e-6]
# Master weights start at the centres of their BF16 cells, so the first 30 or so steps change too few.
STEPS = [39, 40]


def checkpoint_path(folder: Path, lr: float, step: int) -> Path:
    return folder / f"lr{lr:g}" / f"step{step}.safetensors"


def record(model: str, lr: float, steps: list[int], folder: Path, seed: int = 0) -> None:
    # The benchmark imports this module, and mostly needs no trainer.
    from pulse_swarm.models.devices import pick_device
    from pulse_swarm.models.hub import download, resolve_revision
    from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
    from pulse_swarm.tasks.task import SmallerNumber

    source = Path(model) if Path(model).is_dir() else download(model, resolve_revision(model))
    trainer = GrpoLearner(source, SmallerNumber(), GrpoSettings(lr), pick_device(None), seed)
    for step in range(1, max(steps) + 1):
        print(f"learning rate {lr:g}, step {step}: reward {trainer.step().reward:.2f}", flush=True)
        if step in steps:
            path = checkpoint_path(folder, lr, step)
            path.parent.mkdir(parents=True, exist_ok=True)
            weights = {name: weight.detach().to(torch.bfloat16) for name, weight in trainer.weights.items()}
            with atomic_file(path) as file:
                write_safetensors(file, weights, {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=FOLDER, help="where checkpoints go")
    parser.add_argument("--model", default=MODEL, help="a model's name or folder")
    parser.add_argument("--lr", type=float, nargs="+", default=RATES, help="one run for each")
    parser.add_argument("--steps", type=int, nargs="+", default=STEPS, help="save after these")
    parser.add_argument("--seed", type=int, default=0, help="picks prompts and samples")
    arguments = parser.parse_args()
    for lr in arguments.lr:
        record(arguments.model, lr, arguments.steps, arguments.out, arguments.seed)


if __name__ == "__main__":
    try:
        main()
    except (PulseError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
