"""Real trainers on an averager that lives in memory, where a test decides what each commit lists."""

import asyncio
import math
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from pulse_swarm import sync
from pulse_swarm.concurrency import Signal
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.forks import decide_alone
from pulse_swarm.protocol.records import Commit, Entry, Rollback
from pulse_swarm.protocol.spec import CODEC, Model, Run, RunSpec, Settings, SignedSpec
from pulse_swarm.storage.catch_up import require_plans
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.trainer import lifecycle
from pulse_swarm.trainer.gated import GatedExchange
from pulse_swarm.trainer.interfaces import Step
from pulse_swarm.trainer.stop_record import load_stop_record
from pulse_swarm.trainer.trainer import Trainer
from pulse_swarm.verifier.outer_state import OuterState
from pulse_swarm.verifier.verifier import Verifier
from tests.loco.rounds import flat, make_weights
from tests.protocol.parts import amendment, certify, ids, key, seal

CPU = torch.device("cpu")
H, LR = 2, 1e-5


def movement(name, number, size=3 * LR):
    """Of a trainer's step, over the flattened model."""
    random = np.random.default_rng([*name.encode(), number])
    return (size * random.standard_normal(len(flat(make_weights())))).astype(np.float32)


class SeededSteps:
    """Steps whose movement is known. `allowed` holds a trainer up, and `produced` is all that they moved."""

    def __init__(self, name, changed, first=0):
        self._name, self._changed, self._first = name, changed, first
        self.weights = {name: tensor.float() for name, tensor in make_weights().items()}
        self.taken, self.allowed, self.size = 0, math.inf, 3 * LR
        self.produced = np.zeros(len(flat(self.weights)))

    def load(self, weights):
        for name, tensor in self.weights.items():
            tensor.copy_(weights[name])

    def begin_round(self, lr):
        pass

    async def take(self, give_up):
        await asyncio.sleep(0)
        await self._changed.until(lambda: self.taken < self.allowed)
        return self.move()

    def move(self):
        before = flat(self.weights)
        after = before - movement(self._name, self._first + self.taken, self.size)
        self.produced += before.astype(np.float64) - after
        for name in sorted(self.weights):
            tensor = self.weights[name]
            tensor.copy_(torch.from_numpy(after[: tensor.numel()]).view(tensor.shape))
            after = after[tensor.numel() :]
        self.taken += 1
        self._changed.fire()
        return Step(reward=0.0)

    async def hand_over(self):
        pass

    def save_optimizer(self, file):
        file.write(b"none")

    def load_optimizer(self, path):
        pass


class RecordedMetrics(Metrics):
    def __init__(self):
        super().__init__()
        self.events, self.left_out = [], []

    def write(self, event, **figures):
        self.events.append({"event": event, **figures})

    def screened(self, round, report):
        self.left_out += [(round, peer, reason) for peer, reason in report.left_out.items()]


@dataclass
class MemoryAverager:
    swarm: "MemorySwarm"
    store: Store
    history: History
    offer: object = None
    version: object = None
    restart: bool = False
    round: int = -1
    due: float = math.inf
    attests: bool = False

    def deadline(self, round):
        return 0.0 if self.history.chain.round >= round else self.due

    async def agree(self, offer):
        self.offer = offer
        self.swarm.changed.fire()
        await self.swarm.changed.until(lambda: self.history.chain.round >= offer.round)
        return self.history.commit(offer.round)

    async def gather(self, commit):
        return [(entry.peer, self.swarm.archive / entry.payload.id.hex()) for entry in commit.entries]

    async def fetch(self, ref, what):
        assert self.store.holds(ref)

    def announce(self, state, round, digest):
        if state == "ready":
            self.round = round
            self.swarm.changed.fire()

    def is_attester(self):
        return self.attests or not self.history.chain.verifiers

    def attest(self, version):
        self.version = version
        self.swarm.changed.fire()

    def ask_for_restart(self, needed):
        self.restart = needed
        self.swarm.changed.fire()

    def report_trouble(self, text):
        pass

    async def fetch_version(self, round):
        plan = require_plans(self.history, self.store, round)[0]
        for ref in plan.payloads:
            self.store.add(lambda file, ref=ref: file.write((self.swarm.archive / ref.id.hex()).read_bytes()))
        return plan

    def prefetch(self, commit):
        pass


class Peer:
    """A trainer, with the same home over all its lives."""

    def __init__(self, swarm, name):
        self._swarm, self.name, self.id = swarm, name, key(name).id
        self.home = Home(swarm.folder / name)
        with self.home.locked():
            self.store = Store(self.home.payloads)
        self._earlier_steps = 0
        self.task = None

    def _exchange(self):
        state = OuterState(self._swarm.history, self.store, make_weights, CPU)
        return GatedExchange(self.averager, Verifier(self.averager, state, self.metrics), self.steps)

    def start(self, allowed=math.inf):
        self.averager = MemoryAverager(self._swarm, self.store, self._swarm.history)
        self.steps = SeededSteps(self.name, self._swarm.changed, self._earlier_steps)
        self.steps.allowed = allowed
        self.metrics = RecordedMetrics()
        self.exchange = self._exchange()
        self.trainer = Trainer(self.averager, self.steps, self.exchange, self.metrics)
        record = load_stop_record(self.home)
        lifecycle.resume(record, self.home, self.store, self.trainer)
        self.task = asyncio.create_task(self.trainer.run())
        self.task.add_done_callback(lambda _: self._swarm.changed.fire())
        return self

    def allow(self, steps=math.inf):
        self.steps.allowed = self.steps.taken + steps
        self._swarm.changed.fire()

    async def crash(self):
        self.task.cancel()
        with suppress(asyncio.CancelledError):
            await self.task
        self._earlier_steps += self.steps.taken

    async def stop(self):
        await self.crash()
        await compute(lifecycle.save, self.home, self.trainer)

    def has_offered(self):
        return self.averager.offer and self.averager.offer.round == self._swarm.chain.round + 1


class MemorySwarm:
    """Also the lone voter."""

    peer = Peer

    def __init__(self, folder, verifiers="", **settings):
        weights = make_weights()
        model = Model(
            name="m",
            revision=None,
            files=(),
            digest=sync.digest(weights),
            parameters=len(flat(weights)),
            tensors=len(weights),
        )
        spec = RunSpec(
            codec=CODEC,
            owner=key("owner").id,
            model=model,
            settings=Settings(**{"inner_steps": H, "lr": LR} | settings),
            voters=ids("V"),
            verifiers=ids(verifiers),
            max_contribution=1 << 20,
        )
        self.folder, self.archive, self.changed = folder, folder / "archive", Signal()
        self.archive.mkdir()
        self.history = History(folder / "log.sqlite", Run.open(SignedSpec.by(key("owner"), spec)))
        self.chain, self.peers = self.history.chain, []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for peer in self.peers:
            await peer.crash()
        self.history.close()

    def add(self, name, **options):
        self.peers.append(self.peer(self, name).start(**options))
        return self.peers[-1]

    async def until(self, condition):
        def failed():
            return [
                p.task for p in self.peers if p.task.done() and not p.task.cancelled() and p.task.exception()
            ]

        assert await self.changed.until(lambda: failed() or condition(), 120), "the swarm is stuck"
        for task in failed():
            task.result()

    async def offers(self, *peers):
        await self.until(lambda: all(peer.has_offered() for peer in peers))

    async def commit(self, *peers, **fields):
        """Close the round with these trainers' offers."""
        await self.offers(*peers)
        entries = []
        for peer in sorted(peers, key=lambda peer: peer.id):
            shutil.copy(peer.store.path(peer.averager.offer.payload), self.archive)
            entries.append(Entry(peer=peer.id, payload=peer.averager.offer.payload))
        chain = self.chain
        sealed = chain.seal and chain.seal.version
        commit = Commit(
            round=chain.round + 1, parent=chain.head, entries=tuple(entries), sealed=sealed, **fields
        )
        assert self.history.add(certify(chain, commit, "V"))
        self.changed.fire()

    async def seal(self, *attesters):
        round = self.chain.round
        await self.until(
            lambda: all(a.averager.version and a.averager.version.round == round for a in attesters)
        )
        ((version, _),) = Counter(attester.averager.version for attester in attesters).items()
        shutil.copy(attesters[0].store.path(version.patch), self.archive)
        assert self.history.add(seal(self.chain, version, "V"))
        self.changed.fire()

    def roll_back(self, round, weights, *verifiers):
        patch = sync.diff(make_weights(), weights)
        for peer in [*self.peers, *verifiers]:
            ref, _ = peer.store.add(lambda file: file.write(patch.data))
        shutil.copy(peer.store.path(ref), self.archive)
        self.amend(rollback=Rollback(round=round, digest=patch.result, patch=ref))

    def amend(self, **changes):
        signed = amendment(self.chain.run, self.chain.amendments + 1, **changes)
        assert self.history.add(decide_alone(key("V"), self.chain, signed))
        self.changed.fire()

    async def round(self, *peers):
        await self.commit(*peers)
        await self.seal(*peers)
