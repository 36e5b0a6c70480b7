"""The real round of the dithered exchange, with the real follower and the real verifier's state."""

import asyncio
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from pulse_swarm.loco import MAX_STEPS_FACTOR, DitheredWeights, Replica
from pulse_swarm.net.discovery.presence import OwnPresence
from pulse_swarm.node.follower import Follower
from pulse_swarm.storage.payloads import Store
from pulse_swarm.trainer import outbox
from pulse_swarm.trainer.dithered import DitheredExchange
from pulse_swarm.verifier import recovery
from pulse_swarm.verifier.outer_state import OuterState, scatter_seed
from pulse_swarm.verifier.verifier import Verifier
from tests.loco import plain
from tests.loco.rounds import flat, make_weights
from tests.trainer.memory import CPU, LR, H, MemoryAverager, MemorySwarm, Peer, RecordedMetrics


def step_sizes(base):
    return np.maximum(plain.spacing(base), 2.0 ** round(np.log2(4 * H * LR)))


class Dithered(Peer):
    """Notes by the plain formula what each contribution should hold, and where its weights started."""

    def __init__(self, swarm, name):
        super().__init__(swarm, name)
        self.contributions, self.start_offset, self.produced_before = {}, None, 0.0

    def _exchange(self):
        swarm, held = self._swarm, DitheredWeights(make_weights(), self.steps.weights)
        scatter, contribute = held.scatter, held.contribute

        def scattered(settings):
            scatter(settings, seed=self._earlier_steps + self.steps.taken + self.id[0])
            self.start_offset, self.since = self.offset(), held.round
            self.produced_before, self.steps.produced = 0.0, 0.0

        def noted(file, round, steps, settings):
            size = step_sizes(flat(held.base))
            self.contributions[round] = (np.rint(-self.offset() / size) * size, steps)
            return contribute(file, round, steps, settings)

        async def fetch_plan(choices, round):
            for ref in choices[0].payloads:
                self.store.take(
                    swarm.folder / shutil.copy(swarm.archive / ref.id.hex(), swarm.folder / self.name)
                )
            return choices[0]

        held.scatter, held.contribute = scattered, noted
        view = SimpleNamespace(
            **{name: getattr(swarm, name) for name in ("history", "chain", "changed")},
            run=swarm.chain.run,
            store=self.store,
            home=self.home,
            fetch_plan=fetch_plan,
            presence=OwnPresence("trainer"),
        )
        follower = Follower(view, SimpleNamespace(weights=make_weights), held, self.metrics)
        return DitheredExchange(self.averager, held, follower, self.steps, self.metrics)

    def offset(self):
        return flat(self.steps.weights).astype(np.float64) - flat(self.exchange.weights)

    async def crash(self):
        await super().crash()
        self.produced_before, self.steps.produced = self.produced_before + self.steps.produced, 0.0

    def counted(self):
        commits = self._swarm.history.commits(self.since)
        return [self.contributions[c.round] for c in commits if self.id in [e.peer for e in c.entries]]

    def unaccounted(self):
        """For a moment at which nothing is in flight."""
        sent, kept = sum(values for values, _ in self.counted()), self.start_offset - self.offset()
        return self.produced_before + self.steps.produced - sent - kept


class DitheredSwarm(MemorySwarm):
    peer = Dithered

    def __init__(self, folder, **settings):
        super().__init__(folder, verifiers="W", exchange="dither", **settings)
        self.store = Store(folder / "verifier")
        self.averager = MemoryAverager(self, self.store, self.history)
        self.state = OuterState(self.history, self.store, make_weights, CPU)
        self.verifier = Verifier(self.averager, self.state, RecordedMetrics())

    async def verify(self):
        self.averager.attest(await self.verifier.advance())
        await self.seal(self)

    async def round(self, *peers):
        await self.commit(*peers)
        await self.verify()

    async def finish(self, *peers):
        while not self.chain.ended:
            await self.round(*peers)
        await asyncio.gather(*(peer.task for peer in peers))


async def test_all_that_is_produced_is_sent_or_kept(tmp_path):
    async with DitheredSwarm(tmp_path, rounds=12) as swarm:
        steady, troubled = swarm.add("steady"), swarm.add("troubled")
        for _ in range(2):
            await swarm.round(steady, troubled)

        # A refund: the commit leaves its offer out.
        await swarm.offers(troubled)
        await swarm.round(steady)
        await swarm.offers(troubled)

        # A miss: the next round closes during one step.
        troubled.allow(0)
        await swarm.round(steady, troubled)
        await swarm.round(steady)
        troubled.allow()
        await swarm.round(steady, troubled)

        # Stops, with an offer that then counts, and with one that does not.
        for counted in ([troubled], []):
            await swarm.offers(troubled)
            await troubled.stop()
            await swarm.round(steady, *counted)
            troubled.start()
            await swarm.round(steady, troubled)
        await swarm.finish(steady, troubled)

        start = Replica(make_weights())
        start.scatter(scatter_seed(0, start.digest))
        theta = flat(start.theta)
        momentum, by_id = np.zeros_like(theta), {peer.id: peer for peer in swarm.peers}
        for commit in swarm.history.commits(0):
            sent, steps = zip(
                *(by_id[e.peer].contributions[commit.round] for e in commit.entries), strict=True
            )
            mean = (sum(sent) * min(H, max(steps)) / sum(steps)).astype(np.float32)
            momentum = np.float32(0.9) * momentum + mean
            theta = theta - np.float32(0.7) * (np.float32(0.9) * momentum + mean)
        assert np.abs(flat(swarm.state.replica.theta) - theta).max() < 1e-7
        for peer in (steady, troubled):
            assert peer.since == 0 and np.abs(peer.produced_before + peer.steps.produced).max() > 1e-4
            assert np.abs(peer.unaccounted()).max() < 2e-7
            assert (
                peer.exchange.digest == swarm.chain.seal.version.digest != swarm.chain.run.spec.model.digest
            )


async def test_a_crashed_trainer_starts_afresh_from_the_sealed_weights(tmp_path):
    async with DitheredSwarm(tmp_path, rounds=5) as swarm:
        steady, struck = swarm.add("steady"), swarm.add("struck")
        await swarm.round(steady, struck)
        await swarm.offers(struck)
        await struck.crash()
        await swarm.round(steady, struck)
        struck.start()
        await swarm.finish(steady, struck)
        assert struck.since == 2 and len(struck.counted()) == 3
        assert np.abs(struck.unaccounted()).max() < 2e-7


async def test_steps_go_on_until_the_patch_arrives_and_count_in_the_next_round(tmp_path):
    most = MAX_STEPS_FACTOR * H
    async with DitheredSwarm(tmp_path) as swarm:
        peer = swarm.add("a", allowed=H + 3)
        await swarm.until(lambda: peer.steps.taken == H + 3)
        await swarm.commit(peer)
        peer.allow()
        await swarm.until(lambda: peer.steps.taken == H + most)
        await asyncio.sleep(0.05)  # in which a trainer with no limit would take dozens more
        await swarm.verify()
        await swarm.offers(peer)
        assert [peer.contributions[round][1] for round in (1, 2)] == [H, most]


@pytest.mark.parametrize(("away", "kept"), [(1, True), (4, False)])
async def test_a_returning_trainer_drops_work_past_the_age_limit(tmp_path, monkeypatch, away, kept):
    monkeypatch.setattr(outbox, "MAX_AGE_ROUNDS", 2)
    async with DitheredSwarm(tmp_path, rounds=away + 1) as swarm:
        steady, absent = swarm.add("steady"), swarm.add("absent", allowed=1)
        await swarm.until(lambda: absent.steps.taken == 1)
        await absent.stop()
        for _ in range(away):
            await swarm.round(steady)
        absent.start()
        await swarm.finish(steady, absent)
        assert (absent.since, absent.steps.taken) == ((0, H - 1) if kept else (away, H))
        assert np.abs(absent.unaccounted()).max() < 2e-7


async def test_a_resumed_trainer_that_is_rounds_behind_is_not_waited_for(tmp_path, monkeypatch):
    said, announce = [], MemoryAverager.announce
    async with DitheredSwarm(tmp_path, rounds=5) as swarm:
        steady, absent = swarm.add("steady"), swarm.add("absent", allowed=1)
        await swarm.until(lambda: absent.steps.taken == 1)
        await absent.stop()
        for _ in range(3):
            await swarm.round(steady)
        monkeypatch.setattr(MemoryAverager, "announce", lambda *all: said.append(all[1:3]) or announce(*all))
        absent.start()
        await swarm.finish(steady, absent)
        assert absent.since == 0 and [round for state, round in said if state == "catching up"] == [0]


async def test_steps_that_leave_nan_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr("pulse_swarm.trainer.trainer.RETRY_SECONDS", 0.01)
    async with DitheredSwarm(tmp_path, rounds=1) as swarm:
        peer = swarm.add("a", allowed=1)
        await swarm.until(lambda: peer.steps.taken == 1)
        peer.steps.weights["norm"][0] = float("nan")
        peer.allow()
        await swarm.finish(peer)
        assert peer.steps.taken == 2 * H and np.abs(peer.unaccounted()).max() < 2e-7


async def test_a_verifier_that_loses_its_state_after_a_commit_loses_no_work(tmp_path, monkeypatch):
    monkeypatch.setattr(recovery, "LONGEST_REPLAY", 1)
    async with DitheredSwarm(tmp_path) as swarm:
        trainer = swarm.add("trainer")
        trainer.steps.size = 300 * LR
        for _ in range(3):
            await swarm.round(trainer)
        await swarm.commit(trainer)
        before, swarm.averager.attests = flat(trainer.exchange.weights), True
        swarm.state.start_over()
        verifying = asyncio.create_task(swarm.verify())
        await swarm.until(lambda: swarm.averager.restart)
        await swarm.commit(restart=True)
        await verifying
        await swarm.offers(trainer)
        moved, sent = flat(trainer.exchange.weights) - before, trainer.contributions[4][0]
        assert trainer.exchange.round == 5 and np.corrcoef(moved, -sent)[0, 1] > 0.5
