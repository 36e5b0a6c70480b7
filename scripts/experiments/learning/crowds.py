"""The crowd benchmark: how fast 1 to 64 trainers learn under one config, and what churn and faulty peers cost.

Rates were tuned on seeds from 11 up, and figures are reported on `SEEDS`.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from scripts.experiments.learning import topics, trial
from scripts.experiments.learning.faults import FAULTS, Fault
from scripts.experiments.learning.last_layer import LastLayer
from scripts.experiments.learning.parts import Rows
from scripts.experiments.learning.trial import FIXED_RATE, Member, Trial

SEEDS = (1, 2, 3)
SIZES, ROUND, GOAL = (1, 4, 16, 64), 24, 0.75
HONEST = Member()
USUAL = Trial(rounds=ROUND, lr=2e-3, prompts=2, samples=8, score_every=1)


def crowd(size: int, **changes: Any) -> Trial:
    return replace(USUAL, members=(HONEST,) * size, **changes)


# One Adam with no exchange, at each of these rates: as it is usually run, and with a trainer's choice of prompts.
LONE_RATES = (1.5e-3, 2.5e-3, 4e-3)
LONE = crowd(1, exchange="diloco", outer_momentum=0, adam_beta1=0.9, rounds=160, score_every=2)
# Four trainers stay throughout, and sixty more come for thirty rounds. One in four crashes every tenth round.
SPEEDS = (4, 2, 8, 1, 4, 16, 2, 4)
CHURN = tuple(
    Member(SPEEDS[n % len(SPEEDS)], 1 if n < 4 else 81, 0 if n < 4 else 110, crashes=10 * (n % 4 == 1))
    for n in range(64)
)
CLAIMS = (1, 4, 16, 64)  # the steps that four faulty trainers claim each round, where honest ones take 4
OVERSHOOT = 8
SLICES = 10


def with_faulty(fault: Fault) -> tuple[Member, ...]:
    return (HONEST,) * 8 + tuple(Member(fault=fault, claims=claims) for claims in CLAIMS)


TRIALS = {
    **{f"size.{size}": crowd(size, rounds=max(ROUND, 96 // size, 40 * (size == 4))) for size in SIZES},
    **{
        f"lone.{name}.{lr:g}": replace(LONE, lr=lr, choose_prompts=name == "chosen")
        for name in ("even", "chosen")
        for lr in LONE_RATES
    },
    "fixed-rate.16": crowd(16, **FIXED_RATE, lr=6e-4, rounds=48),
    "even.4": crowd(4, choose_prompts=False, rounds=64),
    "even.16": crowd(16, choose_prompts=False, rounds=32),
    "faults.absent": crowd(8),
    **{f"faults.{fault}": replace(USUAL, members=with_faulty(fault)) for fault in FAULTS},
    "solved": replace(
        USUAL, members=(*CHURN[:4], Member(misses=3), Member(joins=30)), rounds=80, score_every=80
    ),
    "churn": replace(USUAL, members=CHURN, rounds=200),
    "overshoot.guarded": crowd(16, lr=OVERSHOOT * USUAL.lr),
    "overshoot.unguarded": crowd(16, lr=OVERSHOOT * USUAL.lr, reports_rewards=False),
    "strain.diloco": crowd(4, exchange="diloco", lr=2 * USUAL.lr),
    "strain.round-late": crowd(4, overlap=1.0),
    "strain.crashes": replace(USUAL, members=(Member(crashes=4),) * 4),
    "sliced.kept": crowd(16, slices=SLICES),
    "sliced.replaced": crowd(16, slices=SLICES, replaced=0.05),
    "coarse.kept": crowd(16, slices=SLICES),
    "coarse.replaced": crowd(16, slices=SLICES, replaced=0.05),
    "sliced.absent": crowd(8, slices=SLICES, replaced=0.05),
    **{
        f"sliced.{fault}": replace(USUAL, members=with_faulty(fault), slices=SLICES, replaced=0.05)
        for fault in FAULTS
    },
}
RUNS = {
    f"crowd.{name}.{seed}": (name, replace(settings, seed=seed))
    for name, settings in TRIALS.items()
    for seed in SEEDS
}


@functools.lru_cache(1)
def _model(results: Path, group: str) -> LastLayer:
    return LastLayer(topics.features(results), 0.7 * (group == "solved"), coarse=group == "coarse")


def run(name: str, settings: Trial, results: Path) -> Rows:
    return trial.run(settings, _model(results, name.partition(".")[0]))
