"""What a trainer asks of an inference peer that generates for it, and the answer."""

from typing import Annotated

from pydantic import Field

from pulse_swarm.protocol.identity import Signed
from pulse_swarm.protocol.wire import Count, Hash, Message, PeerId

MAX_PROMPT_TOKENS = 32768

Token = Annotated[int, Field(ge=0, lt=2**31)]


class GetRollouts(Message):
    """One group. Its temperature is the run's."""

    source: PeerId  # a bootstrap that is not the source passes the request on
    prompt: Annotated[tuple[Token, ...], Field(min_length=1, max_length=MAX_PROMPT_TOKENS)]
    nonce: Count
    size: Annotated[int, Field(ge=1)]  # samples in the group
    tokens: Annotated[int, Field(ge=1)]  # at most, in each sample


class Sample(Message):
    tokens: Annotated[tuple[Token, ...], Field(min_length=1)]  # with the end token, if it reached one
    logprobs: tuple[Annotated[float, Field(le=0, ge=-1e4)], ...]  # at the sampling temperature


class Rollouts(Message):
    request: Hash  # so that an answer is good for one request only
    round: Count
    digest: Hash
    samples: Annotated[tuple[Sample, ...], Field(max_length=1024)]


SignedRollouts = Signed[Rollouts]
