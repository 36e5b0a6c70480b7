"""A peer's signed account of itself, which it repeats to the voters and posts in the DHT."""

import unicodedata
from typing import Annotated, Literal

from pydantic import Field

from pulse_swarm.protocol.identity import Signed
from pulse_swarm.protocol.invites import Grant, Pass
from pulse_swarm.protocol.rate_scale import MeanReward
from pulse_swarm.protocol.records import Version
from pulse_swarm.protocol.spec import MAX_SLICES, Ref
from pulse_swarm.protocol.wire import Count, Hash, Message, Text

Role = Literal["bootstrap", "trainer", "verifier", "inference"]
State = Literal["starting", "catching up", "ready", "paused", "leaving"]
MAX_NAME = 32

_JOINERS = "\u200c\u200d"  # Persian spelling and joined emoji need them


def is_plain(character: str) -> bool:
    """Whether a name may hold it: nothing that moves a cursor, ends a line or reorders the text around it."""
    return character in _JOINERS or unicodedata.category(character) not in ("Cc", "Cf", "Cs", "Zl", "Zp")


class Offer(Message):
    """A contribution that its trainer has stored and will serve."""

    round: Count
    payload: Ref
    full: bool  # all H steps were taken in this round, so its arrival says how long a round takes
    reward: MeanReward | None = None  # of its steps
    parts: Hash | None = None  # see `Entry`


SignedOffer = Signed[Offer]


class Presence(Message):
    sequence: Count  # compared only with the same peer's earlier ones
    role: Role
    state: State = "starting"
    addresses: Annotated[tuple[Text, ...], Field(max_length=8)] = ()
    shown: Pass | None = None  # until the log admits the peer
    round: Count = 0
    digest: Hash | None = None
    holds_up_to: Count | None = None  # it holds every retained payload up to this round
    inherited: Count = 0  # the change of voters, by its round, whose credit and kept versions it has copied
    offer: Offer | None = None
    version: Version | None = None
    restart: Count = (
        0  # it cannot rebuild the outer state, and needs a fresh start from this round or a later one
    )
    room: Annotated[int, Field(ge=0, le=MAX_SLICES)] = 0  # how many slices it can hold
    trouble: Text = ""  # why it cannot take its part of the outer step
    name: Annotated[str, Field(max_length=MAX_NAME)] = ""
    reachable: bool | None = None  # whether a server could dial it; None until one has tried
    rollouts: bool = False  # whether it generates rollouts for trainers

    @property
    def need(self) -> Grant:
        return "trainer" if self.role == "trainer" else "inference"


SignedPresence = Signed[Presence]
