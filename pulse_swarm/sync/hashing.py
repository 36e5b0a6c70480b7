"""The digest that names a version of the weights."""

from collections.abc import Iterable

from blake3 import blake3

from pulse_kernels.pool import map_all
from pulse_swarm.sync.errors import PatchError
from pulse_swarm.sync.layout import BlockSource, Bytes, Layout
from pulse_swarm.sync.tensors import TensorSource, Weights

DIGEST_SIZE = 32
_DOMAIN = b"pulse-swarm digest 1"


def block_hash(data: Bytes) -> bytes:
    return blake3(data.data).digest()


def combine(layout: Layout, block_hashes: Iterable[bytes]) -> bytes:
    return blake3(_DOMAIN + layout.hash + b"".join(block_hashes)).digest()


def source_digest(source: BlockSource) -> bytes:
    hashes = map_all(lambda block: block_hash(source.read(block)), source.layout.blocks)
    return combine(source.layout, hashes)


def digest(weights: Weights) -> bytes:
    """32 bytes that depend on the tensors' names, dtypes, shapes and bits, and on nothing else."""
    return source_digest(TensorSource(weights))


def require_digest(value: bytes | None) -> None:
    if value is not None and (not isinstance(value, bytes) or len(value) != DIGEST_SIZE):
        raise PatchError("base_digest is not 32 bytes; pass what digest() returned, or None")
