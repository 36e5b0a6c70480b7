"""A prepared patch's changes, as another engine takes them."""

import pytest
import torch

from pulse_swarm import diff, prepare
from tests.sync.models import bits, clone, history

SHAPES = {"large": (1100, 1000), "small": (7, 3, 5), "scalar": ()}


@pytest.mark.parametrize(
    ("lr", "dtype"), [(2e-6, torch.bfloat16), (1.0, torch.bfloat16), (1e-9, torch.float32)]
)
@pytest.mark.parametrize("count", [1, 3])
def test_putting_the_changes_gives_the_new_weights(lr, dtype, count):
    versions = [weights | {"still": torch.ones(9)} for weights in history(count + 1, SHAPES, lr, dtype=dtype)]
    patches = [diff(versions[i], versions[i + 1]).data for i in range(count)]
    other = clone(versions[0])
    prepared = prepare(clone(versions[0]), patches)
    prepared.apply()
    for name, indices, values in prepared.changes():
        assert name != "still" and (indices.diff() > 0).all()
        other[name].put_(indices, values)
    assert bits(other) == bits(versions[-1])


def test_a_sparse_patch_lists_just_what_differs():
    old, new = history(2, SHAPES)
    listed = {name: indices for name, indices, _ in prepare(old, diff(old, new).data).changes()}
    differing = (old["large"].view(torch.int16) != new["large"].view(torch.int16)).flatten().nonzero()[:, 0]
    assert len(differing) and torch.equal(listed["large"], differing)
