"""Moving weights back and forth between two versions, with no second copy of them."""

from collections.abc import Iterable, Mapping
from typing import Self

import torch
from torch import Tensor


class Swap:
    """The BF16 entries in which the other version differs from the one that the weights hold."""

    def __init__(self) -> None:
        self._entries: list[tuple[Tensor, Tensor, Tensor]] = []
        self.nbytes = 0

    @classmethod
    def within(
        cls, room: int, weights: Mapping[str, Tensor], changes: Iterable[tuple[str, Tensor, Tensor]]
    ) -> Self | None:
        """None if the changes take more than `room` bytes of the host's memory, or a tensor has no flat view."""
        swap = cls()
        for name, indices, values in changes:
            try:
                bits = weights[name].view(torch.int16).view(-1)
            except RuntimeError:
                return None
            indices = indices.int() if bits.numel() < 2**31 else indices
            swap._entries.append((bits, indices, values.view(torch.int16)))
            swap.nbytes += indices.nbytes + values.nbytes
            if swap.nbytes > room:
                return None
        return swap

    def exchange(self) -> None:
        """A second call undoes the first."""
        for bits, indices, values in self._entries:
            places = indices.to(bits.device).long()
            held = bits.gather(0, places)
            bits.scatter_(0, places, values.to(bits.device))
            values.copy_(held)
