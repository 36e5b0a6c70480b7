import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pulse_kernels import changes, ranks, tables
from pulse_kernels.blocks import (
    BLOCK,
    decode_entries,
    decode_signed,
    encode_entries,
    encode_signed,
    max_encoded_size,
)
from tests.kernels import codec_reference
from tests.kernels.fuzz_blocks import random_entries

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def longs(array):
    return torch.from_numpy(array.astype(np.int64))


def as_lists(pair):
    return [part.tolist() for part in pair]


@seeded
@given(seed=st.integers(0, 2**32), shift=st.sampled_from([7, 10]))
def test_kernels_and_reference_give_the_same_bytes(seed, shift):
    base, positions, values = random_entries(np.random.default_rng(seed))
    data = encode_entries(base, shift, positions, values, limit=10**6)
    assert data == codec_reference.encode(longs(base), shift, longs(positions), longs(values))
    assert as_lists(decode_entries(base, shift, data)) == as_lists((positions, values))
    assert as_lists(codec_reference.decode(longs(base), shift, data)) == as_lists((positions, values))
    assert encode_entries(base, shift, positions, values, limit=len(data)) is None
    assert encode_entries(base, shift, positions, values, limit=len(data) + 1) == data


def test_every_cost_is_the_documented_logarithm():
    # No frequency but a power of two comes near enough to a step for float64 to misjudge it.
    expected = 12 * 4096 - np.floor(4096 * np.log2(np.arange(1, 4097)))
    assert (tables._COSTS[1:] == expected).all()


@pytest.mark.parametrize("size", [1, 63, 64, 65, 65536])
def test_diff_and_move_match_the_reference(size):
    rng = np.random.default_rng(size)
    old = rng.permutation(65536).astype(np.uint16)[:size]
    new = np.where(rng.random(size) < 0.7, rng.integers(0, 65536, size, np.uint16), old)
    positions, distances = changes.find_changes(old, new)
    assert as_lists((positions, distances)) == as_lists(codec_reference.find_changes(longs(old), longs(new)))
    assert codec_reference.moved(longs(old), longs(positions), longs(distances)).tolist() == new.tolist()
    moved, scattered = old.copy(), old.copy()
    changes.move(moved, positions, distances)
    changes.scatter(scattered, positions, new[positions])
    assert moved.tolist() == scattered.tolist() == new.tolist()


def test_writes_outside_the_block_or_the_range_are_refused():
    words = np.array([0x7FFF, 0xFFFF, 5], np.uint16)
    for position, distance in [(0, 1), (1, -1), (2, 2**31 - 1), (3, 1), (-1, 1)]:
        with pytest.raises(ValueError, match="outside"):
            changes.move(words, np.int32([position]), np.int32([distance]))
    for position in (3, -1):
        with pytest.raises(ValueError, match="outside"):
            changes.scatter(words, np.int32([position]), np.uint16([0]))
    assert words.tolist() == [0x7FFF, 0xFFFF, 5]


def entropy_bytes(base, dense):
    total = 0
    for exponent in np.flatnonzero(np.bincount(base >> 7 & 255)):
        counts = np.unique(dense[base >> 7 & 255 == exponent], return_counts=True)[1]
        total -= (counts * np.log2(counts / counts.sum())).sum() / 8
    return total


@pytest.mark.parametrize(
    ("lr", "density", "excess"), [(2e-7, 0.001, 0.08), (2e-5, 0.06, 0.02), (2e-4, 0.3, 0.02)]
)
def test_size_stays_near_the_entropy_given_the_exponent(lr, density, excess):
    generator = torch.Generator().manual_seed(0)
    master, step = torch.randn(2, BLOCK, generator=generator)
    old, new = (w.bfloat16().view(torch.uint16).numpy() for w in (0.2 * master, 0.2 * master + lr * step))
    positions, distances = changes.find_changes(old, new)
    dense = np.zeros(BLOCK, np.int32)
    dense[positions] = distances
    data = encode_signed(old, positions, distances)
    assert len(positions) / BLOCK == pytest.approx(density, rel=0.3)
    assert len(data) < (1 + excess) * entropy_bytes(old, dense)
    assert as_lists(decode_signed(old, data)) == as_lists((positions, distances))


def test_changes_in_runs_cost_little_more_than_their_signs():
    base = (
        torch.randn(BLOCK, generator=torch.Generator().manual_seed(0)).bfloat16().view(torch.uint16).numpy()
    )
    positions = np.flatnonzero(np.arange(BLOCK) // 1024 % 100 == 7).astype(np.int32)
    assert 8 * len(encode_signed(base, positions, np.ones_like(positions))) < 1.5 * len(positions)


@pytest.mark.parametrize("size", [1, 3, 1000, BLOCK])
def test_the_extremes_fit_the_bound(size):
    rng = np.random.default_rng(size)
    base, everywhere = np.zeros(size, np.uint16), np.arange(size, dtype=np.int32)
    wild = (rng.integers(1, 2**31, size) * rng.choice([-1, 1], size)).astype(np.int32)
    for positions, values in [
        (everywhere[:0], everywhere[:0]),
        (everywhere[-1:], np.int32([1 - 2**31])),
        (everywhere, np.ones(size, np.int32)),
        (everywhere, wild),
    ]:
        data = encode_signed(base, positions, values)
        assert len(data) <= max_encoded_size(size)
        assert all(map(np.array_equal, decode_signed(base, data), (positions, values)))


@pytest.mark.parametrize(
    ("positions", "values"),
    [([1, 1], [1, 1]), ([2, 1], [1, 1]), ([-1], [1]), ([9], [1]), ([0], [0]), ([0], [])],
)
def test_invalid_entries_are_refused(positions, values):
    with pytest.raises(ValueError, match="must"):
        encode_signed(np.zeros(9, np.uint16), np.int32(positions), np.int32(values))


@pytest.mark.parametrize("written", ["base", "result"])
def test_weights_that_change_under_the_encoder_are_refused(written, monkeypatch):
    base, positions, plan = np.zeros(128, np.uint16), np.int32([3, 70]), ranks.plan_classes

    def plan_and_write(*arguments):
        top = plan(*arguments)
        base[3] = 0x3F80 if written == "base" else 0
        return top

    monkeypatch.setattr(ranks, "plan_classes", plan_and_write)
    # A word that is restored between two reads of it has differed by a distance of 0.
    with pytest.raises(ValueError, match="changed while"):
        encode_entries(base, 7, positions, np.int32([written == "base", 1]), limit=1000)


def test_cut_padded_or_misplaced_streams_are_refused():
    base, positions = np.zeros(1000, np.uint16), np.arange(9, 1000, 10, dtype=np.int32)
    data = encode_signed(base, positions, positions)
    bad = [data[:length] for length in range(1, len(data))] + [data + bytes(n) for n in (1, 3, 4000)]
    for stream in [*bad, bytes(4000)]:
        with pytest.raises(ValueError):
            decode_signed(base, stream)
    with pytest.raises(ValueError, match="damaged"):
        decode_signed(base[:-1], data)
    # This base lacks one word of the class, which the zeros that pad it must not supply.
    base[0] = 0x3F80
    with pytest.raises(ValueError, match="does not have"):
        decode_signed(base, data)


def test_fuzzing_under_bounds_checks(tmp_path):
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.fuzz_blocks", "10000"]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
