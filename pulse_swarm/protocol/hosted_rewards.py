"""What a peer asks of the organiser's peer that runs a reward for it, and the answer."""

from typing import Annotated

from pydantic import Field

from pulse_swarm.protocol.identity import Signed
from pulse_swarm.protocol.rollouts import Token
from pulse_swarm.protocol.wire import Count, Hash, Message

MAX_BATCH = 32
MAX_BATCH_BYTES = 240 * 1024
MAX_BATCHES_PER_PEER = 4  # under way at one time


class Attempt(Message):
    """A completion. Its prompt is named by row, so a peer can have nothing judged but the run's own task."""

    row: Count  # its line among the source's examples, held-out ones first
    text: str
    thought: str = ""
    tokens: tuple[Token, ...] = ()
    episode: str = ""  # as JSON


class GetScores(Message):
    task: Hash  # `Hosting.task`
    source: Count
    reward: Count  # its place among the source's rewards
    attempts: Annotated[tuple[Attempt, ...], Field(min_length=1, max_length=MAX_BATCH)]


class GetHeldOutScores(GetScores):
    """The same for held-out rows only, which a peer that may not train can ask for."""


class HostedScores(Message):
    request: Hash  # so that an answer is good for one request only
    scores: Annotated[tuple[float | None, ...], Field(max_length=MAX_BATCH)]


SignedScores = Signed[HostedScores]  # by `Hosting.key`
