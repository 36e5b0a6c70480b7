"""What one cell holds: text, chat messages, or the options of a question."""

import ast
import json
import math
import re
import unicodedata
from contextlib import suppress
from string import ascii_uppercase as LETTERS
from typing import Any

from pulse_swarm.tasks.data.columns import plain
from pulse_swarm.tasks.data.tables import BadRow
from pulse_swarm.tasks.task import Message

Options = dict[str, str]
"""The texts of a multiple-choice question's options, by the labels that the data gives them."""

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "human": "user", "gpt": "assistant"}


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or cell != cell or cell == []


def as_text(cell: Any, what: str) -> str:
    if is_blank(cell):
        return ""
    if isinstance(cell, list) and all(item == cell[0] for item in cell):
        return as_text(cell[0], what)
    if isinstance(cell, list | dict | bytes):
        field = f'; if one field is the whole answer, name it as in data.{what} = "column.field"'
        remedy = "only a custom reward can check a reply against it" if what == "answer" else "make it one"
        field = field if isinstance(cell, dict) else ""
        raise BadRow(f"the {what} {repr(cell)[:60]} is not text or a number; {remedy}{field}")
    if isinstance(cell, float) and math.isfinite(cell) and cell.is_integer():
        return str(int(cell))
    text = json.dumps(cell) if isinstance(cell, bool) else str(cell).replace("\r\n", "\n")
    if re.search("[\ud800-\udfff]", text):
        raise BadRow(f"the {what} holds half of a character; correct or remove the row")
    return unicodedata.normalize("NFC", text)  # macOS may store an accent apart, which gives other tokens


def as_part(cell: Any) -> str:
    """Write a cell as part of a prompt: a list gets a line for each item, and an object becomes JSON."""
    if isinstance(cell, list):
        return "\n".join(map(as_part, cell))
    if isinstance(cell, dict):
        cell = json.dumps(cell, ensure_ascii=False, default=lambda value: as_text(value, "prompt"))
    return as_text(cell, "prompt").strip()


def parsed(text: str) -> Any:
    """Parse a list in a CSV cell: as JSON, as pandas writes it (Python), or as NumPy does (no commas)."""
    if re.fullmatch(rf"\s*\[(\s*({_QUOTED}))+\s*\]\s*", text):
        text = f"[{','.join(re.findall(_QUOTED, text))}]"
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return parse(text.strip())
    return None


def is_conversation(cell: Any) -> bool:
    """Whether it is a list of messages, or such a list written as text."""
    start = str(cell[:1]) if isinstance(cell, list) else cell if isinstance(cell, str) else ""
    return re.match(r"\s*\[\s*\{\s*[\"'](role|content|from)[\"']", start) is not None


def as_messages(cell: Any, chat: bool) -> list[Message]:
    if isinstance(cell, str) and is_conversation(cell):
        cell = parsed(cell)
        if not isinstance(cell, list):
            raise BadRow("the messages are not valid JSON; correct or remove the row")
    if not isinstance(cell, list) or not cell:
        text = as_text(cell, "prompt")
        return [{"role": "user", "content": text.strip() if chat else text}]
    return list(map(_message, cell))


def _message(message: Any) -> Message:
    fields = {plain(key): value for key, value in message.items()} if isinstance(message, dict) else {}
    role = _ROLES.get(str(fields.get("role", fields.get("from"))).strip().lower())
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in content):
        content = "".join(str(part.get("text")) for part in content)
    if role is None or content is None or fields.get("tool_calls"):
        raise BadRow(
            f"{repr(message)[:60]} is not a message; "
            "give each a role (system, user or assistant) and a content of text, or remove the row"
        )
    return {"role": role, "content": as_text(content, "message").strip()}


def as_options(cell: Any) -> Options:
    """Read a cell's list of options. The result is empty if it has none, or has them all in one text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = parsed(cell)
    with suppress(KeyError, TypeError, ValueError):
        if isinstance(cell, list) and isinstance(cell[0] if cell else None, dict):
            cell = {option["label"]: option["text"] for option in cell}
        elif isinstance(cell, dict) and "text" in cell:
            cell = dict(zip(cell["label"], cell["text"], strict=True))
    if not isinstance(cell, list | dict) or not 2 <= len(cell) <= len(LETTERS):
        return {}
    if isinstance(cell, dict):
        return {str(label): as_part(text) for label, text in cell.items() if not is_blank(text)}
    options = dict(zip(LETTERS, map(as_part, cell), strict=False))
    bare = {letter: re.sub(rf"^\(?{letter}[.):]\s*", "", text) for letter, text in options.items()}
    return bare if all(bare[letter] != text for letter, text in options.items()) else options


def lettered(options: Options) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, options.values(), strict=False))
