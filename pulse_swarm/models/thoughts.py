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
)


def marks_in(template: str) -> ThoughtMarks | None:
    """To a model whose template has no such marks they are ordinary text, which a reward may ask for."""
    return next((marks for marks in _KNOWN if marks.opening in template or marks.closing in template), None)
