"""A large swarm with no faults, to count the control messages and bytes that a round costs each peer."""

from collections import Counter
from dataclasses import dataclass
from random import Random

from pulse_swarm.protocol.presence import Offer, Presence, SignedOffer, SignedPresence
from pulse_swarm.protocol.records import Certificate, Seal
from pulse_swarm.protocol.reports import Score
from pulse_swarm.protocol.requests import Done, Head, Heartbeat
from pulse_swarm.protocol.wire import Message
from scripts.experiments.simulator.keys import found_run, issue_pass, name, signing
from scripts.experiments.simulator.oracle import Violation
from scripts.experiments.simulator.server import Server
from scripts.experiments.simulator.trainer import Follower, Trainer, Work
from scripts.experiments.simulator.world import Peer, World

PARAMETERS = 135_000_000
PAYLOAD_BYTES = 5_000_000
STEP_SECONDS = (6.0, 7.5)
FRAME_BYTES = 4
# What a real peer fills in and a modelled one does not.
_FILLED = {"sequence": 2**50, "addresses": ("/ip4/203.0.113.7/tcp/24001",)}


@dataclass(frozen=True)
class Cost:
    """For one peer in one round, sent and received together."""

    role: str
    peers: int
    messages: float
    bytes: float


@dataclass(frozen=True)
class Report:
    costs: list[Cost]
    round_seconds: float
    entries: int
    certificate_bytes: int


def _role(peer: Peer) -> str:
    return peer.role if isinstance(peer, Follower) else "voter"


class _Meter:
    def __init__(self, world: World) -> None:
        self.messages: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.peers = Counter(map(_role, world.peers.values()))
        self._last: dict[bytes, tuple[Message, int]] = {}
        self._offers: dict[bytes, Offer] = {}
        self._head = _size(Head(round=len(world.oracle.log), sealed=len(world.oracle.log), due=1.5))
        self._done = _size(Done())

    def _count(self, role: str, size: int, messages: int = 1) -> None:
        self.messages[role] += messages
        self.bytes[role] += size

    def __call__(self, sender: Peer, receiver: Peer, message: Message) -> None:
        if self._last.get(sender.id, (None,))[0] is not message:
            self._last[sender.id] = (message, self._measure(sender, message))
        size = self._last[sender.id][1]
        if isinstance(message, Certificate | Seal) and not isinstance(receiver, Server):
            return self._count(_role(receiver), size)
        reply = self._head if isinstance(message, Presence) else self._done
        for peer in (sender, receiver):
            self._count(_role(peer), size + reply, 2)

    def _measure(self, sender: Peer, message: Message) -> int:
        if not isinstance(message, Presence):
            return _size(message)
        if message.offer and self._offers.get(sender.id) != message.offer:
            self._offers[sender.id] = message.offer
            size = _size(SignedOffer(body=message.offer, signer=sender.id, signature=bytes(64)))
            for role in ("trainer", "voter"):
                self._count(role, size * self.peers[role], self.peers[role])
        score = Score(round=message.round, digest=bytes(32), accuracy=0.5)
        extra = {"trainer": {"reward": 0.5}, "inference": {"score": score}, "bootstrap": {}}[message.role]
        body = message.model_copy(update=_FILLED | extra)  # type: ignore[operator]
        return _size(Heartbeat(presence=SignedPresence(body=body, signer=sender.id, signature=bytes(64))))


def _size(message: Message) -> int:
    return FRAME_BYTES + len(message.encode())


def measure(peers: int, trainers: int, rounds: int, seed: int = 0) -> Report:
    """Three of the peers are voters. Counting starts once the log has admitted all the others."""
    with signing(real=False) as key:
        random, owner, invite = Random(seed), key(name("owner")), key(name("invite"))
        voters = [key(name("voter", index)) for index in range(3)]
        run = found_run(owner, tuple(voter.id for voter in voters), PARAMETERS, start_trainers=trainers)
        world = World(run, random)
        for voter in voters:
            Server(world, voter)
        for index in range(peers - 3):
            id = name("peer", index)
            shown = issue_pass(run, owner, invite, 0, id)
            if index < trainers:
                Trainer(world, id, shown, Work(random.uniform(*STEP_SECONDS), PAYLOAD_BYTES))
            else:
                Follower(world, id, shown)

        def next_round() -> None:
            round, give_up = world.chain.round, world.now + 600
            while world.chain.round == round:
                world.run_for(0.1)
                if world.now > give_up:
                    raise Violation("no progress", f"at round {round}")

        while len(world.chain.members) < peers - 3:
            next_round()
        next_round()
        world.meter = meter = _Meter(world)
        started = world.now
        for _ in range(rounds):
            next_round()
    costs = [
        Cost(role, count, meter.messages[role] / count / rounds, meter.bytes[role] / count / rounds)
        for role, count in meter.peers.items()
    ]
    last = world.oracle.log[-1]
    return Report(costs, (world.now - started) / rounds, len(last.commit.entries), len(last.encode()))
