"""Many trainers, many rounds and faulty trainers, on models so small that a run takes seconds.

Each trial can run on `mini`, the miniature, or on `tiny`, a Llama under the product's learner.
"""

from dataclasses import replace
from pathlib import Path

from pulse_swarm.tasks.task import load_task
from scripts.experiments.learning import trial
from scripts.experiments.learning.miniature import Miniature
from scripts.experiments.learning.parts import Rows
from scripts.experiments.learning.small_model import make_small_model
from scripts.experiments.learning.trial import FAULTS, Member, Pretrained, Trial

MODELS, SEEDS = ("mini", "tiny"), (1, 2, 3)
HONEST = Member()
# At this rate a round moves a typical weight by about a tenth of its BF16 cell.
USUAL = Trial("dither", (HONEST,) * 3, rounds=100, lr=3e-5, prompts=4, samples=8, score_every=10)
# One prompt a step makes the task hard for a lone trainer.
CLIMB = replace(USUAL, rounds=40, prompts=1, score_every=1, goal=0.7)
COUNTS, RATES = (1, 2, 4, 8, 16, 32, 64), (3e-5, 1e-4, 3e-4)
MIXED = (HONEST, Member(misses=3), Member(steps=1), Member(joins=100))


def _faulty(fault: str | None, third: int) -> Trial:
    """Two thirds are honest. With no fault, they are alone."""
    return replace(
        USUAL, rounds=40, members=(HONEST,) * 2 * third + (Member(fault=fault),) * third * bool(fault)
    )


TRIALS = {
    "faults": {
        f"{fault or 'alone'}-{third}": _faulty(fault, third)
        for third, faults in ((1, FAULTS), (3, ("negates", "thirtyfold")))
        for fault in (None, *faults)
    },
    "honest": {name: replace(USUAL, members=MIXED, rounds=200, lr=1e-4) for name in ("hard", "solved")},
    "strain": {
        "diloco": replace(USUAL, exchange="diloco"),
        "half-late": USUAL,
        "round-late": replace(USUAL, overlap=1.0),
        "steps-1-4-16": replace(USUAL, members=(Member(steps=1), HONEST, Member(steps=16))),
        "crash-every-4": replace(USUAL, members=(Member(crashes=4),) * 3),
    },
    "scale": {f"{n}-{lr:g}": replace(CLIMB, members=(HONEST,) * n, lr=lr) for n in COUNTS for lr in RATES},
}
RUNS = {
    f"{model}.{group}.{name}.{seed}": (model, name == "solved", replace(settings, seed=seed))
    for model in MODELS
    for group, trials in TRIALS.items()
    for seed in SEEDS
    for name, settings in trials.items()
    if model == "mini" or name != "solved"
}


def run(model: str, easy: bool, settings: Trial, results: Path) -> Rows:
    if model == "mini":
        return trial.run(settings, Miniature(easy))
    return trial.run(settings, Pretrained(make_small_model(results / "tiny"), load_task("smaller-number")))
