"""Peak memory of a round in each arrangement at two sizes, and the straight line through the two."""

import multiprocessing
import random
import threading
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from math import log
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from pulse_swarm.loco import DitheredWeights, RoundSettings
from pulse_swarm.rl.arrangement import ARRANGEMENTS, Arrangement
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.rl.rollouts import Group, Rollout
from pulse_swarm.sync.checkpoint import read_checkpoint
from scripts.bench.bench_memory import own_memory
from scripts.gpu_check.machine import write_model
from scripts.gpu_check.rounds import EXAMPLE, LR, STEPS, Lottery
from tests.gpu.simulated import tensor
from tests.gpu.simulated.card import card

# Widths and vocabularies. Embeddings have the share that they have in Qwen2.5-1.5B.
SIZES, LAYERS, TOKENS = ((384, 8192), (768, 16384)), 6, 1024
LARGE = {"1.5B": 1.54e9, "4B": 4.02e9, "7B": 7.62e9}


def sampled(learner: GrpoLearner) -> np.ndarray:
    return torch.cat([weight.view(-1)[::101].cpu() for _, weight in sorted(learner.weights.items())]).numpy()


def watch_host() -> list[int]:
    """A growing list of readings. None is taken within a simulated operator, whose work a real card would hold."""
    readings, between, compute = [0], threading.RLock(), tensor.compute

    def computing(*args: Any, **kwargs: Any) -> Any:
        with between:
            return compute(*args, **kwargs)

    def watch() -> None:
        while not time.sleep(0.02):
            if between.acquire(blocking=False):
                used = card.used
                readings.append(own_memory() - max(used, card.used))
                between.release()

    tensor.compute = computing
    threading.Thread(target=watch, daemon=True).start()
    return readings


def one_round(model: Path, arrangement: Arrangement) -> tuple[np.ndarray, np.ndarray]:
    """Bytes on the card between steps and at most, on the host and in mapped files; and some of the update."""
    draw, folder = random.Random(0), model.parent
    settings = GrpoSettings(LR, prompts_per_step=1, group_size=2)
    learner = GrpoLearner(model, Lottery(TOKENS), settings, "cuda", 0, None, arrangement, folder)
    learner._reader.checkpointing, learner._reader.micro_batch_tokens = True, TOKENS  # as on the least card

    host = watch_host()
    base, exchange = (
        read_checkpoint(model / "model.safetensors"),
        RoundSettings("dither", inner_steps=STEPS, lr=LR),
    )
    held = DitheredWeights(base, learner.weights, folder if arrangement == "disk" else None)
    held.scatter(exchange, 0)
    start = sampled(learner)
    for _ in range(STEPS):
        tokens = [draw.choices(range(1, learner.vocabulary), k=TOKENS) for _ in range(2)]
        rollouts = [Rollout([1, 2, 3], own, [-log(learner.vocabulary)] * TOKENS) for own in tokens]
        learner.step([Group(EXAMPLE, rollouts)])
    with open(folder / "contribution", "wb") as file:
        held.contribute(file, 1, STEPS, exchange)
    maps = psutil.Process().memory_maps()
    mapped = sum(each.size for each in maps if Path(each.path).parent == folder)
    with learner._master.rounded():
        resting = card.used
    return np.array([resting, card.peak, max(host), mapped]), sampled(learner) - start


def run(folder: Path) -> None:
    parameters, found = [], {arrangement: [] for arrangement in ARRANGEMENTS}
    print("| parameters | arrangement | card at rest, MB | card | host | disk | update against `device` |")
    print("| --- " * 7 + "|")
    for width, vocabulary in SIZES:
        shape = Namespace(model=folder / str(width), width=width, vocabulary=vocabulary, layers=LAYERS)
        parameters.append(write_model(shape))
        updates = {}
        for arrangement in ARRANGEMENTS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                sizes, updates[arrangement] = process.submit(one_round, shape.model, arrangement).result()
            found[arrangement].append(sizes)
            gap = np.linalg.norm(updates[arrangement] - updates["device"]) / np.linalg.norm(updates["device"])
            cells = [
                f"{parameters[-1]:,}",
                arrangement,
                *(f"{size / 1e6:.0f}" for size in sizes),
                f"{gap:.1%}",
            ]
            print("|", " | ".join(cells), "|", flush=True)
    print(
        "\n| arrangement | bytes a parameter, in the same order |", " | ".join(f"{n}, GB" for n in LARGE), "|"
    )
    print("| --- " * 5 + "|")
    for arrangement, (small, large) in found.items():
        slope = (large - small) / (parameters[1] - parameters[0])
        lines = [slope, *((large + slope * (count - parameters[1])) / 1e9 for count in LARGE.values())]
        print(f"| {arrangement} |", " | ".join(", ".join(f"{x:.1f}" for x in line) for line in lines), "|")
