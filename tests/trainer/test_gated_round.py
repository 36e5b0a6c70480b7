"""The real round of the exchanges in which every trainer takes the outer step."""

import errno
import struct
import time

import numpy as np
import pytest
import torch
from blake3 import blake3

from pulse_swarm.errors import PulseError
from pulse_swarm.loco import RoundSettings, UnreadableContribution
from pulse_swarm.storage import catch_up, payloads
from pulse_swarm.trainer import outbox, trainer
from tests.loco import plain
from tests.loco.rounds import EXCHANGES, SHAPES, flat, make_weights
from tests.trainer.memory import LR, H, MemorySwarm, Peer, movement


def plain_settings(exchange):
    return RoundSettings(exchange, gate_gain=4.0, inner_steps=H, step_bound=8 * H * LR)


def plain_state_digest(theta, momentum):
    """As the manual gives it, for tensors of one block each."""
    data, sums = b"", b""
    for name, shape in sorted(SHAPES.items()):
        data += b"".join(struct.pack("<Q", n) for n in (len(name), len(shape), *shape)) + name.encode()
        size, total = int(np.prod(shape)), 0
        pairs = zip(
            theta[:size].view(np.uint32).tolist(), momentum[:size].view(np.uint32).tolist(), strict=True
        )
        for i, (a, b) in enumerate(pairs, 1):
            x, y = (a + i * 0x61C88647) % 2**32, (b + i * 0x27D4EB2F) % 2**32
            total += (x ^ x >> 15) * (y ^ y >> 15)
        sums += struct.pack("<Q", total % 2**64) if size else b""
        theta, momentum = theta[size:], momentum[size:]
    return blake3(data + sums, derive_key_context="pulse-swarm state digest 1").digest()


async def test_a_whole_swarm_matches_the_formulas_bit_for_bit(tmp_path):
    settings = plain_settings("pulse")
    theta = flat(make_weights())
    momentum, errors = np.zeros_like(theta), {name: np.zeros_like(theta) for name in "abc"}
    async with MemorySwarm(tmp_path, exchange="pulse", rounds=6) as swarm:
        peers = sorted((swarm.add(name) for name in errors), key=lambda peer: peer.id)
        for round in range(6):
            await swarm.round(*peers)
            sent = []
            for peer in peers:
                local = theta
                for number in range(round * H, (round + 1) * H):
                    local = local - movement(peer.name, number)
                q, errors[peer.name], _ = plain.contribute(theta, errors[peer.name], local, settings)
                sent.append(q)
            theta, momentum = plain.outer_step(theta, momentum, sent, [H] * 3, settings)
            assert swarm.chain.seal.version.state == plain_state_digest(theta, momentum)
        for peer in peers:
            await peer.task
            assert flat(peer.exchange.weights).tobytes() == theta.tobytes()
            assert flat(peer.exchange.errors.error).tobytes() == errors[peer.name].tobytes()
    assert not np.array_equal(plain.bf16(theta), flat(make_weights()))


class Audited(Peer):
    """Works out by the plain formulas what each of its contributions should send, and what the clamp drops."""

    def __init__(self, swarm, name):
        super().__init__(swarm, name)
        self.contributions, self.clamped, self.produced_before = {}, 0.0, 0.0

    def _exchange(self):
        exchange = super()._exchange()
        contribute = exchange.contribute

        def audited(file, round, steps, fresh):
            theta = flat(exchange.weights)
            local = flat(self.steps.weights) if fresh else theta
            settings = plain_settings(self._swarm.chain.run.spec.settings.exchange)
            q, _, clamped = plain.contribute(theta, flat(exchange.errors.error), local, settings)
            report = contribute(file, round, steps, fresh)
            self.contributions[round], self.clamped = (q, steps), self.clamped + clamped
            return report

        exchange.contribute = audited
        return exchange

    async def crash(self):
        await super().crash()
        self.produced_before, self.steps.produced = self.produced_before + self.steps.produced, 0.0

    def counted(self):
        commits = self._swarm.history.commits(0)
        return [self.contributions[c.round] for c in commits if self.id in [e.peer for e in c.entries]]

    def unaccounted(self):
        """For a moment at which no offer is open and no step is fresh."""
        sent = sum(q.astype(np.float64) for q, _ in self.counted())
        kept = flat(self.exchange.errors.error)
        return self.produced_before + self.steps.produced - sent - kept - self.clamped


class AuditedSwarm(MemorySwarm):
    peer = Audited

    async def last_round(self, *peers):
        """After it the trainers rest, with nothing in flight."""
        await self.offers(*peers)
        for peer in peers:
            peer.allow(0)
        await self.round(*peers)


@pytest.mark.parametrize("exchange", EXCHANGES)
async def test_all_that_is_produced_is_sent_kept_or_clamped(tmp_path, exchange, monkeypatch):
    monkeypatch.setattr(catch_up, "REPLAY_WINDOW", 1000)  # so that the crash below costs no fresh start
    async with AuditedSwarm(tmp_path, exchange=exchange) as swarm:
        steady, troubled = swarm.add("steady"), swarm.add("troubled")
        troubled.steps.size = 30 * LR
        await swarm.round(steady, troubled)

        # A refund: the commit leaves its offer out.
        await swarm.offers(troubled)
        await swarm.round(steady)
        await swarm.offers(troubled)
        troubled.allow(1)
        await swarm.round(steady, troubled)

        # A miss: the round closes during its second step.
        await swarm.until(lambda: troubled.steps.taken == 2 * H + 1)
        await swarm.round(steady)
        troubled.allow()
        await swarm.round(steady, troubled)

        # Stops: with an offer that then counts, with one that does not, and between two steps.
        for counted in ([troubled], []):
            await swarm.offers(troubled)
            await troubled.stop()
            await swarm.commit(steady, *counted)
            await swarm.seal(steady)
            troubled.start()
            await swarm.offers(troubled)
            troubled.allow(H if counted else 1)
            await swarm.round(steady, troubled)
        await swarm.until(lambda: troubled.trainer.outbox.fresh == 1)
        await troubled.stop()
        troubled.start()
        await swarm.last_round(steady, troubled)

        assert np.abs(troubled.clamped).max() > LR
        for peer in (steady, troubled):
            assert np.abs(peer.unaccounted()).max() < 1e-8
            assert sum(steps for _, steps in peer.counted()) == peer._earlier_steps + peer.steps.taken

        # A crash loses what was kept, and sends nothing twice.
        kept = flat(troubled.exchange.errors.error)
        await troubled.crash()
        troubled.start()
        steady.allow()
        await swarm.last_round(steady, troubled)
        assert np.abs(troubled.unaccounted() - kept).max() < 1e-8

        theta = flat(make_weights())
        momentum, by_id = np.zeros_like(theta), {peer.id: peer for peer in swarm.peers}
        for commit in swarm.history.commits(0):
            sent, steps = zip(
                *(by_id[e.peer].contributions[commit.round] for e in commit.entries), strict=True
            )
            theta, momentum = plain.outer_step(theta, momentum, sent, steps, plain_settings(exchange))
        assert flat(troubled.exchange.weights).tobytes() == theta.tobytes()


async def test_a_full_disk_costs_no_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "RETRY_SECONDS", 0.01)
    async with AuditedSwarm(tmp_path, exchange="pulse") as swarm:
        peer, refusals = swarm.add("a"), []

        def require(size):
            if len(refusals) < 3:
                refusals.append(size)
                raise OSError(errno.ENOSPC, "the disk is full")

        monkeypatch.setattr(peer.store, "require", require)
        await swarm.last_round(peer)
        assert len(refusals) == 3 and peer.steps.taken == H == peer.counted()[0][1]
        assert np.abs(peer.unaccounted()).max() < 1e-8


async def test_steps_leave_time_for_coding(tmp_path):
    async with MemorySwarm(tmp_path, exchange="pulse", inner_steps=4) as swarm:
        quick, slow = swarm.add("quick"), swarm.add("slow")
        slow.trainer.outbox.coding_seconds = 2000
        quick.averager.due = slow.averager.due = time.monotonic() + 1000
        await swarm.offers(quick, slow)
        assert (quick.steps.taken, slow.steps.taken) == (4, 1)
        assert quick.averager.offer.full and not slow.averager.offer.full


async def test_work_past_the_age_limit_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_AGE_ROUNDS", 2)
    async with AuditedSwarm(tmp_path, exchange="pulse") as swarm:
        steady, unlucky = swarm.add("steady"), swarm.add("unlucky")
        for _ in range(3):
            await swarm.offers(unlucky)
            assert unlucky.steps.taken == H
            old = unlucky.steps.produced.copy()
            await swarm.round(steady)
        await swarm.last_round(steady, unlucky)
        assert unlucky.steps.taken == 2 * H and unlucky.counted()[0][1] == H
        assert np.abs(unlucky.unaccounted() - old).max() < 1e-8


@pytest.mark.parametrize(
    "failure", [UnreadableContribution(errno.EMFILE, "Too many open files"), PulseError("in mid-step")]
)
async def test_a_trainer_outlives_a_contribution_that_it_cannot_read(tmp_path, monkeypatch, failure):
    async with MemorySwarm(tmp_path, exchange="pulse") as swarm:
        sound, struck = swarm.add("sound"), swarm.add("struck")
        await swarm.round(sound, struck)
        replica = struck.exchange.state.replica

        def fail_once(*_):
            monkeypatch.undo()
            if not isinstance(failure, OSError):
                replica.theta["mlp"].add_(1)
            raise failure

        monkeypatch.setattr(replica, "step", fail_once)
        for _ in range(2):
            await swarm.round(sound, struck)
        assert torch.equal(replica.theta["mlp"], sound.exchange.weights["mlp"])


@pytest.mark.parametrize(
    ("number", "damaged"), [(errno.EMFILE, False), (errno.ENOMEM, False), (errno.EIO, True)]
)
def test_only_the_disks_own_errors_mark_a_payload_damaged(tmp_path, monkeypatch, number, damaged):
    store = payloads.Store(tmp_path)
    ref, _ = store.add(lambda file: file.write(b"payload"))

    def fail(path):
        raise OSError(number, "failed")

    monkeypatch.setattr(payloads, "hash_chunks", fail)
    if damaged:
        assert store.verify(ref) is None
    else:
        with pytest.raises(OSError):
            store.verify(ref)
    assert store.holds(ref) != damaged


async def test_a_newcomer_that_cannot_replay_the_log_has_all_start_afresh_alike(tmp_path):
    async with MemorySwarm(tmp_path, exchange="dense") as swarm:
        old = swarm.add("old")
        for _ in range(6):
            await swarm.round(old)
        new = swarm.add("new")
        await swarm.until(lambda: new.averager.restart)
        await swarm.commit(old, restart=True)
        await swarm.seal(old, new)  # which requires that both name the same weights and state
        await swarm.round(old, new)
        assert not new.averager.restart and not old.metrics.left_out
