"""Taking the outer step of some slices: getting a commit's parts, and keeping each slice's state."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from pulse_kernels.pool import map_all
from pulse_swarm.concurrency import BackgroundTasks, Signal, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.loco.slices import SliceState, Slicing
from pulse_swarm.net.interfaces import ServerAccess
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.node.process import outer_step
from pulse_swarm.protocol.records import Commit, Entry, Version
from pulse_swarm.protocol.slices import Piece
from pulse_swarm.slices.parts import Parts, key_of
from pulse_swarm.verifier.outer_state import round_settings, scatter_seed, step_rewards

log = logging.getLogger(__name__)

FETCHES = 16  # at once
PATIENCE_SECONDS = 15.0  # with nothing arriving, after which the slices that lack a part are given up
POLL_SECONDS = 0.05
SMALL_SLICE = 8  # blocks. Slices with fewer cannot keep the cores busy, so several are stepped at once.

# The BF16 weights of a sealed round and digest, if they are at hand.
WeightsAt = Callable[[int, bytes], Mapping[str, Tensor] | None]


class Stepping:
    """`table` is always a version, which says who holds each slice in the round after it."""

    def __init__(self, swarm: ServerAccess, parts: Parts, weights_at: WeightsAt) -> None:
        self._swarm, self._chain, self._parts, self._weights_at = swarm, swarm.chain, parts, weights_at
        self.states: dict[int, tuple[int, SliceState]] = {}  # each with the round since which it is held
        self._fetches, self._room = BackgroundTasks(), asyncio.Semaphore(FETCHES)
        self.arrived = Signal()

    async def close(self) -> None:
        await self._fetches.close()

    def fetch(
        self, entry: Entry, round: int, sources: Mapping[bytes, Sequence[int]], slicing: Slicing
    ) -> None:
        """Get parts in the background, from each source in turn, until they are here or `stop_fetching`."""
        key = key_of(entry)

        async def attempt() -> bool:
            for source, slices in sources.items():
                if (lacking := self._parts.lacking(key, slices)) and source != self._swarm.identity.id:
                    try:
                        async with self._room:
                            await self._parts.fetch(source, entry, round, lacking, slicing)
                    except (PeerFailure, OSError) as error:
                        log.debug("no parts of round %d: %s", round, error)
                    self.arrived.fire()
            return not any(self._parts.lacking(key, slices) for slices in sources.values())

        self._fetches.start(key, partial(retry, attempt, until=bool, seconds=0.2, longest=4))

    def stop_fetching(self) -> None:
        self._fetches.cancel()

    async def prepare(self, table: Version, slices: Sequence[int], slicing: Slicing) -> None:
        """Keep the states that still hold, and start those that are new. A state that is lost stays so."""
        since = {index: table.slices[index].since for index in slices}
        self.states = {index: held for index, held in self.states.items() if since.get(index) == held[0]}

        def is_new(index: int) -> bool:
            between = map(self._swarm.history.commit, range(since[index] + 1, table.round + 1))
            return index not in self.states and not any(commit.entries for commit in between)

        if not (new := list(filter(is_new, slices))):
            return
        while (weights := self._weights_at(table.round, table.digest)) is None:
            await asyncio.sleep(POLL_SECONDS)

        def start(index: int) -> None:
            assert weights is not None
            seed = scatter_seed(since[index], table.digest)
            self.states[index] = (
                since[index],
                SliceState(slicing, index, weights, seed, self._swarm.home.path),
            )

        await outer_step(map_all, start, new)

    async def step(self, commit: Commit, table: Version, slicing: Slicing) -> dict[int, Piece]:
        """The pieces of the prepared slices whose parts can all be had. The others' states are dropped."""
        await self._gather(commit, table, slicing)
        keys = [(entry.peer, key_of(entry)) for entry in commit.entries]
        held, self.states = self.states, {}
        whole = [index for index in held if not any(self._parts.lacking(key, [index]) for _, key in keys)]
        rule = (
            round_settings(self._chain, commit.round),
            step_rewards(self._chain, commit),
            table.scale,
            table.memory,
        )
        pieces: dict[int, Piece] = {}

        def step(index: int) -> None:
            parts = [(peer, self._parts.path(key, index)) for peer, key in keys]
            try:
                pieces[index] = held[index][1].step(parts, commit.round, table.digest, *rule)
                self.states[index] = held[index]
            except (PulseError, OSError) as error:
                log.warning("cannot step slice %d of round %d: %s", index, commit.round, error)

        small = len(slicing.spans) < SMALL_SLICE * slicing.count
        await outer_step(lambda: map_all(step, whole) if small and len(whole) > 1 else list(map(step, whole)))
        return pieces

    async def _gather(self, commit: Commit, table: Version, slicing: Slicing) -> None:
        """A listed part has reached at least one of its holders, so those are asked before its trainer."""
        slices, holders = list(self.states), defaultdict(list)
        for index in slices:
            for holder in table.holders_of(index):
                holders[holder].append(index)
        lacking = [entry for entry in commit.entries if self._parts.lacking(key_of(entry), slices)]
        await self._fetches.close()
        for entry in lacking:
            others = {holder: own for holder, own in holders.items() if holder != entry.peer}
            self.fetch(entry, commit.round, others | {entry.peer: slices}, slicing)
        started = time.monotonic()
        while lacking and time.monotonic() < max(started, self._parts.progressed_at) + PATIENCE_SECONDS:
            await self.arrived.wait(1)
            lacking = [entry for entry in lacking if self._parts.lacking(key_of(entry), slices)]
        self.stop_fetching()
