"""Modelled trainers, verifiers and inference peers: they check in, offer and attest, and compute nothing."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from pulse_swarm.protocol.invites import Pass
from pulse_swarm.protocol.presence import Offer, Presence, Role
from pulse_swarm.protocol.records import Certificate, Seal, Version
from pulse_swarm.protocol.round_deadline import HEARTBEAT_SECONDS
from pulse_swarm.protocol.spec import Ref
from scripts.experiments.simulator.keys import name
from scripts.experiments.simulator.server import Server
from scripts.experiments.simulator.world import Peer, World

Lie = Literal["withholds", "hurries", "equivocates", "bends its pieces", "takes no parts", "lags"]


@dataclass(frozen=True)
class Work:
    step_seconds: float
    payload_bytes: int


@lru_cache(maxsize=256)
def _version(round: int, base: int, size: int, variant: int = 0) -> Version:
    digest = name("weights", round, variant)
    patch = Ref(id=name("patch", round, base, variant), size=size)
    return Version(round=round, digest=digest, state=digest, base=base, patch=patch)


class Follower(Peer):
    role: Role = "inference"
    period = 2 * HEARTBEAT_SECONDS

    def __init__(self, world: World, id: bytes, shown: Pass) -> None:
        super().__init__(world, id)
        self._shown = shown
        self.lie: Lie | None = None
        self.start()

    def start(self) -> None:
        self.presence = Presence(sequence=0, role=self.role, state="ready", shown=self._shown)
        self._deadline = float("inf")
        self._told_at = float("-inf")
        self.later(self.period * self.world.random.random(), self._pulse)
        self._follow()

    def _pulse(self) -> None:
        left = self._told_at + self.period - self.world.now
        if left < 1e-6:
            self._check_in()
            left = self.period
        self.later(left, self._pulse)

    def _update(self, **fields: Any) -> None:
        self.presence = self.presence.model_copy(update=fields)
        self._check_in()

    def leave(self) -> None:
        self._update(state="leaving")
        self.crash()

    def _told(self, seat: int) -> Presence:
        version = self.presence.version
        if self.lie == "equivocates" and version:
            other = _version(version.round, version.base, version.patch.size, seat % 2)
            self.store.add(other.patch.id)
            self.world.events["false attestation"] += seat % 2
            return self.presence.model_copy(update={"version": other})
        return self.presence

    def _attest(self, size: int) -> None:
        view = self.world.views[self.round]
        version = _version(self.round, view.base, size) if self.round and not view.rolled_back else None
        self.store.clear()
        self.store.update([version.patch.id] if version else [])
        self._update(**self._standing(), version=version)

    def _check_in(self) -> None:
        world = self.world
        self._told_at = world.now
        newest = self.round
        for seat, id in enumerate(world.oracle.voters[self.round]):
            voter = world.peers[id]
            assert isinstance(voter, Server)
            if world.meter:
                world.meter(self, voter, self.presence)
            if world.reaches(self, voter):
                voter.hear(self, self._told(seat))
                if world.reaches(voter, self):
                    newest = max(newest, voter.round)
                    self._answered(voter)
        if newest > self.round:
            self.later(0.1, self._learn, newest)

    def _answered(self, voter: Server) -> None:
        pass

    def overhear(self, sender: Peer, record: Certificate | Seal) -> None:
        if isinstance(record, Certificate) and record.commit.round == self.round + 1:
            self._learn(record.commit.round)

    def _learn(self, round: int) -> None:
        if round > self.round:
            self.round, self._deadline = round, float("inf")
            self._follow()

    def _follow(self) -> None:
        self._update(**self._standing())

    def _standing(self) -> dict[str, Any]:
        admitted = self.id in self.world.views[self.round].members
        return {"round": self.round, "digest": name(self.round), "shown": None if admitted else self._shown}


class Verifier(Follower):
    """Takes its time over each commit, and attests only the newest. One that has lost its state waits for a
    fresh start."""

    role = "verifier"

    def __init__(self, world: World, id: bytes, shown: Pass, work: Work) -> None:
        self._work = work
        self.lost: int | None = None  # the fresh start from which it cannot replay
        super().__init__(world, id, shown)

    def _follow(self) -> None:
        self.later(self._work.step_seconds, self._verified, self.round)

    def _verified(self, round: int) -> None:
        if round != self.round:
            return
        if self.lost is not None and self.world.views[round].fresh <= self.lost:
            return self._update(**self._standing(), restart=self.lost + 1)
        self.lost, self.presence = None, self.presence.model_copy(update={"restart": 0})
        self._attest(self._work.payload_bytes)


class Trainer(Follower):
    """Follows the real Trainer: at least one step, no more than fit, and late work goes first.

    In a dithered run it attests nothing, and offers only once it knows the seal of the round before.
    """

    role = "trainer"
    period = HEARTBEAT_SECONDS

    def __init__(self, world: World, id: bytes, shown: Pass, work: Work) -> None:
        self.work = work
        self._sealed = 0  # the newest round whose seal it has heard of
        super().__init__(world, id, shown)

    def start(self) -> None:
        self.store.clear()
        self._stepping = self._carrying = False
        self._offer: Offer | None = None
        super().start()

    def overhear(self, sender: Peer, record: Certificate | Seal) -> None:
        super().overhear(sender, record)
        if isinstance(record, Seal):
            self._learn_seal(record.version.round)

    @property
    def _awaits_seal(self) -> bool:
        world = self.world
        sealed = self._sealed >= self.round or world.views[self.round].rolled_back
        return world.run.spec.exchange.needs_verifiers and not sealed

    def _learn_seal(self, round: int) -> None:
        if round == self.round and self._awaits_seal:
            self._sealed = round
            self._follow()

    def _answered(self, voter: Server) -> None:
        if self._awaits_seal and voter.chain.seal:
            self.later(0.1, self._learn_seal, voter.round)
        if self._stepping and voter.round == self.round and voter.id in voter.chain.voters:
            self._deadline = voter.voter.due(self.world.now)

    def _follow(self) -> None:
        if self._stepping:
            return
        world, view, size = self.world, self.world.views[self.round], self.work.payload_bytes
        if self._offer:
            entries = world.oracle.log[self._offer.round - 1].commit.entries
            self._carrying = all(entry.peer != self.id for entry in entries)
            self._offer = None
        if world.run.spec.exchange.needs_verifiers:
            self.store.clear()
            super()._follow()
        else:
            self._attest(size)
        if view.ended or self._awaits_seal:
            return
        self._stepping = True
        if self._carrying or self.lie == "hurries":
            self.later(0.05, self._contribute, self.round + 1, self.lie == "hurries")
        else:
            self.later(self.work.step_seconds, self._step, self.round + 1, 1)

    def _step(self, round: int, steps: int) -> None:
        full = steps == self.world.run.spec.settings.inner_steps
        if full or self.round >= round or self.world.now + self.work.step_seconds > self._deadline:
            self._contribute(round, full)
        else:
            self.later(self.work.step_seconds, self._step, round, steps + 1)

    def _contribute(self, round: int, full: bool) -> None:
        self._stepping = False
        if self.round >= round:
            self._carrying = True
            return self._follow()
        payload = Ref(id=self.world.random.randbytes(32), size=self.work.payload_bytes)
        if not self.world.happens("withheld contribution", self.lie == "withholds"):
            self.store.add(payload.id)
        parts = name("parts", payload.id) if self.world.views[self.round].slices else None
        self._offer = Offer(round=round, payload=payload, full=full, parts=parts)
        self._update(offer=self._offer)
