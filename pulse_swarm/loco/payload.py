"""Reading a contribution's file, which is untrusted, a block at a time."""

import os
from collections.abc import Mapping, Sequence
from typing import BinaryIO

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor

from pulse_kernels.gate import EXPONENT, SMALLEST, Sparse
from pulse_kernels.gate_values import measure
from pulse_kernels.pool import map_ordered
from pulse_swarm.loco.coding import decode_block
from pulse_swarm.loco.header import FRAME, HEADER, BadContribution, Header, raw_size
from pulse_swarm.loco.layout import Span

READ_SIZE = 1 << 20


class DecodedBlocks:
    """Blocks of contributions to the current base, kept up to a budget so that few are decoded twice."""

    def __init__(self, budget: int) -> None:
        self.room = budget
        self._blocks: dict[bytes, dict[int, Sparse]] = {}

    @staticmethod
    def cost(entries: Sparse) -> int | None:
        """Bytes to keep a block, or None for one stored raw, which is as quick to read again."""
        return None if entries.positions is None else entries.positions.nbytes + entries.values.nbytes

    def get(self, fingerprint: bytes, index: int) -> Sparse | None:
        return self._blocks.get(fingerprint, {}).get(index)

    def offer(self, fingerprint: bytes, index: int, entries: Sparse) -> None:
        cost = self.cost(entries)
        if cost is not None and cost <= self.room and self.get(fingerprint, index) is None:
            self._blocks.setdefault(fingerprint, {})[index] = entries
            self.room -= cost

    def rename(self, old: bytes, new: bytes) -> None:
        self.drop(new)
        self._blocks[new] = self._blocks.pop(old, {})

    def drop(self, fingerprint: bytes) -> None:
        self.room += sum(self.cost(entries) or 0 for entries in self._blocks.pop(fingerprint, {}).values())

    def clear(self) -> None:
        for fingerprint in list(self._blocks):
            self.drop(fingerprint)


class Payload:
    """An open contribution whose header and framing are sound. Threads may read its blocks at once.

    Bad content raises BadContribution. A failing disk raises OSError, since that says nothing about
    the sender and other trainers would not see it.
    """

    def __init__(
        self, file: BinaryIO, blocks: Sequence[Span], visible: Mapping[str, Tensor], decoded: DecodedBlocks
    ) -> None:
        self._descriptor = file.fileno()
        self._blocks, self._visible, self._decoded = blocks, visible, decoded
        self._size = os.fstat(self._descriptor).st_size
        self.header = Header.unpack(os.pread(self._descriptor, HEADER.size, 0))
        self._spans = self._find_spans()
        hasher = blake3()
        for offset in range(0, self._size, READ_SIZE):
            hasher.update(self._read(offset, min(READ_SIZE, self._size - offset)))
        self.fingerprint = hasher.digest()

    def _read(self, offset: int, length: int) -> bytes:
        data = os.pread(self._descriptor, length, offset)
        if len(data) != length:
            raise OSError("a contribution's file shrank while it was being read")
        return data

    def _find_spans(self) -> list[tuple[int, int]]:
        spans = []
        offset = HEADER.size
        for block in self._blocks:
            if offset + FRAME.size > self._size:
                raise BadContribution("malformed: cut short")
            (length,) = FRAME.unpack(self._read(offset, FRAME.size))
            if length > raw_size(block.stop - block.start, self.header.exchange):
                raise BadContribution("malformed: a block is too long")
            spans.append((offset + FRAME.size, length))
            offset += FRAME.size + length
        if offset != self._size:
            raise BadContribution("malformed: cut short" if offset > self._size else "malformed: too long")
        return spans

    def entries(self, index: int) -> Sparse:
        """Span `index`, decoded against visible weights that must still be this contribution's base."""
        kept = self._decoded.get(self.fingerprint, index)
        if kept is not None:
            return kept
        base = self._blocks[index].words(self._visible)
        return decode_block(base, self._read(*self._spans[index]), self.header.exchange)

    def check(self, limits: NDArray[np.int32]) -> int:
        """Decode every block and hold its values to `limits`. Returns the sum of their magnitudes."""

        def scan(index: int) -> tuple[Sparse, int]:
            entries = self.entries(index)
            offender, norm = measure(self._blocks[index].words(self._visible), entries, limits)
            if offender >= EXPONENT:
                raise BadContribution("a value is not finite")
            if offender >= SMALLEST:
                raise BadContribution("a value is past the bound")
            if offender:
                raise BadContribution("malformed: a value is too small to send")
            return entries, norm

        total = 0
        try:
            for index, (entries, norm) in enumerate(map_ordered(scan, range(len(self._blocks)))):
                self._decoded.offer(self.fingerprint, index, entries)
                total += norm
        except BadContribution:
            self._decoded.drop(self.fingerprint)
            raise
        return total
