"""The numbers that define a round's arithmetic."""

import math
from dataclasses import dataclass
from typing import Literal

from pulse_swarm.errors import PulseError

Exchange = Literal["pulse", "pulse-fp32", "dense"]
# The order is part of the contribution format.
EXCHANGES: tuple[Exchange, ...] = ("pulse", "pulse-fp32", "dense")


@dataclass(frozen=True)
class RoundSettings:
    """What all trainers must agree on in a round.

    `step_bound` is K * H * lr: how far past one BF16 spacing an entry may reach. None sets no bound.
    """

    exchange: Exchange = "pulse"
    gate_gain: float = 1.0
    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    inner_steps: int = 8
    step_bound: float | None = None

    def __post_init__(self) -> None:
        rules = {
            "exchange": (self.exchange in EXCHANGES, f"one of {', '.join(EXCHANGES)}"),
            "gate_gain": (0 < self.gate_gain <= 1e6, "a number above 0, up to a million"),
            "outer_lr": (0 < self.outer_lr <= 1e6, "a number above 0, up to a million"),
            "outer_momentum": (0 <= self.outer_momentum < 1, "at least 0 and under 1"),
            "inner_steps": (1 <= self.inner_steps < 2**32, "a whole number from 1 up"),
            "step_bound": (self.step_bound is None or 0 <= self.step_bound < math.inf, "0 or more, or none"),
        }
        for name, (holds, remedy) in rules.items():
            if not holds:
                raise PulseError(f"{name} cannot be {getattr(self, name)!r}: make it {remedy}")
