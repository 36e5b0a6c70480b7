"""Prompts that someone has already put through a chat template, turned back into messages.

The model's own template then wraps them once, even if the data was made for another model.
"""

import re

from pulse_swarm.tasks.task import Message

_BAR = r"[|\N{FULLWIDTH VERTICAL LINE}]"
_START = re.compile(rf"<s>|<bos>|<{_BAR}begin.of.(?:text|sentence){_BAR}>")
_ROLE = r"(?i:system|user|assistant|model)"
_HEADER = re.compile(
    rf"((?:<\|im_start\|>|<start_of_turn>|<\|turn>){_ROLE}|<\|start_header_id\|>{_ROLE}<\|end_header_id\|>"
    rf"|<{_BAR}{_ROLE}{_BAR}>|\[/?INST\])"
)
_END = re.compile(
    rf"(?:\s*(?:<{_BAR}(?:im_end|eot_id|end(?:.?of.?\w+)?){_BAR}>|<end_of_turn>|<turn\|>|</?s>))+\s*\Z"
)
_ROLES = {"[INST]": "user", "[/INST]": "assistant", "model": "assistant"}


def unwrapped(text: str) -> tuple[list[Message], str] | None:
    """The messages and the start of an unfinished reply, or None if the text does not begin with chat marks."""
    start = _START.match(text)
    before, *parts = _HEADER.split(text[start.end() :] if start else text)
    if not parts or (before.strip() and not start):
        return None
    messages = [{"role": "system", "content": before.strip()}] if before.strip() else []
    for header, content in zip(parts[::2], parts[1::2], strict=True):
        role = named[0].lower() if (named := re.search(_ROLE, header)) else header
        messages.append({"role": _ROLES.get(role, role), "content": _END.sub("", content).strip()})
    if messages[-1]["role"] == "assistant" and not _END.search(parts[-1]):
        return messages[:-1], parts[-1].lstrip()
    return messages, ""
