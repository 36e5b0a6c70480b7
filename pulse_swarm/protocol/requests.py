"""What one peer asks another over a stream, and the replies."""

from typing import Annotated, Literal

from pydantic import Field

from pulse_swarm.protocol.invites import Grant, Pass
from pulse_swarm.protocol.presence import Milliseconds, Share, SignedPresence
from pulse_swarm.protocol.records import Certificate, Seal, SignedAmendment
from pulse_swarm.protocol.spec import Ref, SignedSpec
from pulse_swarm.protocol.wire import Count, Hash, Message, PeerId, Text

MAX_PAGE = 256
MAX_ROSTER = 2048
MAX_FIGURES = 2048
MAX_REWARD = 1e9  # either way; sums of such figures stay finite


class Done(Message):
    pass


class Refusal(Message):
    code: Literal["stranger", "denied", "busy", "missing", "malformed", "twin"]
    text: Text = ""


class Hello(Message):
    run: Hash
    shown: Pass | None
    need: Grant | None
    spec: bool = False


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


class GetLog(Message):
    after: Count


class LogPage(Message):
    certificates: Annotated[tuple[Certificate, ...], Field(max_length=MAX_PAGE)]
    seal: Seal | None
    more: bool


class GetRoster(Message):
    pass


class Roster(Message):
    peers: Annotated[tuple[SignedPresence, ...], Field(max_length=MAX_ROSTER)]


class RoundFigures(Message):
    """The medians of what trainers and inference peers have claimed about a round."""

    round: Count
    trainers: Count = 0
    reward: Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD)] | None = None
    sent: Share | None = None
    milliseconds: Milliseconds | None = None
    accuracy: Share | None = None


class GetFigures(Message):
    after: Annotated[int, Field(ge=-1, lt=2**62)]  # round 0 has the base model's accuracy


class FiguresPage(Message):
    rounds: Annotated[tuple[RoundFigures, ...], Field(max_length=MAX_FIGURES)]
    more: bool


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


class Holding(Message):
    chunks: bytes = b""
    hashes: bytes | None = None


class GetChunk(Message):
    payload: Ref
    index: Count
    insist: bool = False


class Chunk(Message):
    data: bytes
