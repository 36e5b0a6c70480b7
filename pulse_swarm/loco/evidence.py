"""Whether a dithered contribution shows work on the run's task, judged against the others of its round.

Anyone can send noise, or the last patch, without training. Every test here is relative to the round's median, so
it needs an honest majority, and when no contribution shows anything, as on a solved task, all pass.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from statistics import median_high, median_low
from typing import NamedTuple

from pulse_kernels.likeness import SEGMENT_BITS
from pulse_swarm.loco import work
from pulse_swarm.loco.agreement import PARTS
from pulse_swarm.loco.dithered_sum import DitheredSum, Sender
from pulse_swarm.loco.strikes import SIGMA

NOISE = "it shows no work: it is as unlike the others as noise"
RESENT = "it shows no work: it repeats the last patch"
QUORUM = 3  # two that differ cannot be told apart
LEAST_ENTRIES = 256  # fewer prove nothing either way
# A contribution fails with less than this share of what the median shows.
SHARE = Fraction(1, 6)
# It fails for noise only if it should have shown this many standard errors, and never with this much excess.
STANDARD_ERRORS, ALWAYS_ENOUGH = 9, Fraction(1, 2)
# A trainer that is already suspect fails on this many times less evidence.
STRICTER = 2
# Late in a task a contribution can be the gradient of one prompt, which need not resemble a few others. So among
# fewer senders than this, to look like noise only earns strikes, which lower a weight at once and bar in four rounds.
FEW = 8
# What the closest two thirds of so many normal draws span on average, in hundredths of a standard deviation.
SPANS, WIDEST_SPAN = {3: 45, 4: 115, 5: 155, 6: 115, 7: 145, 9: 140}, 165


class Findings(NamedTuple):
    failed: dict[bytes, str]  # the reason, for each sender that shows no work
    shortfalls: dict[bytes, int]  # see `_shortfalls`
    spread: int  # with this round's averaged in
    warned: frozenset[bytes] = frozenset()  # those that have failed and still count


def judge(total: DitheredSum, agreement: Mapping[bytes, int], spread: int) -> Findings:
    """`spread` is the standard deviation of honest agreement so far, or 0."""
    least = max(LEAST_ENTRIES, median_high([sender.entries for sender in total.senders] or [0]) // 16)
    if len(senders := [sender for sender in total.senders if sender.entries >= least]) < QUORUM:
        return Findings({}, {}, spread)
    failed = _resent(senders)
    # On a task that is nearly solved, a round rests on a few prompts, and honest trainers clash by chance.
    shown, inner_steps = work.shown_steps(total, total.senders), total.settings.inner_steps
    busy = sum(2 * shown[each.peer] > min(each.steps, inner_steps) for each in total.senders)
    if 3 * busy < 2 * len(total.senders):
        return Findings(failed, {}, spread)
    noisy = _noise(total, senders)
    warned, failed = frozenset(noisy.keys() - failed if len(senders) < FEW else ()), noisy | failed
    rest = [sender for sender in senders if sender.peer not in failed]
    return Findings(failed, *_shortfalls(total, rest, agreement, spread), warned)


def _resent(senders: Sequence[Sender]) -> dict[bytes, str]:
    """About half of an honest contribution's entries go against the last patch, or where it changed nothing."""
    new = {sender.peer: 1 - Fraction(sender.shared, sender.entries) for sender in senders}
    least = median_high(new.values()) * 2 * SHARE
    return {peer: RESENT for peer, share in new.items() if share < least}


def _excess(sender: Sender) -> Fraction:
    return Fraction(sender.squares - sender.chance, max(1, sender.chance))


def _noise(total: DitheredSum, senders: Sequence[Sender]) -> dict[bytes, str]:
    """Two gradients of one model run along or against each other within a row, since a layer's inputs are alike.

    Over the whole model these cancel, and what is left is too little to judge one round by. So the test adds up the
    squares of the segments' dot products. What that gives beyond chance grows with the number of entries.
    """
    excess = {each.peer: _excess(each) for each in senders}
    trusted = [sender for sender in senders if sender.summed] or senders
    usual = median_low(excess[each.peer] / each.entries for each in trusted)
    typical, found = median_high(each.entries for each in trusted), {}
    for sender in senders:
        expected = usual * min(sender.entries, typical) * (1 if sender.summed else STRICTER)
        # Chance gives an excess with a variance of 2 over the number of segments.
        segments = min(total.parameters >> SEGMENT_BITS, sender.entries)
        is_clear = expected > 0 and expected**2 * segments >= 2 * STANDARD_ERRORS**2
        if is_clear and excess[sender.peer] < min(expected * SHARE, ALWAYS_ENOUGH):
            found[sender.peer] = NOISE
    return found


def _shortfalls(
    total: DitheredSum, senders: Sequence[Sender], agreement: Mapping[bytes, int], spread: int
) -> tuple[dict[bytes, int], int]:
    """How far each sender's agreement is below the usual, in `SIGMA` for each standard deviation of an honest one."""
    if len(senders := [sender for sender in senders if sender.peer in agreement]) < QUORUM:
        return {}, spread
    # Agreement swings wider in a larger contribution.
    typical = median_high(sender.entries for sender in senders)
    scaled = {
        each.peer: agreement[each.peer] * math.isqrt((typical << 16) // each.entries) >> 8 for each in senders
    }
    # The closest two thirds are taken to be honest.
    ordered, count = sorted(scaled.values()), len(scaled) - len(scaled) // 3
    runs = (ordered[start : start + count] for start in range(len(ordered) - count + 1))
    closest = min(runs, key=lambda run: run[-1] - run[0])
    usual, now = (
        sum(closest) // count,
        (closest[-1] - closest[0]) * 100 // SPANS.get(len(scaled), WIDEST_SPAN),
    )
    chance = PARTS // math.isqrt(total.parameters)
    # A few senders say little about it, so it starts high and they move it slowly.
    if not spread:
        spread = max(now, 8 * chance)
    elif sum(sender.summed for sender in senders) >= QUORUM:  # two have the same agreement, with each other
        spread += (now - spread) * min(count, 6) // 24
    unit = max(spread, abs(usual) // 4, 2 * chance, 1)
    # To be below the usual is no fault while a trainer still agrees with the others.
    return {peer: SIGMA * min(usual - each, -3 * each) // unit for peer, each in scaled.items()}, spread


def agreement(total: DitheredSum) -> dict[bytes, int]:
    """In `PARTS`, the cosine between each sender's signs and the sum of the others', with the last patch projected
    out of both. There is none for a sender if it sent nothing else, or the others did not."""
    summed = [sender for sender in total.senders if sender.summed]
    sum_squared, sum_along = sum(each.dot for each in summed), sum(each.along for each in summed)
    patch, found = max(1, total.patch_squares), {}
    for each in total.senders:
        # All three are multiplied by `patch`, so that they stay whole numbers.
        others_along = sum_along - each.summed * each.along
        mixed = (each.dot - each.summed * each.entries) * patch - each.along * others_along
        own = each.entries * patch - each.along**2
        others = (sum_squared - each.summed * (2 * each.dot - each.entries)) * patch - others_along**2
        if own > 0 and others > 0:
            size = math.isqrt((mixed * PARTS) ** 2 // (own * others))
            found[each.peer] = size if mixed > 0 else -size
    return found
