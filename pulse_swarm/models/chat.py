"""Between text and tokens. Trainers and inference peers render a conversation with this same code."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from pulse_swarm.errors import PulseError
from pulse_swarm.models.files import CONFIG, read_json
from pulse_swarm.models.loading import safe_view
from pulse_swarm.tasks.task import Example, Message

_BYTE_OF: dict[str, int] = {character: byte for byte, character in bytes_to_unicode().items()}


class ChatTokenizer:
    def __init__(self, folder: Path) -> None:
        with safe_view(folder) as view:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                view, trust_remote_code=False, local_files_only=True
            )
            ends = [self._tokenizer.eos_token_id]
            for name in (CONFIG, "generation_config.json"):
                listed = read_json(view / name).get("eos_token_id") if (view / name).is_file() else None
                ends += listed if isinstance(listed, list) else [listed]
            # The first call clears any stored truncation and padding. Later ones only read, on any thread.
            self.encode("")
        self.end_tokens = frozenset(token for token in ends if isinstance(token, int))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))

    def encode_chat(self, messages: Sequence[Message], continue_final_message: bool = False) -> list[int]:
        """The prompt for the assistant's next turn, or for the rest of the last message."""
        if self._tokenizer.chat_template is None:
            turns = "\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)
            return self.encode(turns if continue_final_message else f"{turns}\nAssistant:")
        try:
            # transformers renders the template in Jinja's sandbox.
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=not continue_final_message,
                continue_final_message=continue_final_message,
            )
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise PulseError(
                f"The model's chat template refuses these messages ({cause}). Change them."
            ) from None
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def encode_example(self, example: Example) -> list[int]:
        if not example.chat:
            return self.encode(example.messages[0]["content"] + example.prefill)
        return self.encode_chat(example.conversation(), continue_final_message=bool(example.prefill))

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
