"""Checking the pieces that holders agree on, which are untrusted, and putting them together into a patch."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, median_high, mode
from typing import BinaryIO

import numpy as np
from torch import Tensor

from pulse_kernels.pool import scratch
from pulse_swarm.errors import PulseError
from pulse_swarm.loco.base_changes import as_floats
from pulse_swarm.loco.report import StepReport
from pulse_swarm.loco.settings import RoundSettings
from pulse_swarm.loco.slices import BF16, Slicing
from pulse_swarm.protocol.slices import AGREEMENT_PARTS, Piece
from pulse_swarm.sync.codec import apply_block
from pulse_swarm.sync.diffing import write_patch
from pulse_swarm.sync.layout import Block, Bytes
from pulse_swarm.sync.tensors import TensorSource

CELL = 2.0**-7  # the most that BF16 values lie apart, as a share of their size


class BadPiece(PulseError):
    """A piece that no honest holder makes."""


def check_piece(
    piece: Piece,
    slicing: Slicing,
    index: int,
    weights: Mapping[str, Tensor],
    settings: RoundSettings,
    entries: int,
) -> None:
    """Raise BadPiece unless it fits the slice's `weights` and a commit of so many `entries`, and moves no weight
    further than contributions within the bound could, with all the momentum that they could have built up."""
    if (
        len(piece.blocks) != len(slicing.blocks[index])
        or not len(piece.work) == len(piece.agreement) == entries
    ):
        raise BadPiece("it is not of this slice and round")
    gain = settings.outer_lr / (1 - settings.outer_momentum)
    for number, data in zip(slicing.blocks[index], piece.blocks, strict=True):
        if not data:
            continue
        old = slicing.spans[number].words(weights)
        new = scratch("piece", len(old), np.uint16)
        try:
            changed = apply_block(BF16, old.view(np.uint8), data, new.view(np.uint8))
        except ValueError as error:
            raise BadPiece(f"it does not decode: {error}") from None
        before, after = (as_floats(words if changed is None else words.take(changed)) for words in (old, new))
        if not np.isfinite(after).all():
            raise BadPiece("it makes a weight infinite or NaN")
        if settings.step_bound is not None:
            cells = np.abs(before) * CELL
            if (
                np.abs(after.astype(np.float64) - before)
                > 2 * gain * (cells + settings.step_bound) + 2 * cells
            ).any():
                raise BadPiece("it moves a weight past the bound")


class _Patched:
    """Weights as they are after some checked blocks of a patch."""

    def __init__(self, base: TensorSource, coded: Mapping[int, bytes]) -> None:
        self.layout, self._base = base.layout, base
        self._coded = {base.layout.blocks[number]: data for number, data in coded.items() if data}

    def read(self, block: Block) -> Bytes:
        old = self._base.read(block)
        if block not in self._coded:
            return old
        apply_block(block.spec, old, self._coded[block], new := scratch("patched", block.size, np.uint8))
        return new


def assemble(
    file: BinaryIO, pieces: Mapping[int, Piece], slicing: Slicing, weights: Mapping[str, Tensor], base: bytes
) -> bytes:
    """Write an ordinary patch, in which slices with no piece stay as they are. Returns the digest that it leads to."""
    coded = {
        number: data
        for index, piece in pieces.items()
        for number, data in zip(slicing.blocks[index], piece.blocks, strict=True)
    }
    source = TensorSource(weights)
    return write_patch(file, source, _Patched(source, coded), base).result


def verdicts(pieces: Collection[Piece], peers: Sequence[bytes]) -> StepReport:
    """On whole contributions: what most slices say of each."""
    reasons, factors, silent = defaultdict(list), defaultdict(list), defaultdict[int, int](int)
    for piece in pieces:
        for place, reason in dict(piece.left_out).items():
            reasons[place].append(reason)
        for place, factor in dict(piece.clipped).items():
            factors[place].append(factor)
        for place in set(piece.silent):
            silent[place] += 1
    places, half = dict(enumerate(peers if pieces else ())), len(pieces) // 2
    left_out = {peer: mode(reasons[place]) for place, peer in places.items() if len(reasons[place]) > half}
    counted = {place: peer for place, peer in places.items() if peer not in left_out}
    measured = {
        peer: [each for piece in pieces if (each := piece.agreement[place]) is not None]
        for place, peer in places.items()
    }
    return StepReport(
        tuple(counted.values()),
        left_out,
        {peer: median_high(factors[place]) for place, peer in counted.items() if len(factors[place]) > half},
        tuple(peer for place, peer in counted.items() if silent[place] > half),
        {peer: fmean(values) / AGREEMENT_PARTS for peer, values in measured.items() if values},
        {peer: median_high(piece.work[place] for piece in pieces) for place, peer in counted.items()},
    )
