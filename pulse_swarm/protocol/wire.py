"""The one encoding of everything that is signed, sent or logged: msgpack of [version, kind, fields].

Signatures cover re-encoded messages, so a message that is stored must encode to the same bytes in every
release. Its class name, field names and field order therefore never change. A field at its default is left
out, which lets a stored message gain a field whose default keeps the meaning that it had without it.
"""

from typing import Annotated, TypeVar

import msgpack
from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pulse_swarm.errors import PulseError

VERSION = 1  # it can never rise, since it is part of every hash

Hash = Annotated[bytes, Field(min_length=32, max_length=32)]
PeerId = Hash  # an Ed25519 public key
Signature = Annotated[bytes, Field(min_length=64, max_length=64)]
Count = Annotated[int, Field(ge=0, lt=2**62)]
Text = Annotated[str, Field(max_length=400)]


class BadMessage(PulseError):
    """The other side erred: its bytes are malformed, forged or out of place."""


class NewerFormat(BadMessage):
    """The bytes are well formed, but from a later release."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} comes from a newer pulse-swarm; upgrade this one")


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    def encode(self) -> bytes:
        return pack((VERSION, type(self).__name__, self.model_dump(exclude_defaults=True)))

    def hash(self) -> bytes:
        return blake3(self.encode()).digest()


M = TypeVar("M", bound=Message)


def pack(value: object) -> bytes:
    return bytes(msgpack.packb(value))


def unpack(data: bytes) -> object:
    try:
        return msgpack.unpackb(data, use_list=False, max_array_len=1 << 16, max_map_len=256, max_ext_len=0)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise BadMessage("not valid msgpack") from error


def decode(data: bytes, *kinds: type[M]) -> M:
    """Parse untrusted bytes as one of `kinds`. Raises BadMessage and nothing else."""
    frame = unpack(data)
    if not isinstance(frame, tuple) or not frame or type(frame[0]) is not int:
        raise BadMessage("not a pulse-swarm message")
    if frame[0] > VERSION:
        raise NewerFormat(f"a message of format {frame[0]}")
    kind = next((kind for kind in kinds if frame[:2] == (VERSION, kind.__name__)), None)
    if kind is None or len(frame) != 3:
        raise BadMessage("a message of an unexpected kind")
    try:
        return kind.model_validate(frame[2])
    except ValidationError as error:
        raise BadMessage(f"a malformed {kind.__name__}: {error.errors()[0]['msg']}") from error
