"""What one peer asks another over a stream, and the replies."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from pulse_swarm.protocol.invites import Grant, Pass
from pulse_swarm.protocol.presence import SignedPresence
from pulse_swarm.protocol.records import Certificate, Seal, SignedAmendment
from pulse_swarm.protocol.spec import Ref, SignedSpec
from pulse_swarm.protocol.wire import Count, Hash, Message, PeerId, Text

# Running peers work together only if this number is the same. Raise it, together with the package's version,
# whenever a message between peers or the meaning of one changes.
PROTOCOL_NUMBER = 2

MAX_PAGE = 256
MAX_ROSTER = 2048
MAX_ASSIGNED = 64


class Done(Message):
    pass


class Refusal(Message):
    code: Literal["stranger", "denied", "busy", "missing", "malformed", "duplicate", "protocol"]
    text: Text = ""


class Hello(Message):
    """The first request to any peer. It names the run, and shows the invite that admits the sender.

    Unknown fields are ignored, so that a peer of any release can be told that its protocol differs.
    """

    model_config = ConfigDict(extra="ignore")

    protocol: Count = 1
    run: Hash
    shown: Pass | None
    need: Grant | None
    spec: bool = False  # asks for the run spec


class Welcome(Message):
    clock: float  # the wall clock, used only to date DHT records
    spec: SignedSpec | None = None


class Heartbeat(Message):
    presence: SignedPresence | None
    life: Count = 0  # drawn at start-up


class Head(Message):
    round: Count
    sealed: Count
    due: float | None = None  # seconds that trainers have left in round + 1
    paused: Text | None = None
    trouble: Text | None = None  # why this voter does not vote
    candidates: Annotated[tuple[PeerId, ...], Field(max_length=5)] = ()
    reopened: bool = False  # see `Chain.reopening`


class GetLog(Message):
    after: Count


class LogPage(Message):
    certificates: Annotated[tuple[Certificate, ...], Field(max_length=MAX_PAGE)]
    seal: Seal | None
    more: bool
    reopening: SignedAmendment | None = None


class GetRoster(Message):
    pass


class Roster(Message):
    peers: Annotated[tuple[SignedPresence, ...], Field(max_length=MAX_ROSTER)]


class DialBack(Message):
    """Try this TCP port at the IP address that I come from."""

    port: Annotated[int, Field(ge=1, le=65535)]


class Dialled(Message):
    host: Text
    reached: bool


class Amend(Message):
    amendment: SignedAmendment


class Have(Message):
    """Which of these chunks will you serve? The answer waits a moment for there to be one."""

    payload: Ref
    wanted: bytes  # a little-endian bitmap
    hashes: bool = False
    insist: bool = False  # no one else offers them
    # Super-seeding: asks a bootstrap to assign us this many chunks that it has assigned to no one else.
    assign: Annotated[int, Field(ge=0, le=MAX_ASSIGNED)] = 0


class Holding(Message):
    chunks: bytes = b""
    hashes: bytes | None = None
    assigned: bytes = b""  # a bitmap; fewer than were asked for means that the rest are assigned already


class GetChunk(Message):
    payload: Ref
    index: Count
    insist: bool = False


class Chunk(Message):
    data: bytes
