import pytest

from pulse_swarm.loco import Replica, signs
from pulse_swarm.loco.agreement import PARTS
from pulse_swarm.loco.strikes import CLEAR, LIMIT, REASON, REMEMBERED, Strikes
from tests.loco import plain
from tests.loco.dithering import Trainer, seal
from tests.loco.rounds import STEP, make_weights, sent_by, settings_for, state, train, write
from tests.loco.test_storage import saved


@pytest.mark.parametrize(("exchange", "room"), [("pulse", signs.KEPT_ENTRIES), ("pulse-fp32", 100)])
def test_the_gated_exchanges_report_agreement_and_silence(tmp_path, monkeypatch, exchange, room):
    monkeypatch.setattr(signs, "KEPT_ENTRIES", room)
    replica, settings = Replica(make_weights()), settings_for(exchange)
    moves = [(0, STEP), (0, 2 * STEP), (1, STEP), (0, -STEP), (0, 0)]
    paths = [
        write(tmp_path / str(n), replica, settings, train(replica, *move)) for n, move in enumerate(moves)
    ]
    sent = [sent_by(path, replica) for path in paths]
    report = replica.step([(bytes([n]), path) for n, path in enumerate(paths)], 1, settings)
    assert report.agreement == pytest.approx(
        {bytes([n]): plain.agreement(sent, n) for n in range(4)}, abs=1e-6
    )
    assert report.agreement[b"\3"] < -0.5 and report.silent == (b"\4",)


def test_one_that_pushes_against_the_rest_is_left_out_until_it_stops(tmp_path):
    weights = make_weights()
    replica, trainers = Replica(weights), {bytes([n]): Trainer(weights, n) for n in range(4)}
    rebel, idle, left_out = b"\2", b"\3", []
    for round in range(1, 17):
        for peer, trainer in trainers.items():
            if peer != idle:
                trainer.train(STEP / 2, common=-STEP if peer == rebel and round <= 8 else STEP)
        listed = [(peer, trainer.send(tmp_path / peer.hex())) for peer, trainer in trainers.items()]
        # A joiner from the snapshot reaches the same verdicts, and they equal not listing the rebel at all.
        joiner, without = Replica(weights), Replica(weights)
        for other in joiner, without:
            other.restore(saved(replica, tmp_path / "snapshot"))
        report = seal(replica, listed, round, tmp_path / "patch")
        assert joiner.step(listed, round, trainer.settings) == report
        assert joiner.state_digest() == replica.state_digest() and report.silent == (idle,)
        if report.left_out:
            left_out.append(round)
            assert report.left_out == {rebel: REASON} and rebel not in report.counted
            without.step([each for each in listed if each[0] != rebel], round, trainer.settings)
            assert state(without) == state(replica)
            assert round <= 8 or without.state_digest() != replica.state_digest()  # it has lost a strike
        for trainer in trainers.values():
            trainer.settle(True)
            trainer.apply([tmp_path / "patch"], round, replica.digest)
    assert left_out == list(range(LIMIT + 1, 8 + LIMIT + 1))


def after(rounds):
    strikes = Strikes()
    for values in rounds:
        strikes.note({bytes([n]): round(value * PARTS) for n, value in enumerate(values)})
    return strikes


def test_only_a_clear_and_lasting_minority_is_barred():
    peers, against, along = [bytes([n]) for n in range(4)], (0.0, 0.0, -0.04), (0.03, 0.03, 0.03)
    assert after([against] * LIMIT).barred(peers[:3]) == {b"\2"}
    for rounds in (
        [against] * (LIMIT - 1),
        [against, against, along] * 50,
        [(0.0, 0.0, -0.009)] * 50,
        [(-0.04, -0.04)] * 50,
        [(-0.03, -0.02, -0.03, -0.02)] * 50,
    ):
        assert not after(rounds).barred(peers)
    # When the others have gone, the run goes on with what is left.
    assert not after([against] * LIMIT).barred(peers[1:3])
    assert after([against] * LIMIT + [(0.0, 0.0, -0.001)] * 50).barred(peers) == {b"\2"}


def test_the_memory_of_strikes_fits_a_snapshots_allowance():
    strikes = Strikes()
    for n in range(REMEMBERED + 50):
        strikes.note({b"a": 0, b"b": 0, n.to_bytes(38): -2 * CLEAR})
    assert 30_000 < len(strikes.pack().hex()) < 40_000
    assert Strikes(strikes.pack()).pack() == strikes.pack()
    with pytest.raises(ValueError, match="damaged"):
        Strikes(b"short")
