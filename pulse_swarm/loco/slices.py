"""The outer step on one slice of a model: which blocks it has, a contribution's part for it, and its holder's state."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from pulse_kernels.pool import map_all
from pulse_swarm.loco import layout
from pulse_swarm.loco.header import FRAME, HEADER
from pulse_swarm.loco.payload import Framing, read_exactly
from pulse_swarm.loco.replica import Replica
from pulse_swarm.loco.report import StepReport
from pulse_swarm.loco.settings import RoundSettings
from pulse_swarm.protocol.memory import Memory
from pulse_swarm.protocol.rate_scale import RateScale
from pulse_swarm.protocol.reports import MAX_REASON
from pulse_swarm.protocol.slices import AGREEMENT_PARTS, Piece
from pulse_swarm.sync.codec import encode_block
from pulse_swarm.sync.layout import TensorSpec

BF16 = TensorSpec("a slice", "BF16", ())


class Slicing:
    """`blocks[index]` are the numbers of a slice's `spans`. The largest are dealt first, each to the smallest slice,
    so slices are nearly equal and each has some of every depth of the model."""

    def __init__(self, weights: Mapping[str, Tensor], count: int) -> None:
        self.spans, self.count = layout.split(weights), count
        self.blocks: list[list[int]] = [[] for _ in range(count)]
        sizes = [(0, index) for index in range(count)]
        for number, span in sorted(enumerate(self.spans), key=lambda item: item[1].start - item[1].stop):
            size, index = sizes[0]
            heapq.heapreplace(sizes, (size + span.stop - span.start, index))
            self.blocks[index].append(number)
        for numbers in self.blocks:
            numbers.sort()
        self.sizes = [size for size, _ in sorted(sizes, key=lambda item: item[1])]

    def views(self, index: int, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A slice as a model of its own, with a tensor for each block."""
        return {f"{number:08}": self.spans[number].of(weights) for number in self.blocks[index]}

    def largest_part(self, index: int) -> int:
        return HEADER.size + FRAME.size * len(self.blocks[index]) + self.sizes[index]

    def parts(self, contribution: Path) -> Iterator[bytes]:
        """Each is a contribution to its slice's `views`, with the header of the whole."""
        with contribution.open("rb", buffering=0) as file:
            framing = Framing(file, self.spans)
            for numbers in self.blocks:
                frames = (
                    read_exactly(file, at - FRAME.size, FRAME.size + size)
                    for at, size in map(framing.span, numbers)
                )
                yield framing.header.pack() + b"".join(frames)


class SliceState:
    """What a holder keeps of a slice. It starts from sealed `weights`, scattered by `seed`, with no momentum."""

    def __init__(
        self,
        slicing: Slicing,
        index: int,
        weights: Mapping[str, Tensor],
        seed: bytes,
        folder: Path | None = None,
    ) -> None:
        self.replica = Replica(slicing.views(index, weights), folder=folder)
        self.replica.scatter(seed, slicing.blocks[index])

    def step(
        self,
        parts: Sequence[tuple[bytes, Path]],
        round: int,
        base: bytes,
        settings: RoundSettings,
        rewards: Mapping[bytes, float],
        scale: RateScale,
        memory: Memory,
    ) -> Piece:
        """`base`, `scale` and `memory` are those of the last sealed version, which all slices go on from."""
        replica = self.replica
        before = [block.words(replica.visible).copy() for block in replica.blocks]
        replica.assume_digest(base)
        replica.remember(scale, memory)
        report = replica.step(parts, round, settings, rewards)

        def code(number: int) -> bytes:
            after = replica.blocks[number].words(replica.visible)
            return encode_block(BF16, before[number].view(np.uint8), after.view(np.uint8))[0]

        blocks = tuple(map_all(code, range(len(before))))
        return _piece(blocks, replica, report, [peer for peer, _ in parts])


def _piece(blocks: tuple[bytes, ...], replica: Replica, report: StepReport, peers: Sequence[bytes]) -> Piece:
    places = {peer: place for place, peer in enumerate(peers)}
    agreement = map(report.agreement.get, peers)
    return Piece(
        blocks=blocks,
        scale=replica.rate_scale,
        memory=replica.memory,
        work=tuple(report.work.get(peer, 0) for peer in peers),
        agreement=tuple(None if each is None else round(each * AGREEMENT_PARTS) for each in agreement),
        left_out=tuple(sorted((places[peer], why[:MAX_REASON]) for peer, why in report.left_out.items())),
        clipped=tuple(sorted((places[peer], factor) for peer, factor in report.clipped.items())),
        silent=tuple(sorted(places[peer] for peer in report.silent)),
    )
