"""The share of BF16 weights that GRPO leaves unchanged, by learning rate and by steps between versions."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from pulse_swarm import sync
from pulse_swarm.models.devices import pick_device
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.tasks.task import Example, SmallerNumber
from scripts.experiments.learning.parts import SMOL, Rows, model_folder, visible

MODELS = {"smol": SMOL, "distilgpt2": "distilbert/distilgpt2"}
RATES = (5e-7, 1e-6, 3e-6, 2e-5)
GAPS = (1, 8, 32)
# Master weights start at the centres of their BF16 cells, so the first 30 or so steps change too few.
SETTLING_STEPS = 32


@dataclass(frozen=True)
class Sweep:
    model: str
    lr: float
    prompts: int = 4
    samples: int = 16


RUNS = {f"sparsity.{name}.{lr:g}": Sweep(model, lr) for name, model in MODELS.items() for lr in RATES}


class _ForBaseModel(SmallerNumber):
    """With the usual prefill distilgpt2 earns no reward, and so takes no step."""

    def examples(self, seed: int) -> Iterator[Example]:
        for example in super().examples(seed):
            first, second = re.findall(r"\d+", example.messages[0]["content"])
            lines = ["35 or 71? 35", "64 or 18? 18", f"{first} or {second}?"]
            text = "\n".join(f"Which is smaller, {line}" for line in lines)
            yield replace(example, messages=[{"role": "user", "content": text}], prefill="", chat=False)


def _compare(old: Mapping[str, torch.Tensor], new: Mapping[str, torch.Tensor]) -> dict[str, float]:
    info = sync.inspect(sync.diff(old, new).data)
    return {"unchanged": 1 - info.changed / info.entries, "ratio": info.weight_bytes / info.patch_bytes}


def run(sweep: Sweep) -> Rows:
    settings = GrpoSettings(sweep.lr, sweep.prompts, sweep.samples)
    task = SmallerNumber() if sweep.model == SMOL else _ForBaseModel()
    trainer = GrpoLearner(model_folder(sweep.model), task, settings, pick_device(None), 1)
    for _ in range(SETTLING_STEPS):
        trainer.step()
    versions = dict.fromkeys(GAPS, visible(trainer.weights))
    rows: Rows = []
    for step in range(1, max(GAPS) + 1):
        reward, now = trainer.step().reward, visible(trainer.weights)
        for gap in GAPS:
            if step % gap == 0:
                rows.append({"step": step, "gap": gap, "reward": reward, **_compare(versions[gap], now)})
                versions[gap] = now
    print(rows[-1], flush=True)
    return rows
