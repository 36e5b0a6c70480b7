"""Patches of each format version, as released. They must apply for good, so never rewrite them."""

from pathlib import Path

import pytest
import torch
from blake3 import blake3

from pulse_swarm import apply, diff, digest
from tests.kernels import codec_reference
from tests.sync.models import HEADER_SIZE, bits, raw

FOLDER = Path(__file__).parent / "golden"


def noise(label, count):
    """Integers below 2**16 that no library's random generator has a say in."""
    return torch.frombuffer(bytearray(blake3(label.encode()).digest(2 * count)), dtype=torch.uint16).long()


def coded():
    size = 2**20 + 1001
    old = ((noise("a", size) - noise("b", size)) / 2**17).bfloat16()
    new = (old.float() + (noise("step", size) - 2**15) / 2**33).bfloat16()
    new[5000:5400] = -old[5000:5400]
    before, after = {"bf16": old, "empty": torch.zeros(0, 3), "same": torch.ones(2)}, {"bf16": new}
    for dtype in (torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2, torch.int64):
        name, count = str(dtype), 600 * dtype.itemsize
        data = noise(name, count)
        moved = data + (noise(f"{name} moves", count) < 2000)
        before[name], after[name] = ((side % 256).to(torch.uint8).view(dtype) for side in (data, moved))
    before["scalar"], after["scalar"] = torch.tensor(False), torch.tensor(True)
    return before, {**before, **after}


def dense():
    return tuple({name: noise(side + name, 9).to(torch.uint8) for name in "ab"} for side in ("old", "new"))


@pytest.mark.parametrize("weights", [coded, dense])
def test_version_1_is_read_and_written_as_released(weights):
    old, new = weights()
    golden = (FOLDER / f"v1-{weights.__name__}.patch").read_bytes()
    assert diff(old, new).data == golden
    assert apply(old, golden) == digest(new)
    assert bits(old) == bits(new)


def test_version_1_decodes_as_documented_without_the_kernels():
    old, new = coded()
    body = iter((FOLDER / "v1-coded.patch").read_bytes()[HEADER_SIZE:])
    shifts = {torch.float16: 10, torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}

    def words(data, width):
        values = torch.frombuffer(bytearray(data), dtype=torch.uint8 if width == 1 else torch.uint16).long()
        return values % 128 + (values // 128 << 15) if width == 1 else values

    for name, tensor in sorted(old.items()):
        width, before, after = min(tensor.itemsize, 2), raw(tensor), raw(new[name])
        for at in range(0, len(before), width << 20):
            base, expected = (side[at : at + (width << 20)] for side in (before, after))
            length = place = 0
            while (byte := next(body)) >= 128:
                length, place = length + (byte - 128 << place), place + 7
            data = bytes(next(body) for _ in range(length + (byte << place)))
            if len(data) in (0, len(base)):
                assert (data or base) == expected
                continue
            changes = codec_reference.decode(words(base, width), shifts.get(tensor.dtype, 7), data)
            assert torch.equal(codec_reference.moved(words(base, width), *changes), words(expected, width))
    assert next(body, None) is None
