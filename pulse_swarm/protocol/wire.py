"""The one encoding of everything that is signed, sent or logged: msgpack of [version, kind, fields].

A message's class name and field names are its format, so they are never renamed. Fields at their
default are left out, so a later optional field changes no existing hash or signature. Signatures cover
re-encoded messages, so a reader can't skip a field that it does not know: every later one is marked `Since`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Self, TypeVar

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


class UnknownField(BadMessage):
    """A field or a choice that this release does not know: from a later one, unless the bytes are damaged."""

    def __init__(self, kind: str, places: list[tuple[int | str, ...]]) -> None:
        super().__init__(
            f"a {kind} has an unknown field; if it comes from a newer pulse-swarm, upgrade this one"
        )
        self.places = places


@dataclass(frozen=True)
class Since:
    """Marks a field that came with a later codec, as in `cost: Annotated[int, Since(2)] = 0`.

    Its default must mean what peers did without it. On an old field, `when` picks out the values that are new.
    """

    codec: int
    when: Callable[[Any], bool] | None = None


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    def encode(self) -> bytes:
        return pack((VERSION, type(self).__name__, self.model_dump(exclude_defaults=True)))

    def hash(self) -> bytes:
        return blake3(self.encode()).digest()

    def needs(self) -> int:
        """The lowest codec whose peers can all read this message."""
        inner = [part.needs() for value in vars(self).values() for part in _messages_in(value)]
        return max([1, *inner, *(since.codec for _, since in self._in_use())])

    def for_codec(self, codec: int) -> Self:
        """The message with whatever is newer than `codec` back at its default."""
        if self.needs() <= codec:
            return self
        fields = type(self).model_fields
        older = {name: _for_codec(value, codec) for name, value in vars(self).items()}
        older |= {name: fields[name].default for name, since in self._in_use() if since.codec > codec}
        return type(self)(**older)

    def spelled_out(self) -> dict[str, object]:
        """The fields with their defaults, but for the later fields that are not in use."""
        later = {name for name, since in marks(type(self)) if not since.when}
        unused = later - {name for name, _ in self._in_use()}
        return {
            name: _spelled_out(getattr(self, name)) for name in type(self).model_fields if name not in unused
        }

    def _in_use(self) -> list[tuple[str, Since]]:
        kind, values = type(self), vars(self)
        return [
            (name, since)
            for name, since in marks(kind)
            if (since.when(values[name]) if since.when else values[name] != kind.model_fields[name].default)
        ]


class Extension(Message):
    """A kind of request that older peers refuse, at no harm. It and its reply may hold new fields in any run."""


@cache
def marks(kind: type[Message]) -> list[tuple[str, Since]]:
    fields = kind.model_fields.items()
    return [(name, mark) for name, field in fields for mark in field.metadata if isinstance(mark, Since)]


def _messages_in(value: object) -> list[Message]:
    if isinstance(value, tuple):
        return [message for item in value for message in _messages_in(item)]
    return [value] if isinstance(value, Message) else []


def _for_codec(value: object, codec: int) -> object:
    if isinstance(value, tuple):
        return tuple(_for_codec(item, codec) for item in value)
    return value.for_codec(codec) if isinstance(value, Message) else value


def _spelled_out(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_spelled_out, value))
    return value.spelled_out() if isinstance(value, Message) else value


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
        if places := unknown_places(error):
            raise UnknownField(kind.__name__, places) from error
        raise BadMessage(f"a malformed {kind.__name__}: {error.errors()[0]['msg']}") from error


def unknown_places(error: ValidationError) -> list[tuple[int | str, ...]]:
    return [found["loc"] for found in error.errors() if found["type"] in ("extra_forbidden", "literal_error")]
