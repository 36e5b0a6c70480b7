"""The request bodies of OpenAI's API that we accept. Any other parameter is refused by name."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from pulse_peers.inference.interface import RequestError, Sampling
from pulse_swarm.tasks.task import Message

# Clients and frameworks often send these by default. At these values they ask for nothing.
_NEUTRAL: dict[str, object] = {
    "annotations": [],
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
    "tool_calls": [],
    "tool_choice": "none",
    "tools": [],
}
_MAX_PROMPTS = 128

TokenLimit = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=20)]


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value not in (None, _NEUTRAL.get(key))}


class StreamOptions(_Object):
    include_usage: bool = False


class Body(_Object):
    model: str = ""
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str = ""
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise RequestError("max_tokens and max_completion_tokens differ. Give only one.", "max_tokens")
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        return self

    def _sampling(self, default_limit: int | None, logprobs: int | None) -> Sampling:
        limit = self.max_completion_tokens or self.max_tokens or default_limit
        return Sampling(
            limit, self.n, self.temperature, self.top_p, self.seed, self.stop, logprobs, self.ignore_eos
        )


class CompletionBody(Body):
    prompt: list[str | list[int]] = Field(max_length=_MAX_PROMPTS)
    logprobs: TopCount | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return prompt if several else [prompt]

    def sampling(self) -> Sampling:
        return self._sampling(16, self.logprobs)  # OpenAI's default for this endpoint.


class ChatMessage(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text" or not isinstance(part.get("text"), str):
                raise ValueError(
                    f"Only parts of type 'text' with a text are supported, and one is {kind!r:.40}"
                )
        return "\n".join(part["text"] for part in content)


class ChatBody(Body):
    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _chat_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            message = "continue_final_message needs the last message to be the assistant's."
            raise RequestError(message, "continue_final_message")
        if self.add_generation_prompt == self.continue_final_message:
            message = "add_generation_prompt must be the opposite of continue_final_message. Leave it out."
            raise RequestError(message, "add_generation_prompt")
        return self

    def conversation(self) -> list[Message]:
        return [
            {"role": "system" if message.role == "developer" else message.role, "content": message.content}
            for message in self.messages
        ]

    def sampling(self) -> Sampling:
        return self._sampling(None, self.top_logprobs if self.logprobs else None)


B = TypeVar("B", bound=Body)


def parse(kind: type[B], body: bytes) -> B:
    try:
        given = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise RequestError("The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place = problem["loc"][:1] if problem["loc"][0] in ("prompt", "stop") else problem["loc"]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:200]
    if problem["type"] == "extra_forbidden":
        raise RequestError(
            f"This server does not support '{param}'. Leave it out.", param, "unsupported_parameter"
        )
    raise RequestError(f"Invalid '{param}': {problem['msg'].removeprefix('Value error, ')}.", param)
