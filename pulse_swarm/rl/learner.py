"""The outcome of a learner's step."""

from pulse_swarm.errors import PulseError
from pulse_swarm.rl.metrics.learning import StepStats

__all__ = ["StepFailed", "StepStats"]


class StepFailed(PulseError):
    """A step gave NaN or ran out of memory. Weights and optimizer are as they were before it."""
