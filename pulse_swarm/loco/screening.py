"""Which of a commit's contributions count, and how much.

Every decision compares integers or exact fractions, so all trainers decide alike.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pulse_kernels.gate import UNBOUNDED, Sparse, clamp_limit
from pulse_kernels.gate_values import CLASSES, NORM_UNIT
from pulse_swarm.loco.header import BadContribution, Header
from pulse_swarm.loco.payload import Payload
from pulse_swarm.loco.settings import RoundSettings

# Rounding to a power of two grows a clamped value by at most the square root of two.
ROUNDING_ALLOWANCE = 1.42

CLIP_FACTOR = 4
CLIP_QUORUM = 3
# Newcomers have empty error buffers and send next to nothing, so the median alone can be far too low.
# No norm is clipped below this share of the step bound in every entry: with K = 8, what H Adam steps move.
# Norms are L1 because error feedback conserves that. It sends rare, large values, which inflate L2.
CLIP_FLOOR = Fraction(1, 8)
SCALE_BITS = 20


@dataclass
class Survivor:
    peer: bytes
    payload: Payload
    norm: Fraction  # the sum of magnitudes
    scale: float = 1.0

    def scaled(self, entries: Sparse) -> Sparse:
        if self.scale == 1:
            return entries
        return Sparse(entries.positions, entries.values * np.float32(self.scale))


def gate_bound(step_bound: float | None) -> float:
    return UNBOUNDED if step_bound is None else min(step_bound, UNBOUNDED)


def value_limits(step_bound: float | None) -> NDArray[np.int32]:
    """The bits of the largest magnitude accepted at each base exponent."""
    one_per_class = torch.arange(CLASSES, dtype=torch.int16, device="cpu") << 7
    limits = clamp_limit(one_per_class, gate_bound(step_bound)) * ROUNDING_ALLOWANCE
    return limits.clamp(max=UNBOUNDED).view(torch.int32).numpy()


def screen(
    contributions: Sequence[tuple[bytes, Path]],
    open_payload: Callable[[Path], Payload],
    round: int,
    base: bytes,
    parameters: int,
    settings: RoundSettings,
) -> tuple[list[Survivor], dict[bytes, str]]:
    """The contributions that count, in peer-id order, and the reason for leaving out each other one."""
    survivors: list[Survivor] = []
    left_out: dict[bytes, str] = {}
    limits = value_limits(settings.step_bound)
    listed = Counter(peer for peer, _ in contributions)
    counted: set[bytes] = set()
    for peer, path in sorted(contributions):
        try:
            if listed[peer] > 1:
                raise BadContribution("more than one contribution")
            payload = open_payload(path)
            check_header(payload.header, round, base, settings)
            if payload.fingerprint in counted:
                raise BadContribution("duplicate of another contribution")
            norm = payload.check(limits) * NORM_UNIT
        except BadContribution as reason:
            left_out[peer] = str(reason)
            continue
        # Honest trainers with nothing to send write the same bytes.
        if norm:
            counted.add(payload.fingerprint)
        survivors.append(Survivor(peer, payload, norm))
    _clip(survivors, parameters, settings)
    return survivors, left_out


def check_header(header: Header, round: int, base: bytes, settings: RoundSettings) -> None:
    if header.round != round:
        raise BadContribution(f"wrong round: {header.round}")
    if header.base != base:
        raise BadContribution("wrong base")
    if header.exchange != settings.exchange:
        raise BadContribution(f"wrong exchange: {header.exchange}")
    if not 1 <= header.steps <= settings.max_steps:
        raise BadContribution(f"steps out of range: {header.steps}")


def _clip(survivors: Sequence[Survivor], parameters: int, settings: RoundSettings) -> None:
    """Scale down the contributions whose norms stand out from the median norm per step."""
    senders = [survivor for survivor in survivors if survivor.norm]
    if len(senders) < CLIP_QUORUM:
        return
    per_step = sorted(sender.norm / sender.payload.header.steps for sender in senders)
    # Everyone is allowed H steps. A trainer cut short still sends what earlier rounds left in its buffer,
    # and a liar would claim H anyway.
    allowed = per_step[len(senders) // 2] * CLIP_FACTOR * settings.inner_steps
    if settings.step_bound is not None:
        allowed = max(allowed, parameters * Fraction(settings.step_bound) * CLIP_FLOOR)
    for sender in senders:
        if sender.norm > allowed:
            sender.scale = (allowed * 2**SCALE_BITS // sender.norm) / 2**SCALE_BITS
