"""A patch's header, and the framing of its blocks. docs/reference/patch-format.md gives the bytes."""

import struct
from dataclasses import dataclass, field

from blake3 import blake3

from pulse_kernels.blocks import Buffer
from pulse_swarm.sync.errors import PatchError
from pulse_swarm.sync.layout import Layout

MAGIC = b"PULSEPAT"
VERSION = 1
CHECK_SIZE = 16

_FIELDS = struct.Struct("<8sH32s32s16sQQQQQ16s")
HEADER_SIZE = _FIELDS.size + CHECK_SIZE
_AGAIN = "fetch or copy it again"


@dataclass(frozen=True)
class PatchInfo:
    """What a patch's header says."""

    version: int
    base: bytes
    """The digest of the weights that the patch applies to."""
    result: bytes
    """The digest of the weights that it leaves."""
    tensors: int
    entries: int
    changed: int
    """How many entries differ in their bits."""
    weight_bytes: int
    patch_bytes: int
    _layout_check: bytes = field(repr=False)
    _body_check: bytes = field(repr=False)


def pack_header(
    layout: Layout, base: bytes, result: bytes, changed: int, body_size: int, body_hash: bytes
) -> bytes:
    counts = (len(layout.specs), layout.entries, changed, layout.nbytes, HEADER_SIZE + body_size)
    fields = _FIELDS.pack(MAGIC, VERSION, base, result, layout.hash, *counts, body_hash)
    return fields + blake3(fields).digest(CHECK_SIZE)


def pack_length(length: int) -> bytes:
    groups = bytearray()
    while length >= 128:
        groups.append(length & 127 | 128)
        length >>= 7
    return bytes([*groups, length])


def read_header(patch: Buffer, label: str = "the patch") -> PatchInfo:
    if not isinstance(patch, bytes | bytearray | memoryview):
        raise PatchError(f"{label} is a {type(patch).__name__}; pass its bytes, such as Patch.data")
    head = bytes(patch[:HEADER_SIZE])
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise PatchError(f"{label} is not a PULSESync patch; make one with `pulse-swarm patch diff`")
    version = int.from_bytes(head[8:10], "little")
    if len(head) >= 10 and version != VERSION:
        raise PatchError(f"{label} has format version {version}, not {VERSION}; upgrade pulse-swarm")
    if len(head) < HEADER_SIZE:
        raise PatchError(f"{label} is truncated within its header, at {len(head)} bytes; {_AGAIN}")
    if blake3(head[: _FIELDS.size]).digest(CHECK_SIZE) != head[_FIELDS.size :]:
        raise PatchError(f"{label} has a damaged header; {_AGAIN}")
    _, _, base, result, layout, tensors, entries, changed, nbytes, size, body = _FIELDS.unpack_from(head)
    if not (changed <= entries <= nbytes <= 8 * entries and 0 <= size - HEADER_SIZE <= nbytes):
        raise PatchError(f"{label} has a header that claims impossible sizes; make the patch again")
    return PatchInfo(version, base, result, tensors, entries, changed, nbytes, size, layout, body)


def inspect(patch: Buffer) -> PatchInfo:
    """Read a patch's header, which is all that `patch` needs to hold."""
    return read_header(patch)


def read_whole(patch: Buffer, label: str) -> PatchInfo:
    """Read the header, and check the rest against its length and checksum."""
    info = read_header(patch, label)
    if len(patch) != info.patch_bytes:
        fault = "is truncated" if len(patch) < info.patch_bytes else "has trailing bytes"
        raise PatchError(f"{label} {fault}: {len(patch):,} bytes, not {info.patch_bytes:,}; {_AGAIN}")
    if blake3(memoryview(patch)[HEADER_SIZE:]).digest(CHECK_SIZE) != info._body_check:
        raise PatchError(f"{label} is damaged: its checksum does not match; {_AGAIN}")
    return info


def is_made_for(info: PatchInfo, layout: Layout) -> bool:
    made_for = (info._layout_check, info.tensors, info.entries, info.weight_bytes)
    return made_for == (layout.hash[:CHECK_SIZE], len(layout.specs), layout.entries, layout.nbytes)


def split_blocks(patch: Buffer, info: PatchInfo, layout: Layout, label: str) -> list[memoryview]:
    """The patch's part for each block of `layout`. Every size comes from the layout, none from the header."""
    if not is_made_for(info, layout):
        raise PatchError(
            f"{label} is for other tensor names, shapes or dtypes ({info.tensors:,} tensors, "
            f"{info.weight_bytes:,} bytes) than these weights have ({len(layout.specs):,} tensors, "
            f"{layout.nbytes:,} bytes); {layout.wrapper_advice() or 'use the model that it was made from'}"
        )
    body = memoryview(patch)[HEADER_SIZE:]
    malformed = PatchError(f"{label} is malformed: its blocks do not fit the tensors; make the patch again")
    parts, at = [], 0
    for block in layout.blocks:
        length = block.size
        if len(body) != layout.nbytes:
            length = 0
            for shift in range(0, 28, 7):
                if at >= len(body):
                    raise malformed
                length |= (body[at] & 127) << shift
                at += 1
                if body[at - 1] < 128:
                    break
            else:
                raise malformed
        if length > block.size:
            raise malformed
        parts.append(body[at : at + length])
        at += length
    if at != len(body):
        raise malformed
    return parts
