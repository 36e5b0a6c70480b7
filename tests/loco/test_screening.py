import struct

import numpy as np
import pytest
import torch

from pulse_swarm.errors import PulseError
from pulse_swarm.loco import ErrorBuffer, Replica, RoundSettings
from tests.loco import plain
from tests.loco.rounds import EXCHANGES, STEP, flat, make_weights, sent_by, settings_for, state, train, write


def overwrite(path, offset, data):
    content = bytearray(path.read_bytes())
    content[offset : offset + len(data) or None] = data
    path.write_bytes(content)


def step_beside_an_honest_peer(folder, settings, bad):
    """Returns the reasons, having checked that the result is that of the honest peer alone."""
    replica, alone = Replica(make_weights()), Replica(make_weights())
    honest = (b"honest", write(folder / "honest", replica, settings, train(replica, 0), steps=2))
    report = replica.step([*bad, honest], 1, settings)
    alone.step([honest], 1, settings)
    assert report.counted == (b"honest",) and state(replica) == state(alone) != state(Replica(make_weights()))
    return report.left_out


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.write_bytes(b""), "malformed: not a contribution"),
        (lambda path: path.write_bytes(bytes(range(256))), "malformed: not a contribution"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "malformed: cut short"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\0"), "malformed: too long"),
        (lambda path: overwrite(path, 52, b"\xff" * 4), "malformed: a block is too long"),
        (lambda path: overwrite(path, 4, b"\x02"), "unknown format version 2: upgrade pulse-swarm"),
        (lambda path: overwrite(path, 6, b"\x04"), "malformed: unknown exchange"),
        (lambda path: overwrite(path, 8, b"\x02"), "wrong round: 2"),
        (lambda path: overwrite(path, 16, b"\x00"), "steps out of range: 0"),
        (lambda path: overwrite(path, 16, b"\x05"), "steps out of range: 5"),
        (lambda path: overwrite(path, 20, bytes(32)), "wrong base"),
    ],
)
def test_a_bad_header_or_frame_is_left_out(tmp_path, exchange, spoil, reason):
    replica, settings = Replica(make_weights()), settings_for(exchange)
    spoil(write(tmp_path / "bad", replica, settings, train(replica, 1)))
    assert step_beside_an_honest_peer(tmp_path, settings, [(b"bad", tmp_path / "bad")]) == {b"bad": reason}


def test_another_exchange_is_left_out(tmp_path):
    replica = Replica(make_weights())
    bad = [(b"bad", write(tmp_path / "bad", replica, settings_for("dense"), train(replica, 1)))]
    assert step_beside_an_honest_peer(tmp_path, settings_for(), bad) == {b"bad": "wrong exchange: dense"}


@pytest.mark.parametrize("exchange", ["pulse-fp32", "dense"])
@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (float("nan"), "a value is not finite"),
        (-float("inf"), "a value is not finite"),
        (3e38, "a value is past the bound"),
        (1e-40, "malformed: a value is too small to send"),
    ],
)
def test_one_bad_value_in_the_last_block_spoils_it_all(tmp_path, exchange, value, reason):
    replica, settings = Replica(make_weights()), settings_for(exchange, step_bound=None)
    local = train(replica, 1)
    local["scalar"] += 1
    overwrite(write(tmp_path / "bad", replica, settings, local), -4, struct.pack("<f", value))
    assert step_beside_an_honest_peer(tmp_path, settings, [(b"bad", tmp_path / "bad")]) == {b"bad": reason}


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_thousandfold_values_pass_only_once_clamped(tmp_path, exchange):
    replica, settings = Replica(make_weights()), settings_for(exchange)
    local = train(replica, 1, 1000 * STEP)
    bad = [(b"bad", write(tmp_path / "bad", replica, settings_for(exchange, step_bound=None), local))]
    assert step_beside_an_honest_peer(tmp_path, settings, bad) == {b"bad": "a value is past the bound"}
    assert replica.step([(b"a", write(tmp_path / "a", replica, settings, local))], 1, settings).counted


@pytest.mark.parametrize(("factor", "passes"), [(1.419, True), (-1.421, False)])
def test_the_bound_is_1_42_times_the_clamp(tmp_path, factor, passes):
    replica = Replica({"w": torch.tensor([0.75]).bfloat16()})
    settings = settings_for("dense", step_bound=1e-3)
    path = write(tmp_path / "c", replica, settings, train(replica, 0))
    overwrite(path, -4, struct.pack("<f", factor * (2**-8 + 1e-3)))
    assert bool(replica.step([(b"a", path)], 1, settings).counted) == passes


def test_copies_and_second_helpings_are_left_out(tmp_path):
    replica, settings = Replica(make_weights()), settings_for()
    paths = [write(tmp_path / str(r), replica, settings, train(replica, r), steps=2) for r in range(3)]
    bad = [(b"mimic", paths[0]), (b"greedy", paths[1]), (b"greedy", paths[2])]
    assert step_beside_an_honest_peer(tmp_path, settings, bad) == {
        b"mimic": "duplicate of another contribution",
        b"greedy": "more than one contribution",
    }


def test_trainers_with_nothing_to_send_count_and_clip_nobody(tmp_path):
    replica, settings = Replica(make_weights()), settings_for(step_bound=None)
    idle = write(tmp_path / "idle", replica, settings, replica.theta)
    busy = write(tmp_path / "busy", replica, settings, train(replica, 0))
    sent = sent_by(busy, replica)
    report = replica.step([(b"a", idle), (b"b", idle), (b"c", idle), (b"d", busy)], 1, settings)
    assert len(report.counted) == 4 and not report.clipped
    assert np.array_equal(flat(replica.momentum), sent / 4)


def test_with_no_survivor_even_momentum_rests(tmp_path):
    replica, settings = Replica(make_weights()), settings_for()
    listed = [(b"a", write(tmp_path / "c", replica, settings, train(replica, 0)))]
    replica.step(listed, 1, settings)
    before = state(replica)
    assert replica.step(listed, 2, settings).counted == replica.step([], 2, settings).counted == ()
    assert state(replica) == before


def test_a_missing_file_is_this_peers_fault_and_moves_nothing(tmp_path):
    replica, settings = Replica(make_weights()), settings_for()
    before = state(replica)
    listed = [(b"a", write(tmp_path / "a", replica, settings, train(replica, 0))), (b"b", tmp_path / "b")]
    with pytest.raises(PulseError, match="fetch it again"):
        replica.step(listed, 1, settings)
    assert state(replica) == before


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("honest", [1, 2, 3])
def test_an_outsized_norm_is_clipped_among_three_or_more(tmp_path, exchange, honest):
    replica, settings = Replica(make_weights()), settings_for(exchange)
    sizes = [STEP] * honest + [1000 * STEP]
    paths = [write(tmp_path / str(r), replica, settings, train(replica, r, s)) for r, s in enumerate(sizes)]
    sent, theta = [sent_by(path, replica) for path in paths], flat(replica.theta)
    report = replica.step([(path.name.encode(), path) for path in paths], 1, settings)
    norms = [np.abs(q).sum() for q in sent]
    scale = max(4 * sorted(norms)[len(norms) // 2], len(theta) * STEP) / norms[-1]
    assert report.clipped == ({b"%d" % honest: pytest.approx(scale, rel=1e-4)} if honest > 1 else {})
    for applied in report.clipped.values():
        sent[-1] *= np.float32(applied)
    expected = plain.outer_step(theta, np.zeros_like(theta), sent, [4] * len(sent), settings)[0]
    assert np.array_equal(flat(replica.theta), expected)


def loss_of(weights, inputs, targets):
    hidden = torch.nn.functional.gelu(inputs @ weights["in"] + weights["bias"])
    return torch.nn.functional.mse_loss(hidden @ weights["out"], targets)


@pytest.mark.parametrize(("exchange", "rate"), [("pulse", 3e-6), ("pulse-fp32", 1e-5), ("dense", 1e-4)])
def test_no_honest_trainer_is_left_out_or_clipped_in_200_rounds_of_adamw(tmp_path, exchange, rate):
    """Trainers here are cut short, run late, are refunded, and restart in pairs with nothing."""
    steps, random, generator = 4, np.random.default_rng(0), torch.Generator().manual_seed(0)
    settings = RoundSettings(exchange, inner_steps=steps, step_bound=8 * steps * rate)
    replica = Replica(make_weights({"in": (32, 64), "bias": (64,), "out": (64, 16)}))
    teacher = torch.randn(32, 16, generator=generator) / 16
    held_out = torch.randn(256, 32, generator=generator)
    first_loss = loss_of(replica.theta, held_out, held_out @ teacher)

    def start():
        local = {name: theta.clone().requires_grad_() for name, theta in replica.theta.items()}
        optimizer = torch.optim.AdamW(local.values(), rate, (0.9, 0.95), weight_decay=0, fused=True)
        return local, optimizer, ErrorBuffer(replica)

    trainers, counted = [start() for _ in range(3)], 0
    for round in range(1, 201):
        if round % 40 == 0:
            trainers[1:] = start(), start()
        listed = []
        for index, (local, optimizer, buffer) in enumerate(trainers):
            taken = int(random.choice([1, 2, steps], p=[0.3, 0.1, 0.6]))
            for name, theta in replica.theta.items():
                local[name].detach().copy_(theta)
            for _ in range(taken):
                inputs = torch.randn(16, 32, generator=generator)
                optimizer.zero_grad()
                loss_of(local, inputs, inputs @ teacher).backward()
                optimizer.step()
            buffer.absorb(local)
            if (fate := random.random()) < 0.05:
                continue
            path = write(tmp_path / str(index), replica, settings, None, round, taken, buffer)
            if fate < 0.1:
                buffer.refund(path)
            else:
                listed.append((bytes([index]), path))
        report = replica.step(listed, round, settings)
        assert (round, report.left_out, report.clipped) == (round, {}, {})
        counted += len(report.counted)
    assert counted > 500 and loss_of(replica.theta, held_out, held_out @ teacher) < 0.9 * first_loss
