"""Runs of real peers on loopback, scored by the inference peer."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from pulse_peers.demo.children import Child
from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.founding import found_run
from scripts.experiments.learning.parts import SMOL, Rows
from tests.tiny import make_tiny_model

TINY = "tiny"


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]
    trainers: int
    remote: bool = False
    score_every: int = 2
    examples: Callable[[], Rows] | None = None


def counting(lengths: tuple[int, ...] = (8, 9)) -> Rows:
    """Each number of an answer takes 4 tokens, since SmolLM2 has a token for each digit, comma and space."""
    return [
        {
            "prompt": wording.format(first, first + length),
            "answer": ", ".join(map(str, range(first, first + length + 1))),
        }
        for first in range(10, 90)
        for length in lengths
        for wording in ("Count from {} to {}.", "List the numbers from {} to {}.")
    ]


COUNTING = {
    "data": {"instruction": "Separate them by commas.", "prefill": "Answer: ", "held_out_size": 48},
    "rewards": [{"name": "exact", "pattern": r"^([\d, ]*\d)"}],
}
RUNS = {
    "counting": Run(
        {
            "rounds": 6,
            "lr": 1e-5,
            "gate_gain": 4.0,
            "prompts_per_step": 2,
            "group_size": 8,
            "max_new_tokens": 44,
            **COUNTING,
        },
        trainers=2,
        examples=counting,
    ),
    "remote-rollouts": Run(
        {"rounds": 12, "lr": 5e-6, "gate_gain": 1.0, "prompts_per_step": 8, "group_size": 16},
        1,
        remote=True,
        score_every=4,
    ),
}
# The tests' tiny model, with every outer setting at its default. It stands for a model whose task is far from solved.
CROWDS = {
    f"processes.{size}.{repeat}": Run(
        {"model": TINY, "rounds": 14, "lr": 3e-5, "prompts_per_step": 2, "group_size": 8}, size
    )
    for size in (1, 6)
    for repeat in (1, 2, 3)
}


def _train(run: Run, folder: Path, peers: list[Child]) -> Rows:
    settings = {"model": SMOL, "inner_steps": 4, "slack_seconds": 600.0, "start_trainers": run.trainers}
    if run.examples:
        (task := folder / "task.jsonl").write_text("\n".join(map(json.dumps, run.examples())))
        settings["task"] = str(task)
    settings |= run.settings
    if settings["model"] == TINY:
        settings["model"] = str(make_tiny_model(folder / TINY))
    config = load_config(None, settings)
    parameters, join = found_run(folder / "run", config).spec.model.parameters, folder / "run" / "join.txt"

    def start(name: str, *arguments: object) -> Child:
        peers.append(Child(name, folder, arguments, threads=1))
        return peers[-1]

    def wait(condition: Callable[[], object]) -> None:
        while not condition():
            for peer in peers:
                peer.check()
            time.sleep(0.5)

    def scores() -> dict[int, float]:
        return {event["round"]: event["accuracy"] for event in server.events("evaluated")}

    start("bootstrap", "bootstrap", folder / "run")
    wait(join.exists)
    duties = ["--evaluate-every", run.score_every, *["--rollouts"] * run.remote]
    server = start("server", "serve", join, "--home", folder / "server", "--port", 0, *duties)
    wait(scores)
    flags = ["--outer-state", "disk", "--rollouts", "remote" if run.remote else "local"]
    trainers = [
        start(f"trainer-{seed}", "train", join, "--home", folder / str(seed), "--seed", seed, *flags)
        for seed in range(1, run.trainers + 1)
    ]
    wait(lambda: config.rounds in scores() and all(peer.process.poll() == 0 for peer in trainers))

    rows: Rows = [{"round": 0, "accuracy": scores()[0], "parameters": parameters}]
    trained = [event for peer in trainers for event in peer.events("trained") if event["steps"]]
    for commit in trainers[0].events("commit"):
        if now := [event for event in trained if event["round"] == commit["round"]]:
            row = {key: commit[key] for key in ("round", "patch_bytes")}
            row |= {key: fmean(event[key] for event in now) for key in ("reward", "sent")}
            row |= {key: fmean(event[key] for event in now) for key in ("steps", "lr")}
            row["bytes"] = fmean(event["contribution_bytes"] for event in now)
            groups = config.prompts_per_step * sum(event["steps"] for event in now)
            row["remote"] = sum(event["remote_groups"] for event in now) / groups
            rows.append(row | ({"accuracy": scores()[row["round"]]} if row["round"] in scores() else {}))
    return rows


def run(run: Run) -> Rows:
    peers: list[Child] = []
    with TemporaryDirectory(prefix="pulse-learning-") as folder:
        try:
            return _train(run, Path(folder), peers)
        finally:
            for peer in peers:
                peer.kill()
