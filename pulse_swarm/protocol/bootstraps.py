"""The owner's say on which peers are bootstraps, beyond the voters and those in a join code."""

from typing import Annotated

from pydantic import Field

from pulse_swarm.protocol.identity import Signed
from pulse_swarm.protocol.wire import Count, Extension, Message, PeerId

MAX_BOOTSTRAPS = 8


class Bootstraps(Message):
    number: Count  # the highest holds
    peers: Annotated[tuple[PeerId, ...], Field(max_length=MAX_BOOTSTRAPS)]


SignedBootstraps = Signed[Bootstraps]


class SwapBootstraps(Extension):
    newest: SignedBootstraps | None


class KnownBootstraps(Message):
    newest: SignedBootstraps | None
