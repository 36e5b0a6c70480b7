"""The groups that a trainer has ordered from inference peers, and what it thinks of those peers."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pulse_swarm.concurrency import BackgroundTasks, Signal
from pulse_swarm.net import rollouts as network
from pulse_swarm.net.interfaces import Messaging
from pulse_swarm.net.limits import MAX_GROUPS_PER_TRAINER
from pulse_swarm.net.transport.rpc import PeerFailure, Refused
from pulse_swarm.protocol.identity import peer_name, short_name
from pulse_swarm.protocol.rollouts import MAX_PROMPT_TOKENS, GetRollouts, Rollouts
from pulse_swarm.rl.rollouts import Group, Rollout
from pulse_swarm.tasks.task import Example

log = logging.getLogger(__name__)

MAX_ROUNDS_BEHIND = 1
STEPS_AHEAD = 2
SHORTEST_REST_SECONDS, LONGEST_REST_SECONDS = 0.5, 60.0


@dataclass(frozen=True)
class Delivery:
    source: bytes
    round: int
    digest: bytes
    group: Group


@dataclass(frozen=True)
class Shape:
    """What every honest group has."""

    size: int
    max_new_tokens: int
    vocabulary: int
    end_tokens: frozenset[int]

    def fault(self, answer: Rollouts) -> str | None:
        if len(answer.samples) != self.size:
            return f"a group has {len(answer.samples)} samples"
        for sample in answer.samples:
            *body, last = sample.tokens
            if len(sample.tokens) != len(sample.logprobs) or max(sample.tokens) >= self.vocabulary:
                return "a sample is malformed"
            ends = len(sample.tokens) == self.max_new_tokens or last in self.end_tokens
            if not ends or len(body) >= self.max_new_tokens or not self.end_tokens.isdisjoint(body):
                return "a sample does not end where it should"
        return None


@dataclass(frozen=True)
class Order:
    prompts: Iterator[tuple[Example, list[int]]]
    shape: Shape
    per_step: int


class Pool:
    """The trainer picks every prompt, and a group leaves the pool once, so none is chosen or repeated for it."""

    def __init__(self, swarm: Messaging, order: Order) -> None:
        self._swarm, self._wanted = swarm, order
        self._ready: list[Delivery] = []
        self._ordered: Counter[bytes] = Counter()
        self._rests: dict[bytes, tuple[float, float]] = {}  # until when, and for how long
        self._banned: set[bytes] = set()
        self.changed = Signal()

    def replace_order(self, order: Order) -> None:
        self._wanted, self._ready = order, []
        self.changed.fire()

    async def run(self) -> None:
        orders = BackgroundTasks()
        try:
            while True:
                self._order(orders)
                await self.changed.wait(SHORTEST_REST_SECONDS)
        finally:
            await orders.close()

    def _order(self, orders: BackgroundTasks) -> None:
        now = time.monotonic()
        peers = [
            p
            for p in network.sources(self._swarm)
            if p not in self._banned and self._rests.get(p, (0, 0))[0] <= now
        ]
        while peers and len(self._ready) + self._ordered.total() < STEPS_AHEAD * self._wanted.per_step:
            source = min(peers, key=self._ordered.__getitem__)
            if self._ordered[source] >= MAX_GROUPS_PER_TRAINER:
                return
            self._ordered[source] += 1
            orders.start(object(), self._fetch, source)

    async def _fetch(self, source: bytes) -> None:
        order, shape = self._wanted, self._wanted.shape
        try:
            example, prompt = next(order.prompts)
            if len(prompt) > MAX_PROMPT_TOKENS:
                raise PeerFailure("the prompt is too long to send")
            request = GetRollouts(
                source=source,
                prompt=tuple(prompt),
                nonce=secrets.randbits(62),
                size=shape.size,
                tokens=shape.max_new_tokens,
            )
            answer = await network.ask(self._swarm, request)
        except PeerFailure as error:
            self._rest(source, None if isinstance(error, Refused) and error.code == "busy" else str(error))
        else:
            if fault := shape.fault(answer):
                self.ban(source, fault)
            elif source not in self._banned and order is self._wanted:
                made = [Rollout(prompt, list(s.tokens), list(s.logprobs)) for s in answer.samples]
                self._ready.append(Delivery(source, answer.round, answer.digest, Group(example, made)))
                if answer.round < self._swarm.chain.round - MAX_ROUNDS_BEHIND:
                    self._rest(source, None)  # it has patches to apply first
        finally:
            self._ordered -= Counter([source])
        self.changed.fire()

    def keep(self, is_fresh: Callable[[Delivery], bool]) -> int:
        """Drop the other groups, and count what is left."""
        self._ready = list(filter(is_fresh, self._ready))
        return len(self._ready)

    def take(self, count: int) -> list[Delivery]:
        taken, self._ready = self._ready[:count], self._ready[count:]
        for delivery in taken:
            self._rests.pop(delivery.source, None)
        if taken:
            self.changed.fire()
        return taken

    def _rest(self, source: bytes, trouble: str | None) -> None:
        """Order nothing from a peer for a while, and for longer each time until one of its groups is used."""
        until, seconds = self._rests.get(source, (0.0, SHORTEST_REST_SECONDS / 2))
        if until <= (now := time.monotonic()):
            seconds = min(LONGEST_REST_SECONDS, 2 * seconds)
            self._rests[source] = (now + seconds, seconds)
            if trouble:
                log.warning("no rollouts from %s for now: %s", short_name(source), trouble)

    def is_banned(self, source: bytes) -> bool:
        return source in self._banned

    def ban(self, source: bytes, reason: str) -> None:
        if source not in self._banned:
            log.warning("taking no more rollouts from %s: %s", peer_name(source), reason)
        self._banned.add(source)
        self._ready = [delivery for delivery in self._ready if delivery.source != source]
