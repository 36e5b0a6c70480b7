"""Tools in a model's own chat template: offering them, reading the model's calls, and adding the results."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_template_utils import get_json_schema

from pulse_swarm.errors import PulseError
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.tasks.task import Example


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        return {"type": "function", "function": self._asdict()}


def _syntax(opening: str, closing: str, content: str = "json", **arguments: Any) -> dict[str, Any]:
    """One way of writing a call, as a response template of transformers."""
    function = {"name": "{name}", "arguments": "{content}"} if "?P<name>" in opening else "{content}"
    calls = {"open_pattern": opening, "close_pattern": closing, "repeats": True, "content": content}
    calls |= {"content_args": arguments, "transform": {"function": function}}
    return {"start_anchor_pattern": r"\A", "fields": {"tool_calls": calls}}


_HERMES = _syntax("<tool_call>", "</tool_call>")  # Qwen 2.5 and 3, and many others
_SYNTAXES = (
    _HERMES,
    _syntax(  # Qwen 3.5, Qwen3-Coder, Nemotron
        r"<function=(?P<name>[^>\n]+)>",
        "</function>",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    _syntax(  # GLM
        r"<tool_call>(?P<name>[\w.-]+)(?=[\s<])",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    _syntax(  # Gemma 4
        r"<\|tool_call>call:(?P<name>[\w.-]+)(?=\{)",
        r"<tool_call\|>",
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
    _syntax(r'\{"name": "(?P<name>[^"]+)", "parameters":', r"\}\s*\Z"),  # Llama 3
    _syntax(r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]", r"(?=\[TOOL_CALLS\])|\Z"),  # Mistral
)

_OFFER = """You can call these tools:
{}
To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Then stop. Its result will come in <tool_response> tags."""
_CALL_MARK, _RESULT_MARK = "CallMark", "ResultMark"


class ToolChat:
    """A template that has no tools, or writes calls in a way that we cannot read, gets them as plain messages."""

    def __init__(self, tokenizer: ChatTokenizer, functions: Sequence[Callable[..., Any]]) -> None:
        self._tokenizer, self._schemas = tokenizer, list(map(_schema, functions))
        self._ends = [tokenizer.written([token]) for token in tokenizer.end_tokens]
        self._own_syntax = self._find_syntax() if functions else None

    @property
    def is_native(self) -> bool:
        """Whether the template's own form for tools is used."""
        return self._own_syntax is not None

    def prompt(self, example: Example) -> list[int]:
        if self.is_native:
            text = self._tokenizer.render(example.messages, self._schemas) + example.prefill
            return self._tokenizer.encode(text, add_special_tokens=False)
        if not self._schemas:
            return self._tokenizer.encode_example(example)
        # Not in a system message of our own, which some templates refuse and which replaces others' default.
        offer = _OFFER.format("\n".join(json.dumps(schema["function"]) for schema in self._schemas))
        first, *rest = example.messages
        parts = [first["content"], offer] if first["role"] == "system" else [offer, first["content"]]
        messages = [{**first, "content": "\n\n".join(parts)}, *rest]
        return self._tokenizer.encode_example(replace(example, messages=messages))

    def calls(self, turn: str) -> list[Call]:
        """`turn` has its special tokens, but no thought and no end token. A malformed call makes it plain text."""
        return _read(turn, self._own_syntax or _HERMES, self._schemas) if self._schemas else []

    def before_calls(self, turn: str) -> str:
        """What the model said before its first call, whole or not."""
        opening = (self._own_syntax or _HERMES)["fields"]["tool_calls"]["open_pattern"]
        return re.split(opening, turn, maxsplit=1)[0].rstrip().removesuffix("<tool_call>").rstrip()

    def results(self, results: Sequence[Mapping[str, str]]) -> list[int]:
        """The tokens between the end of the model's turn and the start of its next one.

        They are cut from a made-up conversation. Rendering the real one would change tokens that the model has
        sampled, since templates rewrite calls and drop thoughts.
        """
        plain = [{key: self._as_text(text) for key, text in result.items()} for result in results]
        turns: list[dict[str, Any]]
        if self.is_native:
            call = Call(plain[0]["name"], {"mark": _CALL_MARK})
            turns = [{"role": "assistant", "content": "", "tool_calls": [call.as_dict()]}, *plain]
        else:
            text = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in plain)
            turns = [{"role": "assistant", "content": _CALL_MARK}, {"role": "user", "content": text}]
        whole = self._tokenizer.render([{"role": "user", "content": "?"}, *turns])
        after = whole.partition(_CALL_MARK)[2]
        head, end, rest = self._split_at_end(after)
        if not self.is_native and "<tool_response>" in head:  # this template ends turns with no token
            end = ""
        return self._tokenizer.encode(rest if end else after, add_special_tokens=False)

    def _as_text(self, text: str) -> str:
        """A model can make a tool print the mark that ends a turn, and must not get the real token back."""
        text = text.replace(_CALL_MARK, _CALL_MARK.lower()).encode(errors="replace").decode()
        for mark in self._tokenizer.special_tokens:
            text = text.replace(mark, f"{mark[:1]} {mark[1:]}")
        return text

    def _split_at_end(self, text: str) -> tuple[str, str, str]:
        return min((text.partition(end) for end in self._ends if end), key=lambda parts: len(parts[0]))

    def _find_syntax(self) -> dict[str, Any] | None:
        """The syntax that reads back a call which the template has written, if the template shows all of it."""
        call, schemas = Call("probe", {"text": _CALL_MARK, "number": 7}), [_schema(_probe)]
        schemas[0]["function"]["name"] = call.name
        question = {"role": "user", "content": "QuestionMark"}
        turn = {"role": "assistant", "content": "", "tool_calls": [call.as_dict()]}
        result = {"role": "tool", "name": call.name, "content": _RESULT_MARK}
        with suppress(PulseError):
            offered = self._tokenizer.render([question], schemas)
            whole = self._tokenizer.render([question, turn, result])
            before, _, after = whole.partition(_CALL_MARK)
            head, _, rest = self._split_at_end(after)
            if "Do nothing" in offered and _RESULT_MARK in rest:
                written = before.rpartition(question["content"])[2] + _CALL_MARK + head
                return next((each for each in _SYNTAXES if _read(written, each, schemas) == [call]), None)
        return None


def _probe(text: str, number: int) -> None:
    """Do nothing.

    Args:
        text: A text.
        number: A number.
    """


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:
        raise PulseError(
            f"the tool {function.__name__!r} cannot be described to the model ({error}); it needs type hints "
            "and a docstring with an Args section"
        ) from None


def _read(turn: str, syntax: dict[str, Any], schemas: Sequence[Any]) -> list[Call]:
    try:
        found = parse_response(turn, syntax, prefix="", tools=list(schemas)).get("tool_calls", [])
        calls = [Call(each["function"]["name"], each["function"].get("arguments") or {}) for each in found]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []
    return calls if all(isinstance(c.name, str) and isinstance(c.arguments, dict) for c in calls) else []
