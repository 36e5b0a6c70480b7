"""How many local steps a dithered contribution shows by its size, and clipping those that are far too large.

Sizes are L1 norms, because error feedback conserves those: on average a trainer sends as much as it moves.
"""

from collections.abc import Sequence
from fractions import Fraction
from statistics import median_high

from pulse_swarm.loco.dithered_sum import FULL, DitheredSum, Sender
from pulse_swarm.loco.screening import CLIP_FACTOR, CLIP_FLOOR, CLIP_QUORUM

# A contribution with no more than this share of the median norm per local step holds next to nothing.
SILENT_SHARE = Fraction(1, 16)
# While it learns, a trainer moves about a quarter as far as Adam can. If the median moves less than this share,
# the task is solved, and to send nothing is no fault.
IDLE_SHARE = Fraction(1, 32)
# Honest steps differ in size, so this share of the median counts as a whole step.
WHOLE_STEP = Fraction(4, 5)


def clip(total: DitheredSum, senders: Sequence[Sender]) -> None:
    """Lower the weight of each sender whose norm stands out from the median norm per local step."""
    if len(moving := [sender for sender in senders if sender.norm]) < CLIP_QUORUM:
        return
    # Once a task is nearly solved, most trainers hardly move, and one with a gradient would stand out.
    rate = max(_median_rate(moving) * CLIP_FACTOR, _adam_rate(total))
    for sender in moving:
        allowed = rate * max(sender.steps, total.settings.inner_steps)
        if sender.norm > allowed:
            # If it were cut only to what is allowed, one sender in three could still double the outer step.
            sender.weight = allowed / CLIP_FACTOR * FULL // sender.norm


def shown_steps(total: DitheredSum, senders: Sequence[Sender]) -> dict[bytes, int]:
    """The local steps that each sender's norm accounts for, and no more than it claims."""
    moving = [sender for sender in senders if sender.norm]
    step = max(_median_rate(moving), _adam_rate(total) * IDLE_SHARE) * WHOLE_STEP
    return {each.peer: each.norm and min(each.steps, round(each.norm / step)) for each in senders}


def silent(total: DitheredSum, senders: Sequence[Sender]) -> tuple[bytes, ...]:
    """Even a trainer that never moves sends a little, where a patch has halved a weight's quantization step."""
    if (usual := _median_rate(senders)) < _adam_rate(total) * IDLE_SHARE:
        return ()
    return tuple(sender.peer for sender in senders if sender.norm <= usual * sender.steps * SILENT_SHARE)


def _adam_rate(total: DitheredSum) -> Fraction:
    """The norm of a local step that moves every weight as far as Adam can, or 0 if the run sets no bound."""
    settings = total.settings
    bound = Fraction(settings.step_bound or 0) / Fraction(2) ** settings.floor_exponent
    return total.parameters * bound * CLIP_FLOOR / settings.inner_steps


def _median_rate(senders: Sequence[Sender]) -> Fraction:
    """The median norm per claimed step."""
    return median_high([Fraction(sender.norm, sender.steps) for sender in senders] or [Fraction(0)])
