"""Small weights to patch, and ways to compare and forge that owe nothing to the code under test."""

import struct
from contextlib import contextmanager

import torch
from blake3 import blake3

# Offsets within the header, from docs/reference/patch-format.md.
BASE, RESULT, TENSORS, ENTRIES, CHANGED, WEIGHT_BYTES, PATCH_BYTES, BODY_CHECK = (
    10,
    42,
    90,
    98,
    106,
    114,
    122,
    130,
)
HEADER_SIZE = 162

SHAPES = {"embed.weight": (301, 67), "layers.0.weight": (64, 64), "norm.weight": (67,)}


def history(versions, shapes=SHAPES, lr=2e-6, seed=0, dtype=torch.bfloat16):
    """Consecutive versions of a model whose FP32 master weights take small random steps."""
    generator = torch.Generator().manual_seed(seed)
    master = {name: 0.02 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    found = []
    for _ in range(versions):
        found.append({name: weight.to(dtype) for name, weight in master.items()})
        master = {name: w + lr * torch.randn(w.shape, generator=generator) for name, w in master.items()}
    return found


def raw(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach().cpu())
    return flat.view(torch.uint8).numpy().tobytes()


def bits(weights):
    return {name: (tensor.dtype, tuple(tensor.shape), raw(tensor)) for name, tensor in weights.items()}


def clone(weights):
    return {name: tensor.clone() for name, tensor in weights.items()}


def forge(patch, body=None, fields=None):
    """The patch with another body or other header fields, under checksums that match."""
    header = bytearray(patch[:HEADER_SIZE])
    body = patch[HEADER_SIZE:] if body is None else bytes(body)
    fields = {PATCH_BYTES: HEADER_SIZE + len(body), BODY_CHECK: blake3(body).digest(16), **(fields or {})}
    for offset, value in fields.items():
        value = struct.pack("<Q", value) if isinstance(value, int) else value
        header[offset : offset + len(value)] = value
    header[-16:] = blake3(header[:-16]).digest(16)
    return bytes(header) + body


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
