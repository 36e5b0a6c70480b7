"""The dithered exchange beside DiLoCo, on SmolLM2-135M."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.task import read_task
from pulse_swarm.errors import PulseError
from pulse_swarm.tasks.task import Task, load_task
from scripts.experiments.learning import trial
from scripts.experiments.learning.parts import SMOL, Rows, model_folder
from scripts.experiments.learning.trial import Member, Pretrained, Trial

SEEDS = (1, 2, 3)
EXCHANGES = ("dither", "diloco")
TASKS = {
    "demo": Trial("dither", score_every=10),
    "banking77": Trial("dither", rounds=8, prompts=8, score_every=8),
}
BANKING77 = Path(__file__).parents[3] / "configs" / "banking77.toml"

# In pairs, so that whatever has finished can be compared.
RUNS = {
    f"{task}.{seed}.{exchange}": (task, replace(settings, exchange=exchange, seed=seed))
    for task, settings in TASKS.items()
    for seed in SEEDS
    for exchange in EXCHANGES
}
SINGLE = {
    "demo.low-rate": Trial("dither", rounds=8, lr=1e-6, score_every=8),
    "demo.crashes": Trial("dither", (Member(crashes=3),) * 2, score_every=5),
    "demo.unequal": Trial("dither", (Member(steps=1), Member(steps=12)), score_every=5),
    "demo.100-rounds": Trial("dither", rounds=100, score_every=10),
}
RUNS |= {name: ("demo", settings) for name, settings in SINGLE.items()}
COUNTS, RATES = (1, 2, 4), (2.5e-6, 5e-6, 1e-5)
# One prompt a step makes the task hard for a lone trainer.
RUNS |= {
    f"demo.trainers.{count}.{lr:g}": (
        "demo",
        Trial("dither", (Member(),) * count, rounds=30, lr=lr, prompts=1, score_every=1, goal=0.9),
    )
    for lr in RATES
    for count in COUNTS
}


def _banking77(folder: Path) -> Task:
    data = Path(os.environ.get("BANKING77", "banking77")).resolve()
    if not (data / "train.csv").exists():
        raise PulseError(
            f"{data} has no train.csv: set BANKING77 to the folder with the tutorial's two files"
        )
    config = load_config(BANKING77, {"task": str(data / "train.csv")})
    held_out = config.data.model_copy(update={"held_out": str(data / "test.csv")})
    return read_task(config.model_copy(update={"data": held_out}), folder)[0].task


def run(task: str, settings: Trial, bf16: bool) -> Rows:
    """With `bf16` a CPU computes as a GPU does, which is quicker only if it has BF16 instructions."""
    folder = model_folder(SMOL)
    with ExitStack() as patches:
        for module in ("pulse_swarm.rl.grpo", "scripts.experiments.learning.parts") * bf16:
            patches.enter_context(patch(f"{module}.compute_dtype", lambda _: torch.bfloat16))
        chosen = _banking77(folder) if task == "banking77" else load_task("smaller-number")
        return trial.run(settings, Pretrained(folder, chosen), partial(print, flush=True))
