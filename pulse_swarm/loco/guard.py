"""The guard against overshoot: it halves the crowd's rate when the trainers' reward falls, and slowly restores it."""

import math
from collections.abc import Sequence
from statistics import median_high

from pulse_swarm.protocol.memory import Rewards
from pulse_swarm.protocol.rate_scale import HUNDRED, RateScale

# A fall counts if it is more than this many standard errors, and more than this share of the reward.
STANDARD_ERRORS, SHARE = 3, 0.15
# A reward counts as no further from its round's median than this many standard deviations.
FURTHEST = 2.5
# A normal distribution's standard deviation, over the mean distance from its centre of the nearest two thirds.
DEVIATION_PER_DISTANCE = 2.2
SMOOTHING = 4  # rounds
# Each round with no fall gives back one part in this many, which undoes a halving in some 15 rounds.
RECOVERY = 24


def guard(scale: RateScale, known: Rewards | None, rewards: Sequence[float]) -> tuple[int, Rewards | None]:
    """The next `scale.guard`, given a round's rewards, and what to remember. With no rewards it starts afresh."""
    restored = min(HUNDRED, scale.guard + math.ceil(scale.guard / RECOVERY))
    if not rewards:
        return restored, None
    median, deviation = median_high(rewards), known.deviation if known else 0.0
    # The furthest third is left out, since that many trainers may report anything.
    if distances := sorted(abs(reward - median) for reward in rewards)[1 : len(rewards) - len(rewards) // 3]:
        now = DEVIATION_PER_DISTANCE * math.fsum(distances) / len(distances)
        deviation = deviation + (now - deviation) / SMOOTHING if deviation else now
    low, high = median - FURTHEST * deviation, median + FURTHEST * deviation
    mean = math.fsum(min(max(reward, low), high) for reward in rewards) / len(rewards)
    error = deviation / math.sqrt(len(rewards))
    afresh = Rewards(level=mean, best=mean - error, deviation=deviation)
    if known is None:
        return restored, afresh
    errors = STANDARD_ERRORS + 6 / len(rewards)  # a few rewards give only a rough deviation
    if scale.factor > 1 and known.best - mean > max(errors * error, SHARE * abs(known.best)):
        return max(1, scale.guard // 2), afresh
    level = known.level + (mean - known.level) / SMOOTHING
    # Less its error, so that a few trainers' luck sets no record that a crowd would then fall short of.
    return restored, Rewards(level=level, best=max(known.best, level - error / 2), deviation=deviation)
