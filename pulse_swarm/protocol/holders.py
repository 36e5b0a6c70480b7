"""Choosing the trainers that hold each slice of the outer step."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from random import Random
from typing import NamedTuple

from pulse_swarm.protocol.records import COPIES, Slice, Version

# A holder gives slices up once it has this many times its share. Each move costs the slice its momentum.
TOLERANCE = 1.25


class Candidate(NamedTuple):
    room: int  # slices
    reachable: bool
    barred_until: int = 0  # the round up to which it is passed over, because it failed as a holder


def appoint(
    count: int,
    round: int,
    before: Version | None,
    restarted: Collection[int],
    candidates: Mapping[bytes, Candidate],
    seed: bytes,
) -> tuple[tuple[bytes, ...], tuple[Slice, ...]]:
    """The `holders` and `slices` of a round's version. Holders keep the slices that they had `before`, if they can.

    An empty seat goes to a candidate with the fewest slices, preferring one that others can reach. Among those it is
    drawn by `seed`, so no one chooses a slice. A slice starts afresh if its holders change, or it is `restarted`.
    """
    random = Random(seed)
    eligible = sorted(candidates)
    random.shuffle(eligible)
    eligible.sort(key=lambda peer: max(round, candidates[peer].barred_until))
    # A barred candidate is better than a slice with one holder or none.
    del eligible[max(COPIES, sum(each.barred_until <= round for each in candidates.values())) :]
    share, load = math.ceil(TOLERANCE * COPIES * count / max(1, len(eligible))), Counter[bytes]()
    most = {peer: min(share, candidates[peer].room) for peer in eligible}
    old = [before.holders_of(index) if before else () for index in range(count)]
    table: list[list[bytes]] = []
    for holders in old:
        table.append(staying := [peer for peer in holders if load[peer] < most.get(peer, 0)])
        load.update(staying)
    for seated in table * COPIES:  # every slice gets its first holder before any gets a second
        free = [peer for peer in eligible if peer not in seated and load[peer] < candidates[peer].room]
        if free and len(seated) < COPIES:
            seated.append(min(free, key=lambda p: (load[p], not candidates[p].reachable, random.random())))
            load[seated[-1]] += 1
    everyone = sorted(load)
    places = {peer: place for place, peer in enumerate(everyone)}

    def since(index: int) -> int:
        same = index not in restarted and {*table[index]} == {*old[index]}
        return before.slices[index].since if before and same else round

    return tuple(everyone), tuple(
        Slice(holders=tuple(sorted(places[peer] for peer in seated)), since=since(index))
        for index, seated in enumerate(table)
    )
