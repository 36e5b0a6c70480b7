"""Screening a commit's dithered contributions and adding them up, in integers, a block at a time.

Decoding is most of the work, so one pass checks and adds them all, in the hope that each will count in full.
Only those that then do not are decoded again.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from statistics import median_high

import numpy as np
from torch import Tensor

from pulse_kernels import accumulate
from pulse_kernels.gate import Sparse
from pulse_kernels.pool import map_ordered, scratch
from pulse_kernels.ranks import Ints, Longs
from pulse_swarm.loco import agreement
from pulse_swarm.loco.dithered_coding import count_limits, decode_counts, top_exponent
from pulse_swarm.loco.header import BadContribution
from pulse_swarm.loco.layout import Span
from pulse_swarm.loco.payload import Framing, read_exactly, reading
from pulse_swarm.loco.screening import CLIP_FACTOR, CLIP_FLOOR, CLIP_QUORUM, check_header
from pulse_swarm.loco.settings import RoundSettings
from pulse_swarm.loco.signs import SignSum
from pulse_swarm.loco.strikes import REASON, Strikes

# The scale of a contribution that is not clipped. Scaled sums of 16,000 contributions fit 32 bits.
FULL = 1 << 10
# Of the median norm per step: a contribution with no more is reported as holding next to nothing.
SILENT_SHARE = Fraction(1, 16)
# Of what Adam can move: if the median trainer moves less, the task is solved and silence is no one's fault.
IDLE_SHARE = Fraction(1, 32)


class Sender:
    """A contribution with a sound header. Its file is open only during a read, so any number can be listed."""

    def __init__(self, peer: bytes, path: Path, framing: Framing, settings: RoundSettings) -> None:
        self.peer, self._path, self._framing = peer, path, framing
        self.steps = framing.header.steps
        self.limits, self._top = count_limits(settings, self.steps), top_exponent(settings)
        self.norm = 0  # L1, in smallest steps
        self.counts, self.scale = True, FULL

    def decode(self, index: int, firsts: Longs) -> tuple[Ints, int]:
        with reading(self._path), open(self._path, "rb", buffering=0) as file:
            data = read_exactly(file, *self._framing.span(index))
        return decode_counts(data, self._top, firsts, self.limits)


class DitheredSum:
    """One round's sum. `counts` is room for an int16 for each weight, which it overwrites."""

    def __init__(
        self,
        blocks: Sequence[Span],
        base: Mapping[str, Tensor],
        counts: Mapping[str, Tensor],
        settings: RoundSettings,
    ) -> None:
        self._blocks, self._base, self._counts, self._settings = blocks, base, counts, settings
        self._top = top_exponent(settings)
        self.senders: list[Sender] = []  # those whose bytes are valid, in order of peer id
        self.agreement: dict[bytes, int] = {}

    def screen(
        self, contributions: Sequence[tuple[bytes, Path]], round: int, base: bytes, strikes: Strikes
    ) -> dict[bytes, str]:
        """Check, add and clip the contributions. Returns the reason for leaving out each that is."""
        left_out = self._open(contributions, round, base)
        while True:
            barred = strikes.barred([sender.peer for sender in self.senders])
            for sender in self.senders:
                sender.counts = sender.peer not in barred
            if not (faults := self._add_all()):
                break
            left_out |= faults
            self.senders = [sender for sender in self.senders if sender.peer not in faults]
        self._clip()
        return left_out | dict.fromkeys(sorted(barred), REASON)

    @property
    def counted(self) -> list[Sender]:
        return [sender for sender in self.senders if sender.counts]

    @property
    def silent(self) -> list[Sender]:
        """Even a trainer that never moves sends a little, where a patch has halved a weight's step."""
        if (usual := _median_rate(self.counted)) < self._adam_rate * IDLE_SHARE:
            return []
        return [sender for sender in self.counted if sender.norm <= usual * sender.steps * SILENT_SHARE]

    @property
    def _adam_rate(self) -> Fraction:
        """The norm of an inner step that moves every weight as far as Adam can, or 0 if no bound tells that."""
        settings, parameters = self._settings, sum(block.stop - block.start for block in self._blocks)
        bound = Fraction(settings.step_bound or 0) / Fraction(2) ** settings.floor_exponent
        return parameters * bound * CLIP_FLOOR / settings.inner_steps

    def _open(self, contributions: Sequence[tuple[bytes, Path]], round: int, base: bytes) -> dict[bytes, str]:
        left_out: dict[bytes, str] = {}
        listed, seen = Counter(peer for peer, _ in contributions), set[bytes]()
        for peer, path in sorted(contributions):
            try:
                if listed[peer] > 1:
                    raise BadContribution("more than one contribution")
                with reading(path), open(path, "rb", buffering=0) as file:
                    framing = Framing(file, self._blocks)
                check_header(framing.header, round, base, self._settings)
                # Honest trainers with nothing to send write the same bytes.
                if framing.fingerprint in seen and not framing.empty:
                    raise BadContribution("duplicate of another contribution")
            except BadContribution as reason:
                left_out[peer] = str(reason)
                continue
            seen.add(framing.fingerprint)
            self.senders.append(Sender(peer, path, framing, self._settings))
        return left_out

    def _add_all(self) -> dict[bytes, str]:
        """Fill the counts, and measure every sender. Returns each one's first fault; any spoils the pass."""
        faults: dict[bytes, str] = {}
        totals = np.zeros((len(self.senders), 3), np.int64)
        for figures, found in map_ordered(self._add_block, range(len(self._blocks) if self.senders else 0)):
            totals += figures
            faults = found | faults
        signs = {}
        for sender, (norm, entries, dot) in zip(self.senders, totals.tolist(), strict=True):
            sender.norm, signs[sender.peer] = norm, agreement.Signs(entries, dot, sender.counts)
        self.agreement = agreement.measure(signs)
        return faults

    def _add_block(self, index: int) -> tuple[Longs, dict[bytes, str]]:
        """Each sender's norm, entries and dot product of signs, and the faults."""
        block = self._blocks[index]
        firsts = accumulate.first_slots(block.words(self._base), self._top)
        counts, signs = block.of(self._counts).numpy(), SignSum(block.stop - block.start)
        counts.fill(0)
        figures, faults = np.zeros((len(self.senders), 3), np.int64), {}
        for row, sender in enumerate(self.senders):
            try:
                entries, norm = sender.decode(index, firsts)
            except BadContribution as fault:
                faults[sender.peer] = str(fault)
                continue
            if sender.counts:
                accumulate.add_counts(entries, counts)
            signs.add(row, entries, sender.counts)
            figures[row, :2] = norm, len(entries)
        for row, dot in signs.dots(lambda row: self.senders[row].decode(index, firsts)[0]).items():
            figures[row, 2] = dot
        return figures, faults

    def _clip(self) -> None:
        """Scale the contributions whose norms stand out from the median norm per step down to it."""
        settings, moving = self._settings, [sender for sender in self.counted if sender.norm]
        if len(moving) < CLIP_QUORUM:
            return
        # Once a task is nearly solved, most trainers hardly move, and one with a gradient stands out.
        rate = max(_median_rate(moving) * CLIP_FACTOR, self._adam_rate)
        for sender in moving:
            allowed = rate * max(sender.steps, settings.inner_steps)
            if sender.norm > allowed:
                # Cut only to what is allowed, one in three would still double the outer step.
                sender.scale = allowed / CLIP_FACTOR * FULL // sender.norm

    def block(self, index: int) -> Sparse:
        """The sum of count times step times scale. It lasts until this thread asks for another block."""
        base = self._blocks[index].words(self._base)
        firsts = accumulate.first_slots(base, self._top)
        # Counts that may have overflowed are of no use, and every contribution is added again.
        added = FULL if sum(int(sender.limits[-1]) for sender in self.senders) < 2**15 else 0
        sums, values = scratch("sums", len(base), np.int32), scratch("sum values", len(base), np.float32)
        np.multiply(self._blocks[index].of(self._counts).numpy(), np.int32(added), out=sums)
        for sender in self.counted:
            if sender.scale != added:
                accumulate.add_scaled(sender.decode(index, firsts)[0], sender.scale - added, sums)
        accumulate.spread(base, self._top, firsts, sums, values)
        return Sparse(None, values)


def _median_rate(senders: Sequence[Sender]) -> Fraction:
    """The median norm per step."""
    return median_high([Fraction(sender.norm, sender.steps) for sender in senders] or [Fraction(0)])
