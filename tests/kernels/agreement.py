"""Tests that a backend gives the reference's bits. Importing modules supply `kernels` and `device`."""

import numpy as np
import pytest
import torch

from pulse_kernels.backend import REFERENCE
from pulse_kernels.gate import UNBOUNDED, GateRule, Sparse
from pulse_kernels.outer import OuterRule

LENGTHS = [1, 2048, 4099]
# Zeros, denormals, BF16 ties, both sides of the square root of two, and the ends of each range.
SPECIAL = [0.0, 1e-45, 1e-39, 2.0**-126, 2.0**-100, 2.0**-48, 2.0**-49, 1 + 2**-8, 1 + 3 * 2**-8]
SPECIAL += [2 - 2**-8, 1.4142135, 1.4142137, 2.0**15, 40000.0, 3e38]
SPECIAL += [-value for value in SPECIAL]
RULES = [
    GateRule(1.0, 1e-4, gated=True, rounded=True),
    GateRule(7.3, UNBOUNDED, gated=True, rounded=False),
    GateRule(1.0, 0.0, gated=False, rounded=False),
    GateRule(0.3, UNBOUNDED, gated=False, rounded=True),
]


def draw(random, length, scale):
    values = random.standard_normal(length) * scale * 2.0 ** random.integers(-6, 3, length)
    return torch.tensor(np.where(random.random(length) < 0.3, random.choice(SPECIAL, length), values)).float()


def same(left, right):
    def raw(value):
        return value.cpu().view(torch.uint8).numpy() if isinstance(value, torch.Tensor) else np.asarray(value)

    return all(raw(a).tobytes() == raw(b).tobytes() for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize(("rule", "absorbing"), [(RULES[0], False), *((rule, True) for rule in RULES)])
def test_gate(kernels, device, length, rule, absorbing):
    random = np.random.default_rng(length)
    theta, error = draw(random, length, 0.05), draw(random, length, 1e-4)
    local = theta + draw(random, length, 1e-4).clamp(-1e5, 1e5) if absorbing else None
    moved = [None if tensor is None else tensor.to(device, copy=True) for tensor in (theta, error, local)]
    expected = REFERENCE.select(theta, error, local, rule)
    assert length < 100 or 0 < len(expected.positions) < length
    assert same(kernels.select(*moved, rule), expected) and same(moved[:2], [theta, error])
    kernels.settle(*moved, rule)
    REFERENCE.settle(theta, error, local, rule)
    assert same(moved[:2], [theta, error])


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("top", [101, 133, 149])
def test_cut(kernels, device, length, top):
    random = np.random.default_rng(length)
    base = draw(random, length, 0.05).clamp(-1e30, 1e30).bfloat16()
    spacing = np.ldexp(1.0, np.frexp(np.maximum(base.double().abs().numpy(), 1e-60))[1] - 8)
    step = np.clip(spacing, 2.0 ** (top - 149), 2.0 ** (top - 134))
    # Halves are ties.
    moved = random.choice([0, 0.3, 0.5, 1, 1.5, 2.5, 127.5, 1e6], length) * random.choice([-1, 1], length)
    weights = base.float() + torch.tensor(moved * step).float()
    counts = np.rint((base.float() - weights).numpy() / step).clip(-128, 128).astype(np.int32)
    expected = np.flatnonzero(counts).astype(np.int32), counts[counts != 0], True
    assert same(kernels.quantize(base, weights.to(device), top), expected)
    assert same(REFERENCE.quantize(base, weights, top), expected)
    for place, bad in (0, torch.nan), (length - 1, -torch.inf):
        spoiled = weights.to(device, copy=True)
        spoiled[place] = bad
        assert not kernels.quantize(base, spoiled, top).finite


@pytest.mark.parametrize("length", [1, 2051])
def test_absorb_and_the_check_for_finite_weights(kernels, device, length):
    random = np.random.default_rng(length)
    theta, error, local = (draw(random, length, 0.05).clamp(-1e30, 1e30) for _ in range(3))
    moved = [tensor.to(device, copy=True) for tensor in (theta, error, local)]
    kernels.absorb(*moved)
    assert same(moved, [theta, error + (theta - local), local]) and kernels.finite(moved[2])
    for place, bad in (0, torch.nan), (length // 2, -torch.inf), (length - 1, torch.inf):
        spoiled = moved[2].clone()
        spoiled[place] = bad
        assert not kernels.finite(spoiled) and not kernels.select(*moved[:2], spoiled, RULES[0]).finite


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("rule", [OuterRule(1 / 3, 0.9, 0.7), OuterRule(1.0, 0.0, 1.0)])
def test_outer_step_writes_only_its_block(kernels, device, length, rule):
    random = np.random.default_rng(length)
    theta, momentum = (draw(random, length + 6, scale).clamp(-1e30, 1e30) for scale in (0.05, 1e-4))
    visible, terms = theta.bfloat16(), []
    for density in 0, 0.05, 0.5, None, 1:
        positions = None if density is None else np.flatnonzero(random.random(length) < density).astype("i4")
        values = draw(random, length if positions is None else len(positions), 1e-4).clamp(
            -UNBOUNDED, UNBOUNDED
        )
        terms.append(Sparse(positions, values.numpy()))
    moved = [theta.to(device, copy=True), momentum.to(device, copy=True), visible.clone()]
    for given in terms, terms[:2]:
        kernels.step(*(tensor[3:-3] for tensor in moved), iter(given), rule)
        REFERENCE.step(theta[3:-3], momentum[3:-3], visible[3:-3], given, rule)
        assert same(moved, [theta, momentum, visible]) and same([visible], [theta.bfloat16()])


@pytest.mark.parametrize("length", LENGTHS)
def test_checksum(kernels, device, length):
    random = np.random.default_rng(length)
    theta, momentum = draw(random, length, 0.05), draw(random, length, 1e-4)
    factors = [
        [(word + place * key) % 2**32 for place, word in enumerate(tensor.view(torch.int32).tolist(), 1)]
        for tensor, key in [(theta, 0x61C88647), (momentum, 0x27D4EB2F)]
    ]
    expected = sum((x ^ x >> 15) * (y ^ y >> 15) for x, y in zip(*factors, strict=True)) % 2**64
    assert kernels.checksum(theta.to(device), momentum.to(device)) == expected
    assert REFERENCE.checksum(theta, momentum) == expected


def test_operands_that_do_not_fit_are_refused(kernels, device):
    short, long = torch.zeros(4, device=device), torch.zeros(5, device=device)
    one = np.ones(1, np.float32)
    for term in Sparse(np.int32([4]), one), Sparse(np.int32([-1]), one), Sparse(None, one):
        with pytest.raises(ValueError, match="do not fit"):
            kernels.add(short, term)
    with pytest.raises(ValueError, match="one length"):
        kernels.settle(long, short, None, RULES[0])
    assert not short.any()
