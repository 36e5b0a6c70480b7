"""The outer step in slices, with the holders' and the voter's own arithmetic, and no network."""

import io
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from pulse_swarm import loco, sync
from pulse_swarm.loco.pieces import assemble, check_piece, verdicts
from pulse_swarm.loco.slices import SliceState, Slicing
from pulse_swarm.protocol.memory import Memory, merged
from pulse_swarm.protocol.rate_scale import RateScale, median_scale
from pulse_swarm.protocol.records import COPIES
from pulse_swarm.verifier.outer_state import scatter_seed


def in_rows(weights: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    """Views that make `count` tensors of each, so that a small model has blocks for so many slices."""
    if not count:
        return dict(weights)
    return {
        f"{name}.{n:03}": rows for name in weights for n, rows in enumerate(weights[name].tensor_split(count))
    }


class Sliced:
    """It stands in for a `Replica`. In each round, each holder is lost with the chance `replaced`."""

    def __init__(
        self, visible: Mapping[str, Tensor], count: int, replaced: float, seed: int, folder: Path
    ) -> None:
        self.visible, self.digest = visible, sync.digest(visible)
        self.rate_scale, self._memory = RateScale(), Memory()
        self._slicing, self._replaced, self._random = Slicing(visible, count), replaced, random.Random(seed)
        self._folder, self._states = folder, dict[int, SliceState]()
        self.missed: list[int] = []  # the blocks of the slices that the last step left as they were

    def step(
        self,
        listed: Sequence[tuple[bytes, Path]],
        round: int,
        settings: loco.RoundSettings,
        rewards: Mapping[bytes, float],
    ) -> loco.StepReport:
        slicing, pieces, self.missed = self._slicing, {}, []
        for peer, path in listed:
            for index, part in enumerate(slicing.parts(path)):
                (self._folder / f"{peer.hex()}.{index}").write_bytes(part)
        for index in range(slicing.count):
            if any(self._random.random() < self._replaced for _ in range(COPIES)):
                self._states.pop(index, None)
                self.missed += slicing.blocks[index]
                continue
            if index not in self._states:
                self._states[index] = SliceState(
                    slicing, index, self.visible, scatter_seed(round - 1, self.digest)
                )
            parts = [(peer, self._folder / f"{peer.hex()}.{index}") for peer, _ in listed]
            known = self.rate_scale, self._memory
            pieces[index] = self._states[index].step(parts, round, self.digest, settings, rewards, *known)
            check_piece(
                pieces[index], slicing, index, self.visible, settings.at(self.rate_scale), len(listed)
            )
        assemble(patch := io.BytesIO(), pieces, slicing, self.visible, self.digest)
        self.digest = sync.apply(self.visible, patch.getvalue())
        if pieces:
            self.rate_scale = median_scale([piece.scale for piece in pieces.values()])
            self._memory = merged([piece.memory for piece in pieces.values()])
        return verdicts(pieces.values(), [peer for peer, _ in listed])
