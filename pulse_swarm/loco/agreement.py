"""How far a contribution agrees with the rest: the cosine between its signs and the sum of the others'."""

import math
from collections.abc import Mapping
from typing import NamedTuple

# Agreement is a whole number of these parts of 1, so that every verifier gets the same.
PARTS = 1 << 20


class Signs(NamedTuple):
    """What a pass over the blocks learns of one contribution's signs."""

    entries: int
    dot: int  # with the sum of the signs of the contributions that are summed
    summed: bool  # whether it is one of those


def measure(signs: Mapping[bytes, Signs]) -> dict[bytes, int]:
    """Each peer's agreement in `PARTS`. There is none if it sent nothing, or the others did."""
    squared_sum = sum(each.dot for each in signs.values() if each.summed)
    agreement = {}
    for peer, (entries, dot, summed) in signs.items():
        squared_others = squared_sum - 2 * dot + entries if summed else squared_sum
        with_others = dot - entries if summed else dot
        if entries and squared_others:
            size = math.isqrt((with_others * PARTS) ** 2 // (entries * squared_others))
            agreement[peer] = size if with_others > 0 else -size
    return agreement
