"""The marks between which a reasoning model thinks before it replies."""

import re
from typing import NamedTuple


class ThoughtMarks(NamedTuple):
    opening: str
    closing: str

    def is_unfinished(self, turn: str) -> bool:
        return turn.lstrip().startswith(self.opening) and self.closing not in turn

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def remove_empty(self, prompt: str) -> str:
        """The prompt less the open or empty thought that some templates end it with."""
        return re.sub(rf"{re.escape(self.opening)}\s*({re.escape(self.closing)}\s*)?\Z", "", prompt)

    def split(self, text: str, opened: bool) -> tuple[str, str]:
        """The thought, with its marks, and the reply. A thought that never ends leaves no reply."""
        if not opened and not text.lstrip().startswith(self.opening):
            return "", text
        reply = text.partition(self.closing)[2].lstrip()
        return text.removesuffix(reply), reply


_KNOWN = (
    ThoughtMarks("<think>", "</think>"),  # Qwen, DeepSeek, GLM and most others
    ThoughtMarks("<|channel>", "<channel|>"),  # Gemma 4
    ThoughtMarks("<|channel|>", "<|channel|>final<|message|>"),  # gpt-oss
    ThoughtMarks("[THINK]", "[/THINK]"),  # Mistral
    ThoughtMarks("<thinking>", "</thinking>"),
)


def marks_in(template: str) -> ThoughtMarks | None:
    """The marks that a chat template knows of, if any."""
    return next((marks for marks in _KNOWN if marks.opening in template or marks.closing in template), None)


def split_thought(start: str, text: str) -> tuple[str, str]:
    """The thought and the reply, for a model that thinks although its template has no marks.

    `start` is the end of the prompt or the prefill, which may have opened the thought.
    """
    for marks in _KNOWN:
        opened = marks.is_opened_by(start) or marks.is_unfinished(start)
        thought, reply = marks.split(text, opened)
        if thought:
            return marks.opening * opened + thought, reply
    return "", text
