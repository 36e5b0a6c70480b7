"""The request bodies of OpenAI's API that we accept. Any other parameter is refused by name."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from pulse_peers.inference.interface import RequestError, Sampling
from pulse_swarm.errors import PulseError

if TYPE_CHECKING:
    from pulse_peers.inference.engine import Engine

# Clients and frameworks often send these by default. At these values they ask for nothing.
_NEUTRAL: dict[str, object] = {
    "annotations": [],
    "best_of": 1,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "skip_special_tokens": True,
    "store": False,
    "suffix": "",
    "tool_calls": [],
    "tools": [],
}
# These can't change a reply here, since the engine has no tools and stores nothing.
_IGNORED = {"metadata", "parallel_tool_calls", "prompt_cache_key", "safety_identifier", "service_tier"}
_FOR_VLLM = re.compile(r"tool\w*|function\w*|response_format|structured_outputs|guided_\w+")
_USE_VLLM = "Tool calls and constrained output need `pulse-swarm serve --engine vllm`."
_MAX_PROMPTS = 128

TokenLimit = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if value not in (None, _NEUTRAL.get(key)) and key not in _IGNORED
        }


class StreamOptions(_Object):
    include_usage: bool = False


class Body(_Object):
    model: str = ""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: TokenLimit | None = None
    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16, fail_fast=True)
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

    def _sampling(self, default_limit: int | None, logprobs: int | None, echo: bool = False) -> Sampling:
        limits = (self.max_completion_tokens, self.max_tokens, default_limit)
        limit = next((limit for limit in limits if limit is not None), None)
        if limit == 0 and not echo:
            raise RequestError("max_tokens must be 1 or more, unless echo is true.", "max_tokens")
        settings: dict[str, Any] = self.model_dump(include=set(Sampling.__dataclass_fields__)) | {
            "max_tokens": limit,
            "logprobs": logprobs,
            "top_k": max(0, self.top_k),
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
        }
        return Sampling(**settings)


class CompletionBody(Body):
    prompt: list[str | TokenIds] = Field(max_length=_MAX_PROMPTS, fail_fast=True)
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return prompt if several else [prompt]

    def encode(self, engine: "Engine") -> list[list[int]]:
        return [engine.encode(p, self.add_special_tokens) if isinstance(p, str) else p for p in self.prompt]

    def sampling(self) -> Sampling:
        return self._sampling(16, self.logprobs, self.echo)  # OpenAI's default for this endpoint.


class ChatMessage(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str = ""

    @field_validator("role", mode="before")
    @classmethod
    def _template_role(cls, role: Any) -> Any:
        if role in ("tool", "function"):
            raise ValueError(_USE_VLLM.removesuffix("."))
        return "system" if role == "developer" else role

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
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    add_special_tokens: Literal[False] = False  # a chat template writes its own
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str = ""
    tool_choice: Literal["none", "auto"] = "none"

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

    def encode(self, engine: "Engine") -> list[list[int]]:
        messages = [message.model_dump(exclude_defaults=True) for message in self.messages]
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        try:
            return [
                engine.encode_chat(messages, self.continue_final_message, effort | self.chat_template_kwargs)
            ]
        except PulseError as error:  # the chat template may refuse the messages
            raise error if isinstance(error, RequestError) else RequestError(str(error), "messages") from None

    def sampling(self) -> Sampling:
        return self._sampling(None, self.top_logprobs if self.logprobs else None)


B = TypeVar("B", bound=Body)


def json_object(body: bytes) -> dict[str, Any]:
    try:
        given = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise RequestError("The body must be a JSON object.")
    return given


def parse(kind: type[B], body: bytes) -> B:
    given = json_object(body)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place = problem["loc"][:1] if problem["loc"][0] in ("prompt", "stop", "logit_bias") else problem["loc"]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:200]
    needs_vllm = _FOR_VLLM.fullmatch(str(place[-1]))
    if needs_vllm or problem["type"] == "extra_forbidden":
        remedy = _USE_VLLM if needs_vllm else "Leave it out."
        raise RequestError(
            f"This server does not support '{param}'. {remedy}", param, "unsupported_parameter"
        )
    raise RequestError(f"Invalid '{param}': {problem['msg'].removeprefix('Value error, ')}.", param)
