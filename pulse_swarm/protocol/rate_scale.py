"""How much faster than a lone trainer a run's trainers step. Verifiers work it out, and each version records it."""

import math
from collections.abc import Collection
from statistics import median_low
from typing import Annotated

from pydantic import Field

from pulse_swarm.protocol.wire import Message

HUNDRED = 100
MAX_CROWD = 1024
MAX_MEAN_REWARD = 1e9
# What a trainer reports with each contribution, for the guard against overshoot.
MeanReward = Annotated[float, Field(ge=-MAX_MEAN_REWARD, le=MAX_MEAN_REWARD)]


class RateScale(Message):
    """It holds for the round after its version's. The fields are in hundredths, and by default `lr` stays as it is."""

    crowd: Annotated[int, Field(ge=HUNDRED, le=HUNDRED * MAX_CROWD)] = HUNDRED
    """How many trainers' worth of work recent rounds have shown."""
    guard: Annotated[int, Field(ge=1, le=HUNDRED)] = HUNDRED
    """The share of that crowd's rate which the guard against overshoot allows."""

    @property
    def factor(self) -> float:
        """On the run's `lr`. IEEE 754 fixes the result of each operation, so it is the same everywhere."""
        return max(1.0, math.sqrt(self.crowd / HUNDRED) * self.guard / HUNDRED)

    def describe_guard(self) -> str:
        return (
            f"the reward fell, so the guard against overshoot holds the rate at {self.guard}% of the crowd's. "
            "It rises again by itself; if this keeps happening, lower lr"
        )


def median_scale(scales: Collection[RateScale]) -> RateScale:
    """One scale from those that several slices have worked out."""
    return RateScale(crowd=median_low(s.crowd for s in scales), guard=median_low(s.guard for s in scales))
