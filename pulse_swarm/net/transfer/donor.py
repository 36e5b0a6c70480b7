"""A download's view of one donor."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from pulse_swarm.concurrency import Signal
from pulse_swarm.net.transfer.links import Link


@dataclass
class Donor:
    """Sets of chunks are integers, with a bit for each."""

    peer: bytes
    link: Link
    spared: bool  # a bootstrap, for whose traffic someone pays
    task: asyncio.Task[None] = field(init=False)
    changed: Signal = field(default_factory=Signal)
    offered: int = 0
    asking: int = 0
    dealt: int = 0  # by a bootstrap, to us alone
    settled: int = 0  # and those that it has dealt to anyone
    delivered: int = 0
    queued: bool = False
    useful_at: float = field(default_factory=time.monotonic)


def on_offer(donors: Sequence[Donor]) -> int:
    chunks = 0
    for donor in donors:
        chunks |= donor.offered
    return chunks
