"""The rule by which a crowd learns faster than one trainer: who counts, for how much, and at what rate next round.

The mean of n independent contributions has 1/n of the noise of one, so the crowd can step sqrt(n) times as far.
Everything here decides the weights, so it uses only integers, fractions and correctly rounded float operations.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from pulse_swarm.loco import evidence, work
from pulse_swarm.loco.agreement import PARTS
from pulse_swarm.loco.dithered_sum import FULL, DitheredSum
from pulse_swarm.loco.guard import guard
from pulse_swarm.loco.report import StepReport
from pulse_swarm.loco.strikes import REASON, Strikes
from pulse_swarm.protocol.memory import Rewards
from pulse_swarm.protocol.rate_scale import HUNDRED, RateScale
from pulse_swarm.protocol.wire import Message

# The crowd that counts grows at most this many times in a round, so the rate at most doubles.
RISE = 4
# It stays as it is while a round's is within one part in this many, since each change can rescale the dither.
STEADY = 8


class CrowdState(Message):
    """What verifiers carry from round to round under this rule, beside the strikes."""

    scale: RateScale = RateScale()
    lr: float = 0.0  # the run's, in the last round that moved the weights
    spread: int = 0  # of honest agreement, in PARTS, smoothed
    rewards: Rewards | None = None


class Outcome(NamedTuple):
    report: StepReport
    state: CrowdState
    factor: float  # on the weighted sum of the contributions
    momentum: float  # on the last update


def weigh(
    total: DitheredSum,
    invalid: dict[bytes, str],
    rewards: Mapping[bytes, float],
    lr: float,
    state: CrowdState,
    strikes: Strikes,
) -> Outcome:
    """Set each sender's weight and note its strikes. `lr` is the run's own, before any scale."""
    settings, agreement = total.settings, evidence.agreement(total)
    failed, shortfalls, spread, warned = evidence.judge(total, agreement, state.spread)
    strikes.note_shortfalls(shortfalls, failed.keys())
    failed = {peer: reason for peer, reason in failed.items() if peer not in warned}
    peers = [sender.peer for sender in total.senders]
    left_out, suspects = (
        dict.fromkeys(sorted(strikes.barred(peers)), REASON) | failed,
        strikes.suspects(peers),
    )
    for sender in total.senders:
        sender.weight = 0 if sender.peer in left_out else FULL
    counted = [sender for sender in total.senders if sender.peer not in left_out]
    work.clip(total, counted)
    steps = work.shown_steps(total, counted)
    report = StepReport(
        tuple(steps),
        invalid | left_out,
        {sender.peer: sender.weight / FULL for sender in counted if sender.weight != FULL},
        work.silent(total, counted),
        {peer: parts / PARTS for peer, parts in agreement.items()},
        steps,
    )
    if not counted:
        return Outcome(report, state, 0.0, 0.0)

    trust = {
        peer: Fraction(1, 2 ** min(strikes.halvings(peer), 8) if peer in suspects else 1) for peer in steps
    }
    for sender in counted:
        sender.weight = int(sender.weight * trust[sender.peer])
    # Steps beyond H make a contribution less noisy but are taken one after another, so they earn no higher rate.
    rounds = sum(trust[peer] * min(shown, settings.inner_steps) for peer, shown in steps.items())
    crowd = HUNDRED * rounds // settings.inner_steps
    allowed, known = guard(state.scale, state.rewards, [rewards[peer] for peer in steps if peer in rewards])
    most = min(HUNDRED * settings.max_crowd, state.scale.crowd * (1 if allowed < state.scale.guard else RISE))
    scale = _next_scale(state.scale, max(HUNDRED, min(crowd, most)), most, allowed)

    # These steps were taken at the old rate, so if the rate falls, they and the momentum shrink with it.
    slowing = min(1.0, scale.factor / state.scale.factor) * min(1.0, lr / (state.lr or lr))
    in_all = float(sum(trust[peer] * shown for peer, shown in steps.items()))
    mean = min(settings.inner_steps, max(steps.values()), in_all) / in_all if in_all else 1 / len(counted)
    after = CrowdState(scale=scale, lr=lr, spread=spread, rewards=known)
    return Outcome(report, after, mean * slowing, settings.outer_momentum * slowing)


def _next_scale(old: RateScale, crowd: int, most: int, allowed: int) -> RateScale:
    if old.crowd <= most and STEADY * abs(crowd - old.crowd) <= old.crowd:
        crowd = old.crowd
    # The guard takes back at most what the crowd has added.
    return RateScale(crowd=crowd, guard=max(allowed, HUNDRED * HUNDRED // math.isqrt(HUNDRED * crowd)))
