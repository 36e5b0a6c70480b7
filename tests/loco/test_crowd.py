import struct
from dataclasses import replace

import numpy as np
import pytest
import torch

from pulse_kernels import likeness
from pulse_swarm.loco import Replica, signs
from pulse_swarm.loco.dithered_sum import DUPLICATE
from pulse_swarm.loco.evidence import NOISE, RESENT
from pulse_swarm.loco.guard import guard
from pulse_swarm.loco.strikes import REASON
from pulse_swarm.protocol.rate_scale import RateScale
from tests.loco import plain
from tests.loco.crowds import LR, SETTINGS, Crowd, H, honest, peer
from tests.loco.dithering import Trainer
from tests.loco.rounds import flat
from tests.loco.test_storage import saved


def test_the_rate_rises_over_a_few_rounds_to_its_cap_and_falls_at_once(tmp_path):
    crowd, factors = Crowd(tmp_path), []
    crowd.settings = replace(SETTINGS, max_crowd=25)
    for count in 1, 30, 30, 30, 30:
        crowd.play(honest(count))
        factors.append(crowd.replica.rate_scale.factor)
    assert factors == [1, 2, 4, 5, 5]
    # The one that is left took its steps at five times its own rate, and its patch must not show that.
    (tmp_path / "lone").mkdir()
    lone = Crowd(tmp_path / "lone")
    for each in crowd, lone, lone, lone:
        each.play(honest(1))
    assert crowd.replica.rate_scale == RateScale()
    assert np.abs(flat(crowd.replica.momentum)).mean() < 1.2 * np.abs(flat(lone.replica.momentum)).mean()


def test_the_outer_step_is_the_mean_with_momentum(tmp_path):
    crowd, theta, update = Crowd(tmp_path), 0.0, 0.0
    for _ in range(3):
        base, settings, sent = flat(crowd.replica.visible), crowd.in_force, []
        listed = crowd.offer(honest(4))
        for live in crowd.live.values():
            guess = 0.5 * crowd.patch.ravel()  # which a trainer adds once it has sent
            sent.append(plain.quantize(base, (flat(live) - guess).astype(np.float32), H, settings))
        assert crowd.seal(listed).work == {peer(n): H for n in range(4)}
        update = 0.5 * update + np.mean(sent, 0)
        theta = theta - update
    assert np.mean(np.abs(flat(crowd.replica.theta) - flat(crowd.base) - theta) < 1e-6) > 0.999


def test_a_lower_lr_acts_in_the_next_round(tmp_path):
    crowd = Crowd(tmp_path)
    for _ in range(4):
        crowd.play(honest(4))
    before = np.abs(flat(crowd.replica.momentum)).mean()
    crowd.amend(LR / 16)
    # Even with steps that were taken ahead, at the old rate.
    crowd.play(dict.fromkeys(range(4), lambda crowd: 16 * crowd.honest(H // 2)))
    assert np.abs(flat(crowd.replica.momentum)).mean() < before / 12


@pytest.mark.parametrize(
    ("move", "reason"),
    [
        (lambda crowd: 0.0, None),
        (Crowd.noise, NOISE),
        (lambda crowd: crowd.noise(8), NOISE),
        (lambda crowd: crowd.patch / crowd.in_force.lr, RESENT),
        (lambda crowd: 8 * crowd.patch / crowd.in_force.lr, RESENT),
    ],
)
def test_a_third_that_does_no_work_earns_nothing_and_changes_nothing(tmp_path, move, reason):
    crowd, faulty = Crowd(tmp_path), range(6, 9)
    without = Replica(crowd.base)
    for round in range(1, 6):
        listed = crowd.offer(
            honest(6) | dict.fromkeys(faulty, move), dict(zip(faulty, (H, 16, 64), strict=True))
        )
        without.step(listed[:6], round, SETTINGS)
        report = crowd.seal(listed)
        assert {key: steps for key, steps in report.work.items() if steps} == {peer(n): H for n in range(6)}
        assert crowd.replica.rate_scale == without.rate_scale
        assert crowd.replica.digest == without.digest
    assert report.left_out == ({peer(n): reason for n in faulty} if reason else {})
    assert report.silent == (() if reason else tuple(map(peer, faulty)))


def test_among_a_few_it_takes_several_rounds_that_look_like_noise_to_be_left_out(tmp_path):
    crowd = Crowd(tmp_path)
    left_out = [list(crowd.play(honest(6) | {6: Crowd.noise}).left_out) for _ in range(5)]
    assert left_out == [[]] * 3 + [[peer(6)]] * 2


def test_the_later_of_two_like_contributions_is_the_copy(tmp_path):
    crowd = Crowd(tmp_path)
    listed = crowd.offer(dict.fromkeys((5, 6, 7), Crowd.honest))
    data = listed[0][1].read_bytes()
    (tmp_path / "copy").write_bytes(data[:16] + struct.pack("<I", 64) + data[20:])
    report = crowd.seal([*listed, (peer(0), tmp_path / "copy")])
    assert report.left_out == {peer(0): DUPLICATE} and crowd.replica.rate_scale.crowd == 300


def test_claimed_steps_count_only_as_far_as_the_size_bears_them_out(tmp_path):
    moves = honest(4) | {4: lambda crowd: crowd.honest(1), 5: lambda crowd: crowd.honest(4 * H)}
    crowd = Crowd(tmp_path)
    report = crowd.play(moves, {3: 16 * H, 4: 1, 5: 4 * H})
    assert [report.work[peer(n)] for n in range(6)] == [H, H, H, H + 1, 1, 4 * H]


def test_those_that_negate_lose_their_weight_and_are_barred_until_they_stop(tmp_path, monkeypatch):
    crowd, barred = Crowd(tmp_path), []
    for round in range(1, 19):
        sign = -1 if round <= 8 else 1
        listed = crowd.offer(
            honest(6) | dict.fromkeys((6, 7), lambda crowd, sign=sign: sign * crowd.honest())
        )
        # A verifier that starts from the snapshot, and has to decode twice, comes to the same state.
        joiner = Replica(crowd.base)
        joiner.restore(saved(crowd.replica, tmp_path / "snapshot"))
        with monkeypatch.context() as patched:
            patched.setattr(signs, "KEPT_ENTRIES", 100)
            theirs = joiner.step(listed, round, SETTINGS)
        report = crowd.seal(listed)
        assert report == theirs
        assert joiner.state_digest() == crowd.replica.state_digest()
        assert report.left_out in ({}, {peer(6): REASON, peer(7): REASON}) or round > 8
        assert round > 8 or crowd.replica.rate_scale.crowd <= 650
        barred.append(bool(report.left_out))
    assert not any(barred[:3]) and all(barred[6:8]) and not barred[-1]


def test_on_a_solved_task_no_one_is_left_out_or_silent(tmp_path):
    crowd = Crowd(tmp_path)
    for round in range(12):
        # Only some have a gradient, and those clash.
        moves = dict.fromkeys(range(8), lambda crowd: 0.0)
        moves |= {round % 8: Crowd.honest, (round + 1) % 8: Crowd.honest, 7 - round % 2: Crowd.noise}
        report = crowd.play(moves)
        assert not report.left_out and not report.silent
    assert crowd.replica.rate_scale.crowd <= 300


def test_the_dither_stays_even_when_the_rate_changes(tmp_path):
    crowd = Crowd(tmp_path)
    crowd.offer({0: lambda crowd: 0.0})
    crowd.seal([])
    held, base = crowd.held[0], flat(crowd.base)
    for factor in 8, 1 / 4:
        settings = replace(SETTINGS, lr=factor * LR)
        held.rescale(settings)
        offsets = (flat(crowd.live[0]) - base) / plain.dither_step(base, settings)
        assert np.abs(offsets).max() < 0.501 and offsets.std() == pytest.approx(12**-0.5, rel=0.02)


def test_the_guard_halves_the_rate_when_the_reward_falls_and_gives_it_back(tmp_path):
    crowd, random, allowed = Crowd(tmp_path), np.random.default_rng(0), []
    for reward in [0.5] * 4 + [0.3] * 3:
        rewards = {peer(n): reward + 0.05 * random.standard_normal() for n in range(16)}
        crowd.play(honest(16), rewards=rewards)
        allowed.append(crowd.replica.rate_scale.guard)
    assert allowed == [100, 100, 100, 100, 50, 53, 56] and crowd.in_force.lr == pytest.approx(LR * 4 * 0.56)


def test_the_guard_ignores_noise_a_lying_minority_and_a_new_task():
    random, scale, known = np.random.default_rng(1), RateScale(crowd=1600), None
    for round in range(300):
        rewards = list(0.6 + 0.1 * random.standard_normal(4 if round % 100 < 50 else 16))
        rewards[0] = -1e9 if round % 7 == 6 and len(rewards) > 4 else rewards[0]
        allowed, known = guard(scale, known, rewards)
        assert allowed == 100
    assert guard(scale, known, [0.1] * 16)[0] == 50
    assert guard(scale, guard(scale, known, [])[1], [0.1] * 16)[0] == 100


@pytest.mark.parametrize("summed", [0, 1])
def test_the_comparison_kernel_against_numpy(summed):
    random, length = np.random.default_rng(2), 1300
    own, others = random.integers(-1, 2, length), random.integers(-5, 6, length)
    patch, total = (
        random.integers(-99, 100, length).astype(np.int16),
        (others + summed * own).astype(np.int16),
    )
    entries = (np.flatnonzero(own) << 8 | 3 * own[own != 0] & 255).astype(np.int32)
    squares = chance = 0.0
    for start in range(0, length, 512):
        mine, rest, moved = (part[start : start + 512].astype(float) for part in (own, others, patch))
        rest -= moved * (rest @ moved) / (moved @ moved)
        squares, chance = squares + (mine @ rest) ** 2, chance + (mine * rest) @ (mine * rest)
    found = likeness.compare(entries, summed, total, patch, likeness.segment_dots(total, patch))
    assert found == pytest.approx((own @ total, own @ patch, (own * patch > 0).sum(), squares, chance), abs=1)


def test_threads_change_nothing(tmp_path):
    weights = {name: torch.randn(40, 512).mul(0.02).bfloat16() for name in "abcde"}
    digests = set()
    trainers = [Trainer(weights, n, SETTINGS) for n in range(4)]
    for trainer in trainers:
        trainer.train(LR, common=LR)
    listed = [(peer(n), each.send(tmp_path / str(n))) for n, each in enumerate(trainers)]
    before = torch.get_num_threads()
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            (replica := Replica(weights)).step(listed, 1, SETTINGS, {peer(0): 0.5})
            digests.add(replica.state_digest())
    finally:
        torch.set_num_threads(before)
    assert len(digests) == 1 and replica.rate_scale.crowd == 400
