"""Between text and tokens. Trainers and inference peers render a conversation with this same code."""

import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import Environment
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from pulse_swarm.errors import PulseError
from pulse_swarm.models.files import CONFIG, context_length, read_json, template_options
from pulse_swarm.models.loading import safe_view
from pulse_swarm.tasks.task import Completion, Example, Message
from pulse_swarm.tasks.thoughts import marks_in

_BYTE_OF: dict[str, int] = {character: byte for byte, character in bytes_to_unicode().items()}
# Some templates write the date. A task's prompts must be the same every day, so they get Llama's own default.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_TASK_DATE = date(2024, 7, 26)
_ANY_QUESTION = ({"role": "user", "content": "Why?"},)
_ANY_REPLY = {"role": "assistant", "content": "Because"}
_ANSWER_MARK = re.compile(
    r"\W+(?:(?:begin|end)_of_)?(?:answer|solution|box|think|thinking)\W+", re.IGNORECASE
)


class ChatTokenizer:
    """`options` are variables of the chat template, such as enable_thinking. By default they are the run's."""

    def __init__(self, folder: Path, options: Mapping[str, object] | None = None) -> None:
        self.options = dict(template_options(folder) if options is None else options)
        with safe_view(folder) as view:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                view, trust_remote_code=False, local_files_only=True
            )
            ends = [self._tokenizer.eos_token_id]
            for name in (CONFIG, "generation_config.json"):
                listed = read_json(view / name).get("eos_token_id") if (view / name).is_file() else None
                ends += listed if isinstance(listed, list) else [listed]
            config = read_json(view / CONFIG)
            # The first call clears any stored truncation and padding. Later ones only read, on any thread.
            self.encode("")
            self._template: str = self._tokenizer.get_chat_template() if self._tokenizer.chat_template else ""
        self.special_tokens: list[str] = [
            token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special
        ]
        self.context = context_length(config) or sys.maxsize
        self._task_template = _TODAY.sub(lambda now: repr(_TASK_DATE.strftime(now[2])), self._template)
        self._marks = marks_in(self._template)
        self._arguments = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        added = self._tokenizer.added_tokens_decoder
        self._control = {
            i for i, token in added.items() if token.special and not _ANSWER_MARK.fullmatch(token.content)
        }
        self.end_tokens = frozenset(token for token in (*ends, self._end_of_turn()) if isinstance(token, int))

    def _end_of_turn(self) -> int | None:
        """The special token that the template writes after a reply, which need not be listed as an EOS token."""
        with suppress(PulseError):
            variables = {**self.options, "add_generation_prompt": False}
            chat = self._render([*_ANY_QUESTION, _ANY_REPLY], self._task_template or " ", variables)
            after = chat.partition(_ANY_REPLY["content"])[2].strip()
            return next((token for token in self.encode(after, False) if token in self._control), None)
        return None

    def has_chat_marks(self, text: str) -> bool:
        """Whether a prompt seems to have been through the chat template already."""
        first = next((mark for mark in self.special_tokens if text.startswith(mark)), None)
        return first is not None and first in self.render(_ANY_QUESTION)

    def require_known_options(self) -> None:
        """A template ignores a variable that it does not read, so a misspelt one would pass unseen."""
        if not self.options:
            return
        self._render(
            _ANY_QUESTION, self._template or " ", self._variables({})
        )  # a broken template fails here
        read = {word for _, kind, word in Environment().lex(self._template) if kind == "name"}
        if unknown := self.options.keys() - read:
            raise PulseError(
                f"The model's chat template has no option {min(unknown)!r}. Correct or remove it."
            )

    @property
    def thinks(self) -> bool:
        """Whether, with these options, the model's turn starts with a thought."""
        if self._marks is None:
            return False
        prompt, on, off = (
            self._render(_ANY_QUESTION, self._task_template, self._variables(switch))
            for switch in ({}, {"enable_thinking": True}, {"enable_thinking": False})
        )
        return self._marks.is_opened_by(prompt) or prompt == on != off

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode_chat(
        self,
        messages: Sequence[Message],
        continue_final_message: bool = False,
        options: Mapping[str, object] | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn, or for the rest of the last message."""
        return self._encode_chat(messages, continue_final_message, self._template, options or {})

    def encode_example(self, example: Example) -> list[int]:
        if not example.chat:
            text, bos = example.messages[0]["content"] + example.prefill, self._tokenizer.bos_token
            return self.encode(text, add_special_tokens=not (bos and text.startswith(bos)))
        return self._encode_chat(example.conversation(), bool(example.prefill), self._task_template, {})

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] = ()) -> str:
        """The text that asks for the assistant's next turn in a task. `tools` are JSON schemas."""
        if not self._template:
            return self.written(self._encode_chat(list(map(dict, messages)), False, "", {}))
        variables = self._variables({}) | ({"tools": list(tools)} if tools else {})
        return self._render(list(map(dict, messages)), self._task_template, variables)

    def written(self, tokens: Sequence[int]) -> str:
        """The text, with its special tokens."""
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def completion(self, example: Example, tokens: Sequence[int]) -> Completion:
        """What the model wrote for an example, with any thought set apart from what rewards read."""
        marks = self._marks
        if marks is None or not example.chat:
            return Completion(self._reply(tokens), tokens)
        if example.prefill:
            opened = marks.is_unfinished(example.prefill)
        else:
            prompt = self._render(example.messages, self._task_template, self.options)
            opened = marks.is_opened_by(prompt)
        thought, reply = marks.split(self.written(tokens), opened)
        text = self._reply(self.encode(reply, add_special_tokens=False) if thought else tokens)
        return Completion(text, tokens, thought, opening=marks.opening * opened)

    def _reply(self, tokens: Sequence[int]) -> str:
        """Without special tokens, except those that mark an answer or a thought, which rewards look for."""
        return self.written([token for token in tokens if token not in self._control])

    def _encode_chat(
        self, messages: Sequence[Message], unfinished: bool, template: str, options: Mapping[str, object]
    ) -> list[int]:
        variables = self._variables(options)
        if not template:
            turns = "\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)
            return self.encode(turns if unfinished else f"{turns}\nAssistant:")
        if unfinished and len(messages) > 1 and messages[-1]["role"] == "assistant":
            text = self._prefilled(messages, template, variables)
        else:
            text = self._render(messages, template, variables, unfinished)
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _prefilled(self, messages: Sequence[Message], template: str, variables: Mapping[str, object]) -> str:
        """A template takes a prefill for a finished turn, which it may trim, or put an empty thought before."""
        prefill, marks = messages[-1]["content"], self._marks
        prompt = self._render(messages[:-1], template, variables)
        if marks and marks.is_unfinished(prefill):
            return marks.remove_empty(prompt) + prefill
        # That empty thought stays: it is how such a model is told to reply at once.
        text = self._render(messages, template, variables, unfinished=True)
        if not text.startswith(prompt) and not (marks and marks.is_opened_by(prompt)):
            return prompt + prefill
        return text if text.endswith(prefill) else text.rstrip() + prefill.removeprefix(prefill.rstrip())

    def _variables(self, options: Mapping[str, object]) -> dict[str, object]:
        variables = {**self.options, **options}
        # transformers takes variables and its own arguments in one list, and those can replace the template.
        if taken := self._arguments & variables.keys():
            raise PulseError(f"{min(taken)!r} is not an option of the chat template. Remove it.")
        return variables

    def _render(
        self,
        messages: Sequence[Message],
        template: str,
        variables: Mapping[str, object],
        unfinished: bool = False,
    ) -> str:
        try:
            # transformers renders the template in Jinja's sandbox.
            text: str = self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=template,
                tokenize=False,
                continue_final_message=unfinished,
                **{"add_generation_prompt": not unfinished, **variables},
            )
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise PulseError(
                f"The model's chat template refuses these messages ({cause}). Change them."
            ) from None
        return text

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        return str(
            self._tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be only part of a character."""
        text: str = self._tokenizer.decode([token], clean_up_tokenization_spaces=False)
        piece: str = self._tokenizer.convert_ids_to_tokens(token) or ""
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in piece)
        # SentencePiece marks a leading space, which decoding a lone token drops.
        return (piece.replace("\u2581", " ") if piece.startswith("\u2581") else text).encode()
