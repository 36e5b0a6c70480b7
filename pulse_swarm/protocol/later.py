"""Telling a later release's log record from a damaged one. A flipped bit can make an unknown field too."""

from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import is_signed
from pulse_swarm.protocol.records import Vote
from pulse_swarm.protocol.wire import VERSION, Message, UnknownField, pack, unpack


class _Unread(Message):
    """Hashes as the message that it was stored as."""

    kind: str
    fields: Any

    def encode(self) -> bytes:
        return pack((VERSION, self.kind, self.fields))


def is_from_later_release(chain: Chain, data: bytes, error: UnknownField) -> bool:
    """Whether a voter's signature holds over a certificate or a seal, with its unknown fields or without them."""
    frame: Any = unpack(data)
    with suppress(LookupError, TypeError, ValueError):  # damage may have left it any shape
        if _has_signature(chain, frame[2]):
            return True
        for *path, name in error.places:
            del reduce(getitem, path, frame[2])[name]
        return _has_signature(chain, frame[2])
    return False


def _has_signature(chain: Chain, record: dict[str, Any]) -> bool:
    signed: Message
    if "commit" in record:
        commit = _Unread(kind="Commit", fields=record["commit"]).hash()
        signed = Vote(voters=chain.voters, round=chain.round + 1, ballot=record["ballot"], commit=commit)
    else:
        signed = _Unread(kind="Sealing", fields={"voters": chain.voters, "version": record["version"]})
    return any(is_signed(voter, chain.run.id, signed, signature) for voter, signature in record["signatures"])
