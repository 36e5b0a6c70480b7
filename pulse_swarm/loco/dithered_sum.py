"""Checking a commit's dithered contributions, measuring them and adding them up, in integers, a block at a time.

Decoding is most of the work, so one pass does all three, on the assumption that each contribution will count in
full. Only those that are then given another weight are decoded again.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor

from pulse_kernels import accumulate, likeness
from pulse_kernels.pool import map_ordered, scratch
from pulse_kernels.ranks import Ints, Longs, Words
from pulse_swarm.loco.copies import find_copies
from pulse_swarm.loco.dithered_coding import count_limits, decode_counts, top_exponent
from pulse_swarm.loco.header import BLOCK, BadContribution
from pulse_swarm.loco.layout import Span
from pulse_swarm.loco.payload import Framing, read_exactly, reading
from pulse_swarm.loco.screening import check_header
from pulse_swarm.loco.settings import RoundSettings
from pulse_swarm.loco.signs import SignSum

# The weight of a contribution that counts in full. Weighted sums of 16,000 contributions fit 32 bits.
FULL = 1 << 10
MEASURES = 7  # of a `Sender`
DUPLICATE = "duplicate of another contribution"


class Sender:
    """A contribution with a valid header. Its file is open only during a read, so any number can be listed."""

    def __init__(self, peer: bytes, path: Path, framing: Framing, settings: RoundSettings) -> None:
        self.peer, self._path, self._framing = peer, path, framing
        self.fingerprint = framing.fingerprint
        self.steps = framing.header.steps  # as the trainer claims
        self.limits, self._top = count_limits(settings, self.steps), top_exponent(settings)
        self.summed = True  # whether the first pass adds it
        self.weight = FULL  # with which it ends up in the sum
        self.norm = 0  # L1, in units of the smallest quantization step
        self.entries = 0  # that are not 0
        self.dot = 0  # of its signs with the sum of the signs of those that are `summed`
        self.along = self.shared = self.squares = self.chance = 0  # see `likeness.compare`

    def decode(self, index: int, firsts: Longs) -> tuple[Ints, int]:
        with reading(self._path), open(self._path, "rb", buffering=0) as file:
            data = read_exactly(file, *self._framing.span(index))
        return decode_counts(data, self._top, firsts, self.limits)


class DitheredSum:
    """One round's sum. `counts` is working memory, an int16 for each weight.

    `before` gives a block's weights as they were before the last patch. With it, contributions are also measured
    against that patch, and one that is nearly a copy of an earlier one is invalid.
    """

    def __init__(
        self,
        blocks: Sequence[Span],
        base: Mapping[str, Tensor],
        counts: Mapping[str, Tensor],
        settings: RoundSettings,
        before: Callable[[Span], Words] | None = None,
    ) -> None:
        self._blocks, self._base, self._counts, self._before = blocks, base, counts, before
        self._top, self._lock, self._key = top_exponent(settings), threading.Lock(), 0
        self.settings, self.parameters = settings, sum(block.stop - block.start for block in blocks)
        self.senders: list[Sender] = []  # those whose bytes are valid, in the order given
        self._sketches = np.zeros((0, 0), np.int64)  # a row for each sender
        self.patch_squares = 0  # the last patch's dot product with itself

    def read(
        self,
        contributions: Sequence[tuple[bytes, Path]],
        round: int,
        base: bytes,
        suspects: Callable[[Sequence[bytes]], Collection[bytes]],
    ) -> dict[bytes, str]:
        """Check and measure the contributions, and add all but the `suspects`. Returns the invalid, with reasons."""
        invalid = self._open(contributions, round, base)
        # No trainer knows the sketches' hash key before all have sent.
        self._key = int.from_bytes(blake3(b"".join(each.fingerprint for each in self.senders)).digest(7))
        while True:
            unwanted = suspects([sender.peer for sender in self.senders])
            for sender in self.senders:
                sender.summed = sender.peer not in unwanted
                sender.weight = FULL * sender.summed
            if not (faults := self._add_all()):
                return invalid
            invalid |= faults
            self.senders = [sender for sender in self.senders if sender.peer not in faults]

    def _open(self, contributions: Sequence[tuple[bytes, Path]], round: int, base: bytes) -> dict[bytes, str]:
        invalid: dict[bytes, str] = {}
        listed, seen = Counter(peer for peer, _ in contributions), set[bytes]()
        for peer, path in contributions:
            try:
                if listed[peer] > 1:
                    raise BadContribution("more than one contribution")
                with reading(path), open(path, "rb", buffering=0) as file:
                    framing = Framing(file, self._blocks)
                check_header(framing.header, round, base, self.settings)
                # Honest trainers with nothing to send write the same bytes.
                if framing.fingerprint in seen and not framing.empty:
                    raise BadContribution(DUPLICATE)
            except BadContribution as reason:
                invalid[peer] = str(reason)
                continue
            seen.add(framing.fingerprint)
            self.senders.append(Sender(peer, path, framing, self.settings))
        return invalid

    def _add_all(self) -> dict[bytes, str]:
        """Fill the counts and measure every sender. If any is at fault, the pass has to be repeated without it."""
        faults: dict[bytes, str] = {}
        totals, self.patch_squares = np.zeros((len(self.senders), MEASURES), np.int64), 0
        self._sketches = np.zeros((len(self.senders), 1 << likeness.SKETCH_BITS), np.int64)
        blocks = range(len(self._blocks) if self.senders else 0)
        for measures, squares, found in map_ordered(self._add_block, blocks):
            totals += measures
            self.patch_squares += squares
            faults = found | faults
        for each, row in zip(self.senders, totals.tolist(), strict=True):
            each.norm, each.entries, each.dot, each.along, each.shared, each.squares, each.chance = row
        if faults or not self._before:
            return faults
        copies = find_copies(self._sketches, [sender.entries for sender in self.senders])
        return {self.senders[row].peer: DUPLICATE for row in copies}

    def _add_block(self, index: int) -> tuple[Longs, int, dict[bytes, str]]:
        """This block's part of each sender's measures and of `patch_squares`, and the faults found in it."""
        block = self._blocks[index]
        base = block.words(self._base)
        firsts = accumulate.first_slots(base, self._top)
        counts, signs = block.of(self._counts).numpy(), SignSum(len(base))
        counts.fill(0)
        measures, faults = np.zeros((len(self.senders), MEASURES), np.int64), {}
        for row, sender in enumerate(self.senders):
            try:
                entries, norm = sender.decode(index, firsts)
            except BadContribution as fault:
                faults[sender.peer] = str(fault)
                continue
            if sender.summed:
                accumulate.add_counts(entries, counts)
            signs.add(row, entries, sender.summed)
            measures[row, :2] = norm, len(entries)

        def decode_again(row: int) -> Ints:
            return self.senders[row].decode(index, firsts)[0]

        if not self._before:
            for row, dot in signs.dots(decode_again).items():
                measures[row, 2] = dot
            return measures, 0, faults
        patch = scratch("last patch", len(base), np.int16)
        likeness.patch_by_slot(base, self._before(block), self._top, firsts, patch)
        dots = likeness.segment_dots(signs.signs, patch)
        for row, entries in signs.rows(decode_again):
            measures[row, 2:] = likeness.compare(
                entries, int(self.senders[row].summed), signs.signs, patch, dots
            )
            sketch = np.zeros_like(self._sketches[row])
            likeness.add_to_sketch(entries, np.uint64(self._key + index * BLOCK), sketch)
            with self._lock:
                self._sketches[row] += sketch
        return measures, int(dots[:, 1].sum()), faults

    def block(self, index: int) -> NDArray[np.float32]:
        """The sum of count times quantization step times weight. This thread's next call overwrites it."""
        base = self._blocks[index].words(self._base)
        firsts = accumulate.first_slots(base, self._top)
        # If the 16-bit counts may have overflowed, every contribution is added again.
        added = FULL if sum(int(sender.limits[-1]) for sender in self.senders) < 2**15 else 0
        sums, values = scratch("sums", len(base), np.int32), scratch("sum values", len(base), np.float32)
        np.multiply(self._blocks[index].of(self._counts).numpy(), np.int32(added), out=sums)
        for sender in self.senders:
            if missing := sender.weight - added * sender.summed:
                accumulate.add_scaled(sender.decode(index, firsts)[0], missing, sums)
        accumulate.spread(base, self._top, firsts, sums, values)
        return values
