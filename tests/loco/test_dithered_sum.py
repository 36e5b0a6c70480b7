import os
import resource
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch

from pulse_swarm.loco import DitheredWeights, Replica, UnreadableContribution, signs
from tests.kernels.codec_reference import decode
from tests.loco import golden, plain
from tests.loco.dithering import SETTINGS, Trainer
from tests.loco.rounds import EXCHANGES, STEP, flat, make_weights, settings_for, state, train, write
from tests.loco.test_format import damage


def test_the_golden_contribution_is_written_and_read_unchanged(tmp_path):
    replica, local = golden.make_dithered_input()
    base, data = flat(replica.visible), golden.path_of("dither", 1).read_bytes()
    expected = plain.quantize(base, flat(local), golden.STEPS, SETTINGS)
    with open(tmp_path / "c", "wb") as file:
        DitheredWeights(replica.visible, local).contribute(file, golden.ROUND, golden.STEPS, SETTINGS)
    assert (tmp_path / "c").read_bytes() == data
    assert data[:52] == b"PLCO" + struct.pack("<HHQI", 1, 3, 7, 3) + replica.digest
    counts, length = expected / plain.dither_step(base, SETTINGS), int.from_bytes(data[52:56], "little")
    words = replica.visible["coded"].view(torch.uint16).flatten().long()
    positions, values = (part.tolist() for part in decode(words, 7, data[56 : 56 + length]))
    assert positions == list(np.flatnonzero(counts[:600])) and values == list(counts[positions])
    # An empty block, and a raw one whose last weight has the largest step.
    assert data[56 + length :] == struct.pack("<II3b", 0, 3, *counts[[606, 604, 605]].astype(int))
    replica.step([(b"a", golden.path_of("dither", 1))], golden.ROUND, SETTINGS)
    assert np.array_equal(flat(replica.momentum), expected)


def offers(tmp_path, weights, sizes, steps=4, settings=SETTINGS, common=0.0):
    """A contribution for each size of movement, and the values in each."""
    listed, sent = [], []
    for number, size in enumerate(sizes):
        trainer = Trainer(weights, number, settings)
        trainer.train(size, common if size else 0.0)
        sent.append(plain.quantize(flat(weights), flat(trainer.w), steps, settings))
        listed.append((number.to_bytes(2), trainer.send(tmp_path / str(number), steps)))
    return listed, sent


@pytest.mark.parametrize("room", [signs.KEPT_ENTRIES, 100])
def test_a_contribution_thirty_times_too_large_is_clipped(tmp_path, monkeypatch, room):
    monkeypatch.setattr(signs, "KEPT_ENTRIES", room)
    replica = Replica(weights := make_weights())
    listed, sent = offers(tmp_path, weights, [STEP / 2, 15 * STEP, STEP / 2, 0], common=STEP / 4)
    report = replica.step(listed[::-1], 1, SETTINGS)
    norms = [np.abs(values).sum(dtype=np.float64) for values in sent]
    scale = np.floor(max(norms[0], norms[2]) / norms[1] * 1024) / 1024
    assert report.clipped == {listed[1][0]: scale} and scale < 0.5
    assert report.silent == (listed[3][0],) and len(report.counted) == 4
    assert np.array_equal(flat(replica.momentum), (sent[0] + sent[1] * np.float32(scale) + sent[2]) / 4)
    expected = {listed[n][0]: plain.agreement(sent, n) for n in range(3)}
    assert report.agreement == pytest.approx(expected, abs=1e-6)


def test_a_trainer_with_a_gradient_is_not_clipped_among_ones_at_rest(tmp_path):
    listed, sent = offers(tmp_path, weights := make_weights(), [STEP / 20, STEP / 20, STEP])
    assert all(map(np.any, sent)) and not Replica(weights).step(listed, 1, SETTINGS).clipped


def test_bad_contributions_are_left_out_and_leave_no_trace(tmp_path):
    weights = make_weights()
    listed, _ = offers(tmp_path, weights, [STEP, STEP])
    clean, replica = Replica(weights), Replica(weights)
    expected = clean.step(listed, 1, SETTINGS)

    def made(name, settings=SETTINGS, size=STEP, base=weights, steps=4, round=1, claim=None):
        trainer = Trainer(base, 7, settings)
        trainer.train(size)
        data = trainer.send(tmp_path / name, steps, round).read_bytes()
        (tmp_path / name).write_bytes(
            data if claim is None else data[:16] + struct.pack("<I", claim) + data[20:]
        )
        return tmp_path / name

    bad = {
        "wrong round: 2": made("round", round=2),
        "wrong base": made("base", base=make_weights(seed=1)),
        "wrong exchange: pulse": write(tmp_path / "pulse", replica, settings_for(), train(replica, 0)),
        "wrong step size": made("lr", replace(SETTINGS, lr=2 * SETTINGS.lr)),
        "steps out of range: 65": made("steps", claim=65),
        "a value is past the bound": made("large", size=20 * STEP, steps=64, claim=4),
        "duplicate of another contribution": listed[0][1],
    }
    twice = [(b"twice", made("twice"))] * 2
    report = replica.step(listed + twice + [(why.encode(), path) for why, path in bad.items()], 1, SETTINGS)
    assert report.left_out == {why.encode(): why for why in bad} | {b"twice": "more than one contribution"}
    assert replace(report, left_out={}) == expected and state(replica) == state(clean)


def test_a_damaged_contribution_is_left_out_wholly_or_stays_within_the_bound(tmp_path):
    random, weights = np.random.default_rng(2), make_weights({"a": (900,), "b": (3,), "c": (20, 10)})
    replica, base = Replica(weights), flat(weights)
    data = offers(tmp_path, weights, [3 * STEP])[0][0][1].read_bytes()
    limit, before, reasons = plain.dither_step(base, SETTINGS) + SETTINGS.step_bound, state(replica), []
    for _ in range(600):
        (tmp_path / "c").write_bytes(damage(random, data, start=48))
        report = replica.step([(b"a", tmp_path / "c")], 1, SETTINGS)
        reasons.append(report.left_out.get(b"a", "counted"))
        if report.left_out:
            assert state(replica) == before
        else:
            assert (np.abs(flat(replica.momentum)) <= limit).all()
            replica.reset(weights)
    assert {"counted", "malformed: a block does not decode", "a value is past the bound"} <= set(reasons)


def test_a_block_coded_against_another_base_is_refused(tmp_path):
    weights, other = ({"w": torch.full((500,), size, dtype=torch.bfloat16)} for size in (0.5, 0.01))
    replica, data = Replica(weights), offers(tmp_path, other, [STEP])[0][0][1].read_bytes()
    (tmp_path / "c").write_bytes(data[:20] + replica.digest + data[52:])
    report = replica.step([(b"a", tmp_path / "c")], 1, SETTINGS)
    assert report.left_out == {b"a": "malformed: a block does not fit its base"}


def test_hundreds_of_contributions_need_few_descriptors_and_do_not_overflow(tmp_path):
    settings, weights = replace(SETTINGS, step_bound=None), make_weights({"w": (40,)})
    listed, sent = offers(tmp_path, weights, [20 * STEP] * 300, settings=settings, common=0.01)
    assert np.abs(np.sum(sent, 0) / plain.dither_step(flat(weights), settings)).max() > 2**15
    replica, limits = Replica(weights), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 20, limits[1]))
    try:
        report = replica.step(listed, 1, settings)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(report.counted) == 300
    expected = plain.dithered_outer_step(flat(weights), 0 * sent[0], sent, [4] * 300, settings)
    assert np.array_equal(flat(replica.theta), expected[0])


@pytest.mark.parametrize("exchange", [*EXCHANGES, "dither"])
def test_an_unreadable_file_is_named_and_nothing_moves(tmp_path, exchange):
    replica, settings = Replica(weights := make_weights()), replace(SETTINGS, exchange=exchange)
    before = state(replica)
    if exchange == "dither":
        good = offers(tmp_path, weights, [STEP])[0][0][1]
    else:
        good = write(tmp_path / "c", replica, settings, train(replica, 0))
    for broken in tmp_path / "absent", tmp_path:
        with pytest.raises(UnreadableContribution, match=f"{broken} cannot be read") as caught:
            replica.step([(b"a", good), (b"b", broken)], 1, settings)
        assert (
            isinstance(caught.value, OSError) and caught.value.filename == str(broken) and caught.value.errno
        )
        assert state(replica) == before
