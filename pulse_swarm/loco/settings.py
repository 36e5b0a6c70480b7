"""The numbers that define a round's arithmetic."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol import exchanges
from pulse_swarm.protocol.rate_scale import MAX_CROWD, RateScale

Exchange = Literal["pulse", "pulse-fp32", "dense", "dither"]
# The order is part of the contribution format.
EXCHANGES: tuple[Exchange, ...] = ("pulse", "pulse-fp32", "dense", "dither")

# The smallest quantization step, in units of H * lr. Finer ones would spend bytes on tiny weights.
FLOOR_FACTOR = 4


@dataclass(frozen=True)
class RoundSettings:
    """What all trainers must agree on in a round.

    `step_bound` is K * H * lr: how far past one BF16 spacing an entry may reach. None sets no bound.
    `lr` is the trainers' learning rate, which only the dithered exchange needs. With a `max_crowd` above 0 it is a
    lone trainer's, and `at` gives the settings that are in force.
    """

    exchange: Exchange = "pulse"
    gate_gain: float = 1.0
    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    inner_steps: int = 8
    step_bound: float | None = None
    lr: float = 0.0
    max_crowd: int = 0

    def __post_init__(self) -> None:
        if self.exchange not in EXCHANGES:
            raise PulseError(f"exchange cannot be {self.exchange!r}: make it one of {', '.join(EXCHANGES)}")
        rules = {
            "gate_gain": (0 < self.gate_gain <= 1e6, "a number above 0, up to a million"),
            "outer_lr": (0 < self.outer_lr <= 1e6, "a number above 0, up to a million"),
            "outer_momentum": (0 <= self.outer_momentum < 1, "at least 0 and under 1"),
            "inner_steps": (1 <= self.inner_steps < 2**32, "a whole number from 1 up"),
            "step_bound": (self.step_bound is None or 0 <= self.step_bound < math.inf, "0 or more, or none"),
            "lr": (
                0 < self.lr < math.inf or (self.lr == 0 and self.rules.has_error_buffer),
                "a number above 0",
            ),
            "max_crowd": (
                0 <= self.max_crowd <= (MAX_CROWD if self.rules.can_follow_crowd else 0),
                f"0, or under the dithered exchange up to {MAX_CROWD}",
            ),
        }
        for name, (holds, remedy) in rules.items():
            if not holds:
                raise PulseError(f"{name} cannot be {getattr(self, name)!r}: make it {remedy}")

    @property
    def rules(self) -> exchanges.ExchangeRules:
        return exchanges.EXCHANGES[self.exchange]

    def at(self, scale: RateScale) -> "RoundSettings":
        """With the rate, and the bound that follows from it, multiplied by its factor."""
        bound = self.step_bound and self.step_bound * scale.factor
        return replace(self, lr=self.lr * scale.factor, step_bound=bound)

    @property
    def max_steps(self) -> int:
        """The most steps that a contribution may claim."""
        return min(self.rules.steps_factor * self.inner_steps, 2**32 - 1)

    def check_steps(self, steps: int) -> None:
        if not 1 <= steps <= self.max_steps:
            raise PulseError(f"a contribution cannot claim {steps} steps: give 1 to {self.max_steps}")

    @property
    def floor_exponent(self) -> int:
        """The smallest quantization step is 2 to this power."""
        return min(max(_nearest_power(FLOOR_FACTOR * self.inner_steps * Fraction(self.lr)), -48), 0)


def _nearest_power(value: Fraction) -> int:
    """`round(log2(value))`, in integers, since platforms differ in the last bit of a logarithm.

    The denominator is a power of two, as that of any float is.
    """
    squared = value * value
    return (squared.numerator.bit_length() - squared.denominator.bit_length() + 1) // 2
