"""The Triton kernels' tests. test_triton.py runs them in a process of their own."""

import numpy as np
import pytest
import torch

from pulse_kernels import backend, triton_launch
from pulse_swarm.loco import ErrorBuffer, Replica
from tests.kernels.agreement import *  # noqa: F403
from tests.kernels.agreement import same
from tests.loco.dithering import Trainer, seal
from tests.loco.rounds import EXCHANGES, flat, make_weights, settings_for, state, train, write


@pytest.fixture
def kernels():
    return backend.load("triton")


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8, torch.int64])
@pytest.mark.parametrize(("length", "density"), [(0, 1), (1, 1), (63, 0), (2048, 1), (4099, 0.03)])
def test_diff_and_scatter(kernels, device, length, dtype, density):
    random, width = np.random.default_rng(length), dtype.itemsize
    before = np.frombuffer(random.bytes(length * width), f"i{width}").copy()
    changed = np.flatnonzero(random.random(length) < density)
    after = before.copy()
    after[changed] ^= (1 << random.integers(0, 8 * width, len(changed))).astype(before.dtype)
    old, new = (torch.tensor(array).view(dtype).to(device) for array in (before, after))
    changes = kernels.diff(old, new)
    assert same(changes[:2], [changed.astype(np.int32), after[changed]])
    kernels.scatter(old, changes.positions, changes.words)
    assert old.cpu().view(torch.from_numpy(after).dtype).tolist() == after.tolist()


def test_diff_over_every_bf16_pattern(kernels, device):
    before = np.arange(-3, 1 << 16).astype(np.uint16)
    flipped = np.random.default_rng(0).random(len(before)) < 0.1
    after = before ^ (flipped.astype(np.uint16) << 15)
    changes = kernels.diff(*(torch.tensor(a).view(torch.bfloat16).to(device) for a in (before, after)))
    assert np.array_equal(changes.positions, np.flatnonzero(flipped))


def test_scatter_reaches_past_32_bits_and_no_further_than_the_end(kernels, device):
    target = torch.empty(2**32 + 8, dtype=torch.uint8, device=device)  # only touched pages take memory
    positions = np.int64([3, 2**31 + 3, 2**32 + 3])
    kernels.scatter(target, positions, np.uint8([7, 8, 9]))
    assert target[positions].tolist() == [7, 8, 9]
    with pytest.raises(ValueError, match="outside"):
        kernels.scatter(target, np.int64([len(target)]), np.uint8([1]))


@pytest.fixture
def replicas(monkeypatch, device):
    """The same weights under Triton and under Numba."""

    def make(shapes):
        on_cpu = Replica(make_weights(shapes))
        monkeypatch.setattr(backend, "preferred", lambda _: "triton")
        on_device = Replica(make_weights(shapes), device)
        assert (on_device.kernels.name, on_cpu.kernels.name) == ("triton", "numba")
        return on_device, on_cpu

    return make


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_a_triton_trainer_and_a_numba_trainer_stay_identical(tmp_path, replicas, exchange):
    pair, settings = replicas({"matrix": (61, 37), "scalar": (), "empty": (0,)}), settings_for(exchange)
    buffers = [ErrorBuffer(replica) for replica in pair]
    for round in 1, 2:
        listed = []
        for name, replica, buffer in zip("ab", pair, buffers, strict=True):
            buffer.absorb(train(replica, round))
            buffer.refund(write(tmp_path / "late", replica, settings, None, round, buffer=buffer))
            write(tmp_path / name, replica, settings, train(replica, round + 10), round, buffer=buffer)
            other = write(tmp_path / f"other {name}", replica, settings, train(replica, round + 20), round, 1)
            listed.append([(b"own", tmp_path / name), (b"other", other)])
        assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
        assert same(*([flat(buffer.error)] for buffer in buffers))
        for replica, contributions in zip(pair, listed, strict=True):
            assert len(replica.step(contributions, round, settings).counted) == 2
        assert state(pair[0]) == state(pair[1]) and pair[0].digest == pair[1].digest


def test_dithered_peers_on_triton_and_on_numba_stay_identical(tmp_path, replicas, device):
    weights = make_weights(shapes := {"matrix": (61, 37), "scalar": (), "empty": (0,)})
    on_cpu = Trainer(weights, 0)
    verifiers, trainers = replicas(shapes), (Trainer(weights, 0, device=device), on_cpu)
    for round in 1, 2:
        for name, verifier, trainer in zip("ab", verifiers, trainers, strict=True):
            trainer.train()
            seal(verifier, [(b"own", trainer.send(tmp_path / name))], round, tmp_path / "patch")
            trainer.settle(True)
            trainer.apply([tmp_path / "patch"], round, verifier.digest)
        assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() and on_cpu.report.sent
        assert same(*([flat(trainer.w)] for trainer in trainers)) and state(verifiers[0]) == state(
            verifiers[1]
        )


def test_only_sparse_data_crosses_in_a_round(tmp_path, monkeypatch, replicas):
    (replica, twin), settings, crossed = replicas({"matrix": (2, 127)}), settings_for(), []
    to_host, to_device = triton_launch.to_host, triton_launch.to_device
    monkeypatch.setattr(triton_launch, "to_host", lambda t: crossed.append(t.nbytes) or to_host(t))
    monkeypatch.setattr(triton_launch, "to_device", lambda a, d: crossed.append(a.nbytes) or to_device(a, d))
    path = write(tmp_path / "c", replica, settings, train(replica, 0))
    for each in replica, twin:
        each.step([(b"a", path)], 1, settings)
    assert (replica.digest, replica.state_digest()) == (twin.digest, twin.state_digest())
    sent = np.count_nonzero(flat(replica.momentum))
    changed = np.count_nonzero(flat(replica.visible) != flat(make_weights({"matrix": (2, 127)})))
    assert 0 < sent < replica.parameters / 4
    assert sum(crossed) == 2 * 8 * sent + 6 * changed + 3 * 8 + 8  # out and back, patch, counts, checksum

    with open(tmp_path / "snapshot", "wb") as file:
        replica.save(file)
    replica.reset(make_weights({"matrix": (2, 127)}, seed=1))
    replica.restore(tmp_path / "snapshot")
    assert state(replica) == state(twin)
