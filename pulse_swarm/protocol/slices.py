"""What trainers, holders and voters say to each other where the outer step is taken in slices.

A contribution is cut into one *part* for each slice. A holder sums the parts of its slice, and codes the change of
the slice's weights as a *piece*. Voters put the pieces together into the round's patch.
"""

from typing import Annotated

from blake3 import blake3
from pydantic import Field

from pulse_swarm.protocol.exchanges import PATCH_BYTES_PER_PARAMETER
from pulse_swarm.protocol.memory import Memory
from pulse_swarm.protocol.presence import SignedOffer
from pulse_swarm.protocol.rate_scale import RateScale
from pulse_swarm.protocol.records import MAX_ENTRIES
from pulse_swarm.protocol.reports import Reason
from pulse_swarm.protocol.spec import MAX_SLICES, Model, Ref
from pulse_swarm.protocol.wire import Count, Message, PeerId

BLOCK = 1 << 20  # weights, at most. A slice is a set of whole blocks.
# Screening needs some thousands of entries from each trainer, and a contribution has a few in each hundred weights.
USUAL_SLICE = 2 * BLOCK
VERDICT_BYTES = 1 << 17  # of a piece, beside its blocks
KEY_BYTES = 16
MAX_RECEIPTS = 4 * MAX_ENTRIES  # from one holder in one round
AGREEMENT_PARTS = 1000

Index = Annotated[int, Field(ge=0, lt=MAX_SLICES)]
Key = Annotated[bytes, Field(min_length=KEY_BYTES, max_length=KEY_BYTES)]


def usual_slices(parameters: int) -> int:
    return max(1, min(MAX_SLICES, parameters // USUAL_SLICE))


def most_slices(model: Model) -> int:
    """Each can have a block of its own."""
    return min(MAX_SLICES, max(model.tensors, model.parameters // BLOCK))


def largest_piece(model: Model, slices: int) -> int:
    """No slice has more than a block over its share of the weights."""
    weights = min(model.parameters, model.parameters // slices + BLOCK)
    return int(PATCH_BYTES_PER_PARAMETER * weights) + 8 * model.tensors + VERDICT_BYTES


def delivery_key(trainer: bytes, parts: bytes) -> bytes:
    """Names one trainer's parts, so that a receipt for them is of no use to another that copies its offer."""
    return blake3(trainer + parts).digest(KEY_BYTES)


class Deliver(Message):
    """From a trainer to a holder: fetch your parts of this offer."""

    offer: SignedOffer


class GetParts(Message):
    """Asks for a stretch of a contribution's manifest followed by these parts. The reply is a `Chunk`."""

    key: Key
    slices: Annotated[tuple[Index, ...], Field(max_length=MAX_SLICES)]
    offset: Count


class Relay(Message):
    """Pass this on to a peer that the sender has no link to, and return its reply."""

    to: PeerId
    request: Deliver | GetParts


class Receipts(Message):
    """From a holder to a voter: it has its parts of these deliveries. `start` is how many it has listed before."""

    round: Count
    start: Count
    keys: Annotated[tuple[Key, ...], Field(max_length=MAX_RECEIPTS)]


class Noted(Message):
    receipts: Count  # how many of the holder's the voter now has


class Pieces(Message):
    """From a holder to a voter: the piece of each of its slices, or None where it cannot take the step."""

    round: Count
    pieces: Annotated[tuple[tuple[Index, Ref | None], ...], Field(max_length=MAX_SLICES)]


class Piece(Message):
    """A slice's share of a round. The verdicts go by the order of the commit's entries."""

    blocks: tuple[bytes, ...]  # as a patch has them
    scale: RateScale
    memory: Memory
    work: Annotated[tuple[Count, ...], Field(max_length=MAX_ENTRIES)]  # the steps that each shows
    agreement: tuple[Annotated[int, Field(ge=-AGREEMENT_PARTS, le=AGREEMENT_PARTS)] | None, ...]
    left_out: tuple[tuple[Count, Reason], ...] = ()
    clipped: tuple[tuple[Count, Annotated[float, Field(ge=0, le=1)]], ...] = ()
    silent: tuple[Count, ...] = ()
