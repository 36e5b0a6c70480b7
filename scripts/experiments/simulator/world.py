"""Simulated time, and a network that loses, repeats, delays and cuts."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.records import Certificate
from pulse_swarm.protocol.spec import Run
from pulse_swarm.protocol.wire import Message
from scripts.experiments.simulator.oracle import Oracle


@dataclass
class Weather:
    """Each is a probability, but for the backlog."""

    loss: float = 0.0
    duplication: float = 0.0
    delay: float = 0.0  # of a message taking seconds, so that later ones overtake it
    failed_write: float = 0.0
    backlog: float = 3.0  # seconds that a download for the archive may take
    ambush: float = 0.0  # of a voter crashing or being cut off just as it votes


@dataclass(frozen=True)
class View:
    """What a peer whose log ends at some round knows. Modelled peers share these instead of each a Chain."""

    base: int
    ended: bool
    members: frozenset[bytes]
    rolled_back: bool = False
    slices: int = 0
    fresh: int = 0  # the round of the fresh start


class Peer:
    def __init__(self, world: "World", id: bytes) -> None:
        self.world, self.id = world, id
        self.up = True
        self.life = 0
        self.round = 0  # where its log ends
        self.store: set[bytes] = set()
        world.peers[id], world.stores[id] = self, self.store

    def later(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        """A timer, which dies with the process."""
        self.world.after(seconds, self._fire, self.life, action, arguments)

    def _fire(self, life: int, action: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if life == self.life:
            action(*arguments)

    def crash(self) -> None:
        self.up = False
        self.life += 1

    def start(self) -> None:
        raise NotImplementedError

    def restart(self) -> None:
        if not self.up:
            self.up = True
            self.start()

    def overhear(self, sender: "Peer", record: Any) -> None:
        raise NotImplementedError


class World:
    def __init__(self, run: Run, random: Random) -> None:
        self.run, self.random = run, random
        self.now = 0.0
        self.weather = Weather()
        self.cuts: set[tuple[bytes, bytes]] = set()  # (from, to)
        self.peers: dict[bytes, Peer] = {}
        self.stores: dict[bytes, set[bytes]] = {}
        self.candidates: tuple[bytes, ...] = ()
        self.oracle = Oracle(run, self.stores)
        self.events: Counter[str] = Counter()
        self.meter: Callable[[Peer, Peer, Message], None] | None = None
        self.chain = Chain(run)
        self.views = [View(0, False, frozenset(), slices=run.spec.slices)]
        self._queue: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()

    def after(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action, arguments))

    def run_for(self, seconds: float) -> None:
        end, queue = self.now + seconds, self._queue
        while queue and queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(queue)
            action(*arguments)
        self.now = end

    def happens(self, event: str, probability: float) -> bool:
        if probability and self.random.random() < probability:
            self.events[event] += 1
            return True
        return False

    def reaches(self, sender: Peer, receiver: Peer) -> bool:
        if self.cuts and (sender.id, receiver.id) in self.cuts:
            self.events["cut message"] += 1
            return False
        return receiver.up and not self.happens("lost message", self.weather.loss)

    def send(self, sender: Peer, receiver: Peer, action: Callable[..., None], message: Any) -> None:
        if not self.reaches(sender, receiver):
            return
        for _ in range(1 + self.happens("repeated message", self.weather.duplication)):
            longest = 8 if self.happens("overtaken message", self.weather.delay) else 0.1
            self.after(longest * self.random.random(), self._deliver, sender, receiver, action, message)

    def _deliver(self, sender: Peer, receiver: Peer, action: Callable[..., None], message: Any) -> None:
        if receiver.up:
            action(sender, message)

    def isolate(self, group: set[bytes], seconds: float, deaf: bool = True, mute: bool = True) -> None:
        pairs = [(inside, outside) for inside in group for outside in self.peers.keys() - group]
        cuts = {*(pairs if mute else ()), *((b, a) for a, b in pairs if deaf)}
        self.cuts |= cuts
        self.after(seconds, self.cuts.difference_update, cuts)

    def logged(self, certificate: Certificate) -> None:
        self.oracle.logged(certificate)
        chain = self.chain
        if certificate.commit.round > chain.round:
            chain.extend(certificate.commit)
            base = chain.base.round if chain.base else 0
            members, rolled_back = frozenset(chain.members), chain.rolled_back == chain.round
            self.views.append(View(base, chain.ended, members, rolled_back, chain.slices, chain.fresh.round))
            self.oracle.check_task(chain.round + 1, chain.spec_at(chain.round + 1))
