"""A contribution's header and framing, and the most bytes that one can take."""

import struct
from dataclasses import dataclass

from pulse_swarm.errors import PulseError
from pulse_swarm.loco.settings import EXCHANGES, Exchange
from pulse_swarm.protocol import exchanges

MAGIC = b"PLCO"
VERSION = 1
HEADER = struct.Struct("<4sHHQI32s")  # magic, version, exchange, round, steps, base digest
FRAME = struct.Struct("<I")  # the length of the block that follows

# Entries in a block. Blocks never span tensors.
BLOCK = 1 << 20


class BadContribution(PulseError):
    """A contribution that no honest trainer of this run makes. Its message is the short reason."""


class UnreadableContribution(PulseError, OSError):
    """A local fault, which says nothing about the sender. `filename` and `errno` tell which file, and why."""

    def __str__(self) -> str:
        return f"the contribution {self.filename} cannot be read ({self.strerror}): fetch it again"


@dataclass(frozen=True)
class Header:
    exchange: Exchange
    round: int
    steps: int
    base: bytes

    def pack(self) -> bytes:
        return HEADER.pack(MAGIC, VERSION, EXCHANGES.index(self.exchange), self.round, self.steps, self.base)

    @classmethod
    def unpack(cls, data: bytes) -> "Header":
        if len(data) != HEADER.size or not data.startswith(MAGIC):
            raise BadContribution("malformed: not a contribution")
        _, version, exchange, round, steps, base = HEADER.unpack(data)
        if version != VERSION:
            raise BadContribution(f"unknown format version {version}: upgrade pulse-swarm")
        if exchange >= len(EXCHANGES):
            raise BadContribution("malformed: unknown exchange")
        return cls(EXCHANGES[exchange], round, steps, base)


def raw_size(entries: int, exchange: Exchange) -> int:
    """The size of a block stored raw. A coded block is always smaller."""
    return entries * exchanges.EXCHANGES[exchange].raw_entry_bytes


def max_contribution_size(parameters: int, tensors: int, exchange: Exchange) -> int:
    """No valid contribution for a model of this size is longer."""
    return HEADER.size + FRAME.size * (parameters // BLOCK + tensors) + raw_size(parameters, exchange)
