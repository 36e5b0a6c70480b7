import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from pulse_swarm import sync
from pulse_swarm.errors import PulseError
from pulse_swarm.loco import DitheredWeights, NonFiniteError, Replica, RoundSettings, max_contribution_size
from tests.loco import plain
from tests.loco.dithering import SETTINGS, Trainer, seal
from tests.loco.rounds import SHAPES, STEP, flat, make_weights

F = np.float32


@pytest.mark.parametrize("size", [STEP, 30 * STEP])
def test_rounds_match_a_plain_restatement_bit_for_bit(tmp_path, size):
    """Unequal steps, training during the exchange, contributions that miss, and a round with none."""
    weights = make_weights(SHAPES | {"two blocks": (2**20 + 70,)} if size == STEP else SHAPES)
    weights["norm"][:6] = torch.tensor([0.0, -0.0, 1e-39, 1.0, 300.0, -7e4])
    replica, trainers = Replica(weights, folder=tmp_path), [Trainer(weights, seed) for seed in range(2)]
    theta, momentum, last = flat(weights), np.zeros(replica.parameters, F), np.zeros(replica.parameters, F)
    for round, listed in enumerate([(0, 1), (1,), (), (0, 1)], 1):
        base, steps, sent = plain.bf16(theta), [3, 9 * round], []
        for number, trainer in enumerate(trainers):
            trainer.train(size)
            w = flat(trainer.w)
            sent.append(plain.quantize(base, w, steps[number], SETTINGS))
            trainer.send(tmp_path / str(number), steps[number])
            assert trainer.report.sent == np.count_nonzero(sent[-1]) > 0
            short = np.abs(base - w - sent[-1]) > plain.dither_step(base, SETTINGS) / 2
            assert trainer.report.clamped == short.sum()
            assert np.array_equal(flat(trainer.w), w + last * F(0.9))
            trainer.train(size)
        report = seal(replica, [(bytes([n]), tmp_path / str(n)) for n in listed], round, tmp_path / "patch")
        assert len(report.counted) == len(listed)
        if listed:
            theta, momentum = plain.dithered_outer_step(
                theta, momentum, [sent[n] for n in listed], [steps[n] for n in listed], SETTINGS
            )
        assert np.array_equal(flat(replica.theta), theta) and np.array_equal(flat(replica.momentum), momentum)
        patch = plain.bf16(theta) - base
        for number, trainer in enumerate(trainers):
            expected = flat(trainer.w) + patch - last * F(0.9) + sent[number] * F(number in listed)
            trainer.settle(number in listed)
            trainer.apply([tmp_path / "patch"], round, replica.digest)
            assert np.array_equal(flat(trainer.w), expected)
            assert (trainer.round, sync.digest(trainer.base)) == (round, replica.digest)
        last = patch if listed else last


def test_what_is_sent_and_what_is_kept_add_up_to_the_movement(tmp_path):
    # With these settings, theta moves by exactly what was sent.
    settings, weights = replace(SETTINGS, outer_lr=1.0, outer_momentum=0.0), make_weights()
    replica, trainer = Replica(weights), Trainer(weights, 0, settings)
    moved = flat(trainer.w).astype(np.float64) - flat(weights)
    for round in range(1, 31):
        moved += trainer.train(20 * STEP if round == 5 else STEP)
        listed = [(b"a", trainer.send(tmp_path / "c"))][: round % 3 > 0]
        moved += trainer.train()
        seal(replica, listed, round, tmp_path / "patch", settings)
        trainer.settle(bool(listed))
        trainer.apply([tmp_path / "patch"], round, replica.digest)
    sent, kept = flat(replica.theta) - flat(weights), flat(trainer.w) - flat(trainer.base)
    assert np.abs(sent + kept - moved).max() < STEP / 100 < np.abs(sent).mean()


def test_the_first_contribution_is_unbiased_in_weights_of_every_size(tmp_path):
    sizes, settings = [0.0, 0.003, -0.05, 0.2], replace(SETTINGS, outer_lr=1.0, outer_momentum=0.0)
    weights = {str(size): torch.full((200_000,), size, dtype=torch.bfloat16) for size in sizes}
    replica, trainer = Replica(weights), Trainer(weights, 1, settings)
    trainer.send(tmp_path / "c")
    assert trainer.report.sent == 0
    trainer.settle(False)
    trainer.train(0, common=STEP)
    replica.step([(b"a", trainer.send(tmp_path / "c"))], 1, settings)
    for name, base in weights.items():
        assert float((replica.theta[name] - base.float()).mean()) == pytest.approx(STEP, rel=0.06)
    assert (tmp_path / "c").stat().st_size < max_contribution_size(replica.parameters, 4, "dither") / 10


def test_each_trainer_draws_its_own_places():
    first, second = Trainer(make_weights(), 0), Trainer(make_weights(), 0)
    assert np.array_equal(flat(first.w), flat(second.w))
    for trainer in first, second:
        trainer.scatter(SETTINGS)
    assert np.mean(flat(first.w) == flat(second.w)) < 0.01


@pytest.fixture
def history(tmp_path):
    """The digests of three rounds, whose patches are named by round, and the last one's anchor."""
    replica, trainer = Replica(make_weights()), Trainer(make_weights(), 9)
    digests = [replica.digest]
    for round in 1, 2, 3:
        trainer.train()
        seal(replica, [(b"a", trainer.send(tmp_path / "c"))], round, tmp_path / str(round))
        trainer.settle(True)
        trainer.apply([tmp_path / str(round)], round, replica.digest)
        digests.append(replica.digest)
    save_file({name: tensor.clone() for name, tensor in replica.visible.items()}, tmp_path / "anchor")
    return digests


def in_flight(tmp_path, history, folder=None):
    trainer = Trainer(make_weights(), 0, folder=folder)
    trainer.apply([tmp_path / "1"], 1, history[1])
    trainer.train()
    unsent = (
        flat(trainer.w)
        - flat(trainer.base)
        + plain.quantize(flat(trainer.base), flat(trainer.w), 4, SETTINGS)
    )
    trainer.send(tmp_path / "own")
    trainer.settle(True)
    return trainer, unsent


def snapshot(trainer):
    trainer.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("way", ["chain", "anchor"])
def test_a_jump_keeps_unsent_work_and_drops_the_guess(tmp_path, history, way):
    trainer, unsent = in_flight(tmp_path, history, tmp_path)
    if way == "chain":
        trainer.apply([tmp_path / "2", tmp_path / "3"], 3, history[3])
    else:
        trainer.replace(tmp_path / "anchor", 3, history[3])
    assert sync.digest(trainer.base) == trainer.digest == history[3]
    w = flat(trainer.w)
    assert np.abs(w - flat(trainer.base) - unsent).max() < STEP / 100
    trainer.send(tmp_path / "own")
    assert np.array_equal(flat(trainer.w), w)


@pytest.mark.parametrize("prepared", [2, 3])
def test_a_patch_prepared_during_steps_gives_the_same_weights(tmp_path, history, prepared):
    (early, _), (plain, _) = in_flight(tmp_path, history), in_flight(tmp_path, history)
    patches = [tmp_path / "2", tmp_path / "3"]
    early.prepare(patches[: prepared - 1], history[prepared])
    for trainer in plain, early:
        trainer.train()
        trainer.apply(patches, 3, history[3])
        if prepared == 3:  # it is not read again
            patches[1].unlink(missing_ok=True)
    assert snapshot(early) == snapshot(plain) and sync.digest(early.base) == history[3]


def test_failures_change_nothing(tmp_path, history):
    class FullDisk(io.BytesIO):
        def flush(self):
            if self.tell():
                raise OSError("no space left")

    trainer, _ = in_flight(tmp_path, history)
    before, saved = snapshot(trainer), tmp_path / "saved"
    (tmp_path / "damaged").write_bytes((tmp_path / "2").read_bytes()[:-1] + b"?")
    save_file({"other": torch.ones(3)}, tmp_path / "other")
    saved.write_bytes(before[:-1] + bytes([before[-1] ^ 1]))
    for cause, attempt in {
        "wrong base": lambda: trainer.apply([tmp_path / "3"], 2, history[3]),
        "patches lead to digest": lambda: trainer.apply([tmp_path / "2"], 2, history[3]),
        "checksum": lambda: trainer.apply([tmp_path / "damaged"], 2, history[2]),
        "no patch": lambda: trainer.apply([], 2, history[2]),
        "anchor has digest": lambda: trainer.replace(tmp_path / "anchor", 2, history[2]),
        "does not hold": lambda: trainer.replace(tmp_path / "other", 3, history[3]),
        "still in flight": lambda: trainer.send(tmp_path / "again"),
        "another kind": lambda: trainer.restore(tmp_path / "anchor"),
        "base is damaged": lambda: trainer.restore(saved),
    }.items():
        with pytest.raises(PulseError, match=cause):
            attempt()
        assert snapshot(trainer) == before, cause

    trainer.apply([tmp_path / "2"], 2, history[2])
    before = snapshot(trainer)
    with pytest.raises(OSError, match="no space"):
        trainer.contribute(FullDisk(), 3, 4, SETTINGS)
    with pytest.raises(PulseError, match="give 1 to 64"):
        trainer.send(tmp_path / "c", 65)
    assert snapshot(trainer) == before
    for value in float("nan"), float("inf"):
        trainer.w["norm"][3] = value
        before = snapshot(trainer)
        with pytest.raises(NonFiniteError, match="norm"):
            trainer.send(tmp_path / "c")
        assert snapshot(trainer) == before


def test_a_clean_stop_keeps_what_is_in_flight(tmp_path, history):
    (trainer, _), returned = in_flight(tmp_path, history), Trainer(make_weights(), 5)
    (tmp_path / "saved").write_bytes(snapshot(trainer))
    returned.restore(tmp_path / "saved")
    assert (returned.round, returned.digest) == (1, history[1])
    for each in trainer, returned:
        each.apply([tmp_path / "2"], 2, history[2])
        each.send(tmp_path / "c")
    assert np.array_equal(flat(returned.w), flat(trainer.w))


def test_weights_that_cannot_be_dithered_are_refused():
    base = make_weights({"a": (4, 4), "b": (4, 4)})
    w = {name: torch.nn.Parameter(tensor.float()) for name, tensor in base.items()}
    DitheredWeights(base, w).scatter(SETTINGS)
    assert not np.array_equal(flat(w), flat(base))
    for cause, given in ("FP32", base), ("missing", {"a": w["a"]}), ("one tensor", dict.fromkeys(w, w["a"])):
        with pytest.raises(PulseError, match=cause):
            DitheredWeights(base, given)


def test_the_floor_is_the_nearest_power_of_two():
    below = 2.0**-14.5 * (1 - 1e-15) / 16
    for lr, exponent in (5e-6, -14), (1e-6, -16), (2.0**-20, -16), (below, -15), (below * (1 + 2e-15), -14):
        assert RoundSettings("dither", inner_steps=4, lr=lr).floor_exponent == exponent
    with pytest.raises(PulseError, match="lr cannot be 0"):
        RoundSettings("dither")
