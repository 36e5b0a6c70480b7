"""Whole runs in one process: real trainers, contributions and outer steps, with no network between them."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
import zstandard

from pulse_swarm import loco, sync
from pulse_swarm.errors import PulseError
from pulse_swarm.loco.payload import Payload
from pulse_swarm.models.devices import pick_device
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.tasks.task import load_task
from scripts.experiments.learning.parts import SMOL, Examiner, Rows, model_folder, visible


@dataclass(frozen=True)
class Arm:
    """With no `exchange`, one trainer takes H plain AdamW steps in each round, and there is no outer step."""

    exchange: loco.Exchange | None
    gain: float = 1.0
    trainers: int = 2
    inner_steps: int = 4
    rounds: int = 10
    lr: float = 5e-6
    prompts: int = 6
    samples: int = 16
    score_every: int = 2
    task: str = "smaller-number"
    model: str = SMOL
    seed: int = 1


COMPARED = {
    "dense": Arm("dense"),
    "pulse-fp32": Arm("pulse-fp32"),
    "pulse": Arm("pulse"),
    "pulse-gain4": Arm("pulse", gain=4),
    "pulse-gain7": Arm("pulse", gain=7),
    "alone": Arm(None, trainers=1),
}
SEEDS = (1, 2, 3)
SINGLE = {
    "four-trainers": Arm("pulse", trainers=4, inner_steps=8, rounds=6, prompts=4, score_every=1),
}
RUNS = {
    f"{name}.{seed}": replace(arm, seed=seed) for seed in SEEDS for name, arm in COMPARED.items()
} | SINGLE


def papers_size(replica: loco.Replica, path: Path) -> int:
    """A contribution's bytes in the paper's coding: gaps as varints and FP32 values, under zstd-1."""
    size = 0
    with path.open("rb", buffering=0) as file:
        payload = Payload(file, replica.blocks, replica.visible, replica.decoded)
        for index in range(len(replica.blocks)):
            entries = payload.entries(index)
            values = np.asarray(entries.values)
            positions = np.flatnonzero(values) if entries.positions is None else np.asarray(entries.positions)
            gaps = np.diff(positions.astype(np.int64), prepend=0)[:, None] >> np.arange(0, 28, 7)
            varints = gaps[:, :3] & 127 | (gaps[:, 1:] > 0) * 128
            used = (gaps[:, :3] > 0) | (np.arange(3) == 0)
            for part in (varints[used].astype(np.uint8), values[values != 0]):
                size += len(zstandard.compress(part.tobytes(), 1))
    return size


class _Swarm:
    def __init__(self, arm: Arm, learners: list[GrpoLearner], scratch: Path) -> None:
        assert arm.exchange
        self._arm, self._learners, self._scratch = arm, learners, scratch
        self.replica = loco.Replica(visible(learners[0].weights), pick_device(None))
        self._errors = [loco.ErrorBuffer(self.replica) for _ in learners]
        bound = 8 * arm.inner_steps * arm.lr
        self._settings = loco.RoundSettings(
            arm.exchange, arm.gain, inner_steps=arm.inner_steps, step_bound=bound
        )

    def exchange(self, round: int) -> dict[str, float]:
        """Contribute, step, and leave every learner at the new theta. Figures are means per trainer."""
        replica, offers, shares = self.replica, [], []
        for number, (learner, errors) in enumerate(zip(self._learners, self._errors, strict=True)):
            offers.append((bytes([number]) * 32, path := self._scratch / str(number)))
            with path.open("wb") as file:
                report = errors.contribute(
                    file, round, self._arm.inner_steps, self._settings, learner.weights
                )
            shares.append(report.sent / report.total)
        figures = {"sent": fmean(shares), "bytes": fmean(path.stat().st_size for _, path in offers)}
        if self._arm.exchange == "pulse-fp32":
            figures["papers_bytes"] = fmean(papers_size(replica, path) for _, path in offers)
        before = {name: tensor.clone() for name, tensor in replica.visible.items()}
        if left_out := replica.step(offers, round, self._settings).left_out:
            raise PulseError(f"round {round} left out an honest contribution: {[*left_out.values()]}")
        for learner in self._learners:
            learner.load(replica.theta)
        return figures | {"patch_bytes": len(sync.diff(before, replica.visible).data)}


def run(arm: Arm) -> Rows:
    folder, task = model_folder(arm.model), load_task(arm.task)
    settings = GrpoSettings(arm.lr, arm.prompts, arm.samples)
    # A seed gives every arm the same prompts.
    learners = [
        GrpoLearner(folder, task, settings, pick_device(None), 100 * arm.seed + number)
        for number in range(arm.trainers)
    ]
    examiner, weights = Examiner(folder, task), learners[0].weights
    parameters = sum(weight.numel() for weight in weights.values())
    rows: Rows = [{"round": 0, "accuracy": examiner.accuracy(weights), "parameters": parameters}]
    with TemporaryDirectory(prefix="pulse-parity-") as scratch:
        swarm = _Swarm(arm, learners, Path(scratch)) if arm.exchange else None
        for round in range(1, arm.rounds + 1):
            started = time.process_time()
            steps = [learner.step() for learner in learners for _ in range(arm.inner_steps)]
            row = {"round": round, "reward": fmean(step.reward for step in steps)}
            row["step_cpu_seconds"] = (time.process_time() - started) / len(steps)
            row |= swarm.exchange(round) if swarm else {}
            if round % arm.score_every == 0:
                row["accuracy"] = examiner.accuracy(weights)
            print(row, flush=True)
            rows.append(row)
    return rows
