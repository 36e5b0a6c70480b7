"""Reading a contribution's file, which is untrusted, a block at a time."""

import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor

from pulse_kernels.gate import EXPONENT, SMALLEST, Sparse
from pulse_kernels.gate_values import measure
from pulse_kernels.pool import map_ordered
from pulse_swarm.loco.coding import decode_block
from pulse_swarm.loco.header import FRAME, HEADER, BadContribution, Header, UnreadableContribution, raw_size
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


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Name the file in any failure to read it."""
    try:
        yield
    except OSError as error:
        raise UnreadableContribution(error.errno, error.strerror or str(error), str(path)) from error


def read_exactly(file: BinaryIO, offset: int, length: int) -> bytes:
    data = os.pread(file.fileno(), length, offset)
    if len(data) != length:
        raise OSError("the file shrank while it was being read")
    return data


class Framing:
    """A contribution whose header and framing are sound, and where its blocks lie in its file.

    Bad content raises BadContribution. A failing disk raises UnreadableContribution, since that says nothing
    about the sender and other peers would not see it.
    """

    def __init__(self, file: BinaryIO, blocks: Sequence[Span]) -> None:
        with reading(file.name):
            size = os.fstat(file.fileno()).st_size
            self.header = Header.unpack(os.pread(file.fileno(), HEADER.size, 0))
            self._frames = array("q", self._find_frames(file, size, blocks))
            hasher = blake3()
            for offset in range(0, size, READ_SIZE):
                hasher.update(read_exactly(file, offset, min(READ_SIZE, size - offset)))
        self.fingerprint = hasher.digest()
        self.empty = size == HEADER.size + FRAME.size * len(blocks)

    def _find_frames(self, file: BinaryIO, size: int, blocks: Sequence[Span]) -> Iterator[int]:
        offset = HEADER.size
        for block in blocks:
            if offset + FRAME.size > size:
                raise BadContribution("malformed: cut short")
            (length,) = FRAME.unpack(read_exactly(file, offset, FRAME.size))
            if length > raw_size(block.stop - block.start, self.header.exchange):
                raise BadContribution("malformed: a block is too long")
            yield offset
            offset += FRAME.size + length
        if offset != size:
            raise BadContribution("malformed: cut short" if offset > size else "malformed: too long")
        yield offset

    def span(self, index: int) -> tuple[int, int]:
        """A block's offset and length."""
        start = self._frames[index] + FRAME.size
        return start, self._frames[index + 1] - start


class Payload(Framing):
    """An open contribution of values. Threads may read its blocks at once."""

    def __init__(
        self, file: BinaryIO, blocks: Sequence[Span], visible: Mapping[str, Tensor], decoded: DecodedBlocks
    ) -> None:
        super().__init__(file, blocks)
        self._file, self._blocks, self._visible, self._decoded = file, blocks, visible, decoded

    def entries(self, index: int) -> Sparse:
        """Span `index`, decoded against visible weights that must still be this contribution's base."""
        kept = self._decoded.get(self.fingerprint, index)
        if kept is not None:
            return kept
        base = self._blocks[index].words(self._visible)
        with reading(self._file.name):
            data = read_exactly(self._file, *self.span(index))
        return decode_block(base, data, self.header.exchange)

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
