"""The dithered exchange beside DiLoCo, on SmolLM2-135M, both at a fixed rate and with the paper's outer step."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.task import read_task
from pulse_swarm.tasks.task import Task, load_task
from scripts.experiments.learning import trial
from scripts.experiments.learning.parts import SMOL, Rows, computing_in_bf16, model_folder
from scripts.experiments.learning.topics import banking77
from scripts.experiments.learning.trial import FIXED_RATE, Member, Pretrained, Trial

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


def _banking77(folder: Path) -> Task:
    data = banking77()
    config = load_config(BANKING77, {"task": str(data / "train.csv")})
    held_out = config.data.model_copy(update={"held_out": str(data / "test.csv")})
    return read_task(config.model_copy(update={"data": held_out}), folder)[0].task


def run(task: str, settings: Trial, bf16: bool) -> Rows:
    folder = model_folder(SMOL)
    with computing_in_bf16(bf16):
        chosen = _banking77(folder) if task == "banking77" else load_task("smaller-number")
        return trial.run(
            replace(settings, **FIXED_RATE), Pretrained(folder, chosen), partial(print, flush=True)
        )
