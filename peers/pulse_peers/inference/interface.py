"""What the two inference engines have in common: a request's settings, the output and the errors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pulse_swarm.errors import PulseError
from pulse_swarm.node.held_weights import HeldVersion

PATIENCE_SECONDS = 300.0
CLOSED = "The server is shutting down. Try again once it is back."
OUTLIVED = "This reply kept a newer version of the model waiting for too long. Ask again, for fewer tokens."


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    """None leaves the limit to the engine."""
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None
    """How many of the likeliest tokens to list beside each chosen one. None asks for no log-probabilities."""
    ignore_eos: bool = False
    top_k: int = 0
    """0 keeps all tokens."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    echo: bool = False


@dataclass(frozen=True)
class Logprob:
    token: bytes
    logprob: float | None
    """None for a prompt's first token."""
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True)
class Piece:
    """What one generated token adds to one choice. Choice `i * n + j` is sample j of prompt i."""

    version: HeldVersion
    choice: int
    text: str
    logprob: Logprob | None
    finish_reason: Literal["stop", "length"] | None
    token: int = 0
    sampled_logprob: float = 0.0
    """Of `token`, at the request's temperature and before top_p."""
    echoed: Sequence[Logprob] | None = None
    """If given, this piece is no generated token but the prompt, and these are its tokens."""


Listener = Callable[[Piece | Exception], object]
"""Called from the engine's thread, and must not block. An exception ends the whole request."""


class RequestError(PulseError):
    """A request that can never succeed as it stands."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class QueueFullError(PulseError):
    """Too many requests are waiting. The same one may succeed later."""


class UnavailableError(PulseError):
    """The engine is loading, closed or out of memory."""


class ReplyStart(NamedTuple):
    """Of a reply that is passed on from vLLM."""

    version: HeldVersion
    status: int
    streaming: bool


Relayed = ReplyStart | bytes
"""A reply's start, and then the lines of its body. None ends it."""
