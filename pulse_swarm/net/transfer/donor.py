"""A download's view of the peers that it takes chunks from."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pulse_swarm.concurrency import Signal
from pulse_swarm.net.transfer.links import Link


class Donors(Protocol):
    def donors(self, hints: frozenset[bytes], stuck: bool) -> list[bytes]: ...
    def is_spared(self, peer: bytes) -> bool: ...
    def is_thrifty(self) -> bool: ...
    def link(self, peer: bytes) -> Link: ...
    def count_received(self, peer: bytes, size: int) -> None: ...
    def distrust(self, peer: bytes) -> None: ...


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
    assigned: int = 0  # by a bootstrap, to us alone
    settled: int = 0  # and those that it has assigned to anyone
    delivered: int = 0
    won: int = 0  # second tries that arrived before the first
    queued: bool = False
    useful_at: float = field(default_factory=time.monotonic)


def on_offer(donors: Sequence[Donor]) -> int:
    chunks = 0
    for donor in donors:
        chunks |= donor.offered
    return chunks
