"""Trainers and verifiers, when the run's seals fail them or it rolls back."""

import numpy as np
import pytest
import torch

from pulse_swarm import sync
from pulse_swarm.errors import PulseError
from pulse_swarm.trainer.stop_record import load_stop_record
from tests.loco import plain
from tests.loco.rounds import flat
from tests.protocol.parts import digest, seal
from tests.trainer.memory import LR, H, MemorySwarm, movement
from tests.trainer.test_dithered_round import DitheredSwarm, step_sizes
from tests.trainer.test_gated_round import plain_settings, plain_state_digest


def versions(swarm, peers):
    found = [peer.averager.version for peer in peers]
    return set(found) if all(v and v.round == swarm.chain.round for v in found) else None


@pytest.mark.parametrize("names", ["ab", "abcd"])
async def test_trainers_that_split_evenly_rebuild_and_agree_again(tmp_path, names):
    async with MemorySwarm(tmp_path, exchange="pulse") as swarm:
        peers = [swarm.add(name) for name in names]
        await swarm.round(*peers)
        await swarm.offers(*peers)
        for peer in peers[::2]:
            next(iter(peer.exchange.state.replica.momentum.values())).view(-1)[0] += 1e-3
        counts = []
        for _ in range(4):
            await swarm.commit(*peers)
            await swarm.until(lambda: versions(swarm, peers))
            counts.append(len(versions(swarm, peers)))
        assert counts == [2, 2, 2, 1]
        await swarm.seal(*peers)
        newcomer = swarm.add("z")
        await swarm.offers(newcomer)
        assert newcomer.averager.version == swarm.chain.seal.version
        await swarm.round(*peers, newcomer)


async def test_trainers_wait_at_a_wrong_seal_and_go_on_afresh_from_a_rollback(tmp_path, caplog):
    settings = plain_settings("pulse")
    async with MemorySwarm(tmp_path, exchange="pulse") as swarm:
        peers = sorted((swarm.add(name) for name in "ab"), key=lambda peer: peer.id)
        await swarm.round(*peers)
        good = peers[0].exchange.state.replica.copy_of_visible()
        await swarm.commit(*peers)
        await swarm.until(lambda: versions(swarm, peers))
        wrong = peers[0].averager.version.model_copy(update={"digest": digest("wrong")})
        swarm.history.add(seal(swarm.chain, wrong, "V"))
        await swarm.commit(*peers)
        while caplog.text.count("amend --rollback 1`") < 2:
            await swarm.changed.wait(0.05)
            assert not any(peer.task.done() for peer in peers)

        swarm.roll_back(1, good)
        await swarm.offers(*peers)
        assert {(peer.exchange.round, peer.exchange.digest) for peer in peers} == {(4, sync.digest(good))}
        # Nothing is left of the momentum, or of what the trainers had held back.
        theta = flat({name: tensor.to(torch.float32) for name, tensor in good.items()})
        sent = []
        for peer in peers:
            local = theta
            for number in range(peer.steps.taken - H, peer.steps.taken):
                local = local - movement(peer.name, number)
            sent.append(plain.contribute(theta, 0 * theta, local, settings)[0])
        await swarm.round(*peers)
        expected = plain.outer_step(theta, 0 * theta, sent, [H] * 2, settings)
        assert swarm.chain.seal.version.state == plain_state_digest(*expected)


async def test_a_verifier_whose_word_got_no_seal_rebuilds_in_the_empty_round(tmp_path):
    async with DitheredSwarm(tmp_path) as swarm:
        swarm.chain.verifiers += (digest("another"),)
        swarm.averager.attests, state, peer = True, swarm.state, swarm.add("a")
        await swarm.round(peer)
        await swarm.commit(peer)
        right = await swarm.verifier.advance()
        next(iter(state.replica.momentum.values())).view(-1)[0] += 1e-3
        await swarm.commit()
        again = await swarm.verifier.advance()
        assert (again.round, again.base, again.digest, again.state) == (3, 1, right.digest, right.state)


async def test_a_dithered_trainer_leaves_its_unsent_work_behind_at_a_rollback(tmp_path):
    async with DitheredSwarm(tmp_path) as swarm:
        peer = swarm.add("a")
        await swarm.round(peer)
        good = swarm.state.replica.copy_of_visible()
        for _ in range(2):
            await swarm.round(peer)
        await swarm.offers(peer)
        await swarm.until(lambda: not peer.trainer.outbox.can_step_ahead)
        peer.allow(0)
        assert (np.abs(peer.offset()) > step_sizes(flat(peer.exchange.weights))).any()
        swarm.roll_back(1, good, swarm)
        await swarm.until(lambda: peer.averager.round == 4)
        assert peer.exchange.digest == sync.digest(good) and peer.trainer.outbox.carried == 0
        assert (np.abs(peer.offset()) <= step_sizes(flat(good)) / 2).all()
        peer.allow()
        await swarm.round(peer)
        assert swarm.chain.seal.version.base == 4 and swarm.chain.seal.version.digest != sync.digest(good)


async def test_a_stop_just_after_a_rollback_saves_none_of_the_old_work(tmp_path):
    async with DitheredSwarm(tmp_path) as swarm:
        peer = swarm.add("a")
        await swarm.round(peer)
        good = swarm.state.replica.copy_of_visible()
        await swarm.round(peer)
        await swarm.offers(peer)
        await swarm.until(lambda: not peer.trainer.outbox.can_step_ahead)
        peer.averager.attest = lambda _: peer.task.cancel()  # as the weights reach the rollback
        swarm.roll_back(1, good, swarm)
        await swarm.until(peer.task.done)
        await peer.stop()
        record = load_stop_record(peer.home)
        assert (record.round, record.carried, record.fresh_steps) == (3, 0, 0)


async def test_steps_that_a_new_learning_rate_wipes_out_are_not_claimed(tmp_path):
    async with DitheredSwarm(tmp_path) as swarm:
        peer = swarm.add("a")
        await swarm.offers(peer)
        await swarm.until(lambda: not peer.trainer.outbox.can_step_ahead)
        taken = peer.steps.taken
        swarm.amend(lr=LR / 100)
        await swarm.verify()
        await swarm.offers(peer)
        assert peer.contributions[2][1] == H and peer.steps.taken >= taken + H


async def test_an_amendment_before_the_seal_is_no_dispute(tmp_path, caplog):
    async with DitheredSwarm(tmp_path) as swarm:
        swarm.chain.verifiers += (digest("another"),)
        swarm.averager.attests, peer = True, swarm.add("a")
        await swarm.commit(peer)
        await swarm.verifier.advance()
        swarm.amend(rounds=9)
        assert (await swarm.verifier.advance()).round == 2
        assert "rebuilding" not in caplog.text


async def test_a_verifier_keeps_its_patch_until_it_is_attested_or_makes_it_again(tmp_path):
    async with DitheredSwarm(tmp_path) as swarm:
        await swarm.commit(swarm.add("a"))
        version = await swarm.verifier.advance()
        swarm.store.sweep([ref for pin in swarm.store.in_use for ref in pin()], -1)
        assert swarm.store.holds(version.patch)
        swarm.store.sweep([], -1)
        assert not swarm.store.holds(version.patch)
        assert await swarm.verifier.advance() == version
        assert swarm.store.verify(version.patch)


async def test_a_step_that_is_cut_short_twice_names_its_cause_and_leaves_a_whole_state(tmp_path, monkeypatch):
    async with DitheredSwarm(tmp_path) as swarm:
        await swarm.commit(swarm.add("a"))
        replica, step = swarm.state.replica, swarm.state.replica.step

        def cut_short(*arguments):
            step(*arguments)
            raise PulseError("the disk is full")

        with monkeypatch.context() as patched, pytest.raises(PulseError, match="the disk is full"):
            patched.setattr(replica, "step", cut_short)
            await swarm.verifier.advance()
        assert replica.digest == swarm.chain.run.spec.model.digest


@pytest.mark.parametrize("kind", [MemorySwarm, DitheredSwarm])
async def test_a_contribution_that_is_lost_after_coding_is_made_anew(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("pulse_swarm.trainer.trainer.RETRY_SECONDS", 0.01)
    async with kind(tmp_path) as swarm:
        peer = swarm.add("a")

        def fail_once(path):
            del peer.store.take
            raise OSError("cannot sync")

        peer.store.take = fail_once
        await swarm.offers(peer)
        assert peer.steps.taken >= 2 * H and peer.trainer.outbox.carried == H


async def test_carried_steps_go_with_the_weights_that_nan_has_spoilt(tmp_path, monkeypatch):
    monkeypatch.setattr("pulse_swarm.trainer.trainer.RETRY_SECONDS", 0.01)
    async with DitheredSwarm(tmp_path) as swarm:
        steady, spoilt = swarm.add("steady"), swarm.add("spoilt", allowed=H)
        await swarm.offers(spoilt)
        spoilt.allow(1)
        await swarm.until(lambda: spoilt.steps.taken == H + 1)
        next(iter(spoilt.steps.weights.values())).view(-1)[0] = float("nan")
        await swarm.round(steady)  # which leaves the other's offer out, so that its steps are carried
        spoilt.allow()
        await swarm.offers(spoilt)
        assert spoilt.contributions[2][1] == H and np.isfinite(flat(spoilt.steps.weights)).all()


async def test_a_trainer_that_cannot_fetch_the_patch_does_not_say_that_it_is_ready(tmp_path, monkeypatch):
    monkeypatch.setattr("pulse_swarm.node.follower.RETRY_SECONDS", 0.01)
    async with DitheredSwarm(tmp_path) as swarm:
        peer = swarm.add("a")
        await swarm.round(peer)
        await swarm.offers(peer)
        network = peer.exchange._follower._swarm
        fetch, states = network.fetch_plan, []

        async def unavailable(*_):
            states.append(network.presence.current.state)
            swarm.changed.fire()
            raise PulseError("no peer supplies it")

        network.fetch_plan = unavailable
        await swarm.round(peer)
        await swarm.until(lambda: len(states) > 3)
        assert states[-1] == "catching up"
        network.fetch_plan = fetch
        await swarm.offers(peer)
        assert network.presence.current.state == "ready"
