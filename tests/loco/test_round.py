import io
import subprocess
import sys

import numpy as np
import pytest
import torch

from pulse_swarm import sync
from pulse_swarm.errors import PulseError
from pulse_swarm.loco import ErrorBuffer, NonFiniteError, Replica, RoundSettings, max_contribution_size
from pulse_swarm.loco.header import BLOCK
from tests.loco import plain
from tests.loco.rounds import (
    EXCHANGES,
    SHAPES,
    STEP,
    flat,
    make_weights,
    sent_by,
    settings_for,
    state,
    train,
    write,
)


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("gain", [1.0, 3.3])
def test_rounds_match_the_plain_formulas_bit_for_bit(tmp_path, exchange, gain):
    settings = settings_for(exchange, gate_gain=gain, step_bound=STEP)
    sender, follower = Replica(make_weights()), Replica(make_weights())
    peers, steps = [b"a", b"b", b"c"], [4, 1, 2]
    buffers = [ErrorBuffer(sender) for _ in peers]
    theta = flat(sender.theta)
    momentum, errors = np.zeros_like(theta), [np.zeros_like(theta) for _ in peers]
    for round in range(1, 9):
        sent = []
        for r, peer in enumerate(peers):
            local = train(sender, 10 * round + r)
            q, errors[r], dropped = plain.contribute(theta, errors[r], flat(local), settings)
            sent.append(q)
            if r == 0:
                buffers[r].absorb(local)
            with open(tmp_path / peer.hex(), "wb") as file:
                report = buffers[r].contribute(file, round, steps[r], settings, local if r else None)
            assert (report.sent, report.clamped) == (np.count_nonzero(q), np.count_nonzero(dropped))
            assert report.total == len(theta) and report.sent > 0 and report.clamped > 0
            assert np.array_equal(flat(buffers[r].error), errors[r])
        theta, momentum = plain.outer_step(theta, momentum, sent, steps, settings)
        listed = [(peer, tmp_path / peer.hex()) for peer in peers]
        for replica, order in (sender, listed), (follower, listed[::-1]):
            report = replica.step(order, round, settings)
            assert (report.counted, report.left_out, report.clipped) == (tuple(peers), {}, {})
            assert state(replica) == [theta.tobytes(), momentum.tobytes(), plain.bf16(theta).tobytes()]
            assert replica.digest == sync.digest(replica.visible)
    assert sender.state_digest() == follower.state_digest()


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_error_feedback_loses_nothing(tmp_path, exchange):
    settings = settings_for(exchange, step_bound=STEP)
    replica = Replica(make_weights())
    buffer = ErrorBuffer(replica)
    produced, sent, clamped = np.zeros((3, replica.parameters))
    for round in range(1, 21):
        local = train(replica, round)
        produced += flat(replica.theta).astype(np.float64) - flat(local)
        buffer.absorb(local)
        held, limit = flat(buffer.error), plain.spacing(flat(replica.visible)) + STEP
        clamped += held - np.clip(held, -limit, limit)
        path = write(tmp_path / "c", replica, settings, None, round, buffer=buffer)
        q = sent_by(path, replica)
        assert (np.abs(flat(buffer.error))[q != 0] <= 0.42 * np.abs(held[q != 0])).all()
        if round % 5 == 0:
            buffer.refund(path)
        else:
            sent += q
            replica.step([(b"a", path)], round, settings)
    assert min(np.abs(part).max() for part in (sent, clamped, flat(buffer.error))) > STEP / 10
    np.testing.assert_allclose(sent + flat(buffer.error) + clamped, produced, rtol=0, atol=STEP * 2e-5)


def test_dense_is_nesterov_sgd_on_the_mean(tmp_path):
    settings = settings_for("dense", step_bound=None)
    replica = Replica(make_weights())
    weights = torch.nn.Parameter(torch.from_numpy(flat(replica.theta)))
    optimizer = torch.optim.SGD([weights], lr=0.7, momentum=0.9, nesterov=True)
    for round in range(1, 11):
        locals_ = [train(replica, 2 * round + r, 1e-2) for r in range(2)]
        weights.grad = torch.from_numpy(np.mean([flat(replica.theta) - flat(w) for w in locals_], axis=0))
        optimizer.step()
        paths = [write(tmp_path / str(r), replica, settings, locals_[r], round) for r in range(2)]
        replica.step([(path.name.encode(), path) for path in paths], round, settings)
    np.testing.assert_allclose(flat(replica.theta), weights.detach().numpy(), rtol=0, atol=3e-7)


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_thread_count_changes_no_bit(tmp_path, exchange):
    weights = make_weights({**SHAPES, "wide": (BLOCK + 12345,)})
    settings, outcomes = settings_for(exchange), []
    original = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            replica = Replica(weights)
            paths = [write(tmp_path / str(r), replica, settings, train(replica, r)) for r in range(2)]
            assert len(replica.step([(path.name.encode(), path) for path in paths], 1, settings).counted) == 2
            outcomes.append((state(replica), replica.state_digest(), [path.read_bytes() for path in paths]))
    finally:
        torch.set_num_threads(original)
    assert outcomes[0] == outcomes[1]
    theta = flat(weights)
    zero, start = np.zeros_like(theta), Replica(weights)
    sent = [plain.contribute(theta, zero, flat(train(start, r)), settings)[0] for r in range(2)]
    assert outcomes[0][0][0] == plain.outer_step(theta, zero, sent, [4, 4], settings)[0].tobytes()


def test_momentum_decays_to_zero_without_turning_denormal(tmp_path):
    settings = settings_for(outer_momentum=0.125)
    replica = Replica(make_weights())
    for round in range(1, 36):
        local = train(replica, 0) if round == 1 else replica.theta
        replica.step([(b"a", write(tmp_path / "c", replica, settings, local, round))], round, settings)
        magnitudes = np.abs(flat(replica.momentum))
        assert magnitudes.any() or round > 20
        assert (magnitudes[magnitudes > 0] >= 2.0**-100).all()
    assert not magnitudes.any()


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_weights_that_are_not_finite_never_reach_the_buffer(bad):
    replica = Replica(make_weights())
    buffer = ErrorBuffer(replica)
    buffer.absorb(train(replica, 0))
    before, local = flat(buffer.error), train(replica, 1)
    local["norm"][-1] = bad
    with pytest.raises(NonFiniteError, match="'norm'"):
        buffer.absorb(local)
    with pytest.raises(NonFiniteError, match="'norm'"):
        buffer.contribute(io.BytesIO(), 1, 4, settings_for(), local)
    assert np.array_equal(flat(buffer.error), before)


@pytest.mark.parametrize("room", [0, 60, 300, None])
def test_a_full_disk_leaves_the_buffer_whole(room):
    class FullDisk(io.BytesIO):
        def write(self, data):
            if room is not None and self.tell() + len(data) > room:
                raise OSError("no space left")
            return super().write(data)

        def flush(self):
            if room is None and self.tell():
                raise OSError("no space left")

    replica = Replica(make_weights())
    buffer = ErrorBuffer(replica)
    buffer.absorb(train(replica, 0, 10 * STEP))
    before = flat(buffer.error)
    with pytest.raises(OSError, match="no space"):
        buffer.contribute(FullDisk(), 1, 4, settings_for(), train(replica, 1))
    assert np.array_equal(flat(buffer.error), before)


def test_a_bad_refund_changes_nothing(tmp_path):
    replica, settings = Replica(make_weights()), settings_for()
    buffer = ErrorBuffer(replica)
    path = write(tmp_path / "c", replica, settings, train(replica, 0), buffer=buffer)
    before = flat(buffer.error)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-1])
    for broken, cause in (tmp_path / "cut", "cut short"), (tmp_path / "absent", "No such file"):
        with pytest.raises(PulseError, match=cause):
            buffer.refund(broken)
    replica.step([(b"a", path)], 1, settings)
    with pytest.raises(PulseError, match="left its base"):
        buffer.refund(path)
    assert np.array_equal(flat(buffer.error), before)


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_no_contribution_outgrows_its_stated_limit(tmp_path, exchange):
    replica, settings = Replica(make_weights()), settings_for(exchange, step_bound=None)
    random = np.random.default_rng(0)
    local = {
        name: theta
        + torch.tensor(random.choice([-1, 1], theta.shape) * 2 ** random.uniform(-8, 20, theta.shape))
        for name, theta in replica.theta.items()
    }
    path = write(tmp_path / "c", replica, settings, local)
    limit = max_contribution_size(replica.parameters, len(SHAPES), exchange)
    assert limit / 2 < path.stat().st_size <= limit
    theta = flat(replica.theta)
    expected = plain.contribute(theta, np.zeros_like(theta), flat(local), settings)[0]
    assert np.array_equal(sent_by(path, Replica(make_weights())), expected)


def test_checking_a_length_imports_no_heavy_library():
    code = (
        "import sys; from pulse_swarm.loco import RoundSettings, max_contribution_size;"
        "assert not {'numba', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_bad_arguments_name_their_cause():
    weights = make_weights()
    replica = Replica(weights)
    buffer = ErrorBuffer(replica)
    failures = {
        "convert the model's weights to BF16": lambda: Replica({"w": torch.zeros(3)}),
        "'norm' holds NaN": lambda: Replica({**weights, "norm": weights["norm"] / 0}),
        "'bias' is missing": lambda: buffer.absorb({f"module.{k}": v for k, v in weights.items()}),
        "'mlp' has shape": lambda: buffer.absorb({**replica.theta, "mlp": replica.theta["mlp"].T}),
        "cannot claim 5 steps": lambda: buffer.contribute(io.BytesIO(), 1, 5, settings_for()),
        "exchange cannot be 'sparse'": lambda: RoundSettings(exchange="sparse"),
        "outer_lr cannot be nan": lambda: RoundSettings(outer_lr=float("nan")),
    }
    for cause, call in failures.items():
        with pytest.raises(PulseError, match=cause):
            call()
