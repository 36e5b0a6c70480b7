"""From a row of cells to an example."""

import ast
import difflib
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

from pulse_swarm.errors import PulseError
from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.data.tables import Row
from pulse_swarm.tasks.rewards.checks import last_match
from pulse_swarm.tasks.task import Example, Message

PROMPTS = ("prompt", "question", "problem", "messages", "query", "instruction", "input")
ANSWERS = ("answer", "solution", "target", "ground_truth", "label", "output")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _find(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first of `wanted` that is there, whatever its letter case and spacing."""
    spellings = {_plain(name): name for name in names} | {name: name for name in names}
    return next(filter(None, (spellings.get(name) or spellings.get(_plain(name)) for name in wanted)), None)


def _prompt_column(names: Iterable[str], settings: DataSettings) -> str | None:
    return _find(names, [settings.prompt] if settings.prompt else PROMPTS)


def _answer_column(names: Iterable[str], settings: DataSettings) -> str | None:
    return _find(names, [settings.answer] if settings.answer else ANSWERS)


def has_prompt(names: Iterable[str], settings: DataSettings) -> bool:
    return _prompt_column(names, settings) is not None


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or cell != cell


def to_example(row: Row, settings: DataSettings) -> Example:
    """The answer is empty if the row has none."""
    cells = _flattened(row.cells)
    prompt = _prompt_column(cells, settings)
    if not prompt:
        raise _no_column(row, cells, "prompt", settings.prompt)
    answer_column = _answer_column(cells, settings)
    if settings.answer and not answer_column:
        raise _no_column(row, cells, "answer", settings.answer)
    cell, given = cells[prompt], _find(cells, ["input"])
    if not settings.prompt and _plain(prompt) == "instruction" and given and not is_blank(cells[given]):
        cell = f"{_text(row, cell, 'prompt').strip()}\n\n{_text(row, cells[given], 'input')}"  # as in Alpaca
    messages = _messages(row, cell, settings.chat)
    reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
    if not messages or not messages[-1]["content"].strip():
        raise PulseError(f"{row.place}: {prompt!r} is empty; fill it in, or remove the row")
    if settings.instruction:
        messages[-1]["content"] += f"\n\n{settings.instruction}"
    if settings.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": settings.system})
    if not settings.chat and len(messages) > 1:
        raise PulseError(
            f"{row.place}: several messages need a chat template; remove data.chat or data.system"
        )
    answer = _text(row, cells[answer_column] if answer_column else reply, "answer").strip()
    if settings.answer_pattern:
        picked = last_match(settings.answer_pattern, answer)
        if picked is None:
            raise PulseError(f"{row.place}: data.answer_pattern is not in {answer[-60:]!r}; correct either")
        answer = picked.strip()
    others = {name: cell for name, cell in row.cells.items() if name and name != prompt}
    return Example(messages, answer, settings.prefill, others, settings.chat)


def has_number(row: Row, settings: DataSettings) -> bool:
    """Whether the answer was stored as a number, to which no decimal mark applies."""
    cells = _flattened(row.cells)
    cell = cells.get(_answer_column(cells, settings) or "")
    return isinstance(cell[0] if isinstance(cell, list) and cell else cell, Number)


def missing_answer(row: Row, settings: DataSettings) -> PulseError:
    """Why a row has no answer, for a reward that needs one."""
    if column := _answer_column(_flattened(row.cells), settings):
        return PulseError(f"{row.place}: {column!r} is empty; fill it in, or remove the row")
    return _no_column(row, row.cells, "answer", "")


def _flattened(cells: Mapping[str, Any]) -> dict[str, Any]:
    """With the fields of a nested object also as `column.field`."""
    nested = {name: cell for name, cell in cells.items() if isinstance(cell, dict)}
    return {f"{name}.{key}": value for name, cell in nested.items() for key, value in cell.items()} | {
        **cells
    }


def _no_column(row: Row, names: Iterable[str], key: str, given: str) -> PulseError:
    if close := difflib.get_close_matches(given, list(names), 1):
        return PulseError(f"{row.place}: there is no column {given!r}; did you mean {close[0]!r}?")
    listed = ", ".join(repr(name[:40]) for name in list(names)[:12])
    return PulseError(
        f"{row.place}: no {repr(given) if given else key} column among {listed}; "
        f"add one, or name it with data.{key}"
    )


def _text(row: Row, cell: Any, what: str) -> str:
    if is_blank(cell):
        return ""
    if isinstance(cell, list) and len(cell) == 1:
        return _text(row, cell[0], what)
    if isinstance(cell, list | dict | bytes):
        raise PulseError(f"{row.place}: the {what} {repr(cell)[:60]} is not text or a number; make it one")
    if isinstance(cell, float) and math.isfinite(cell) and cell.is_integer():
        return str(int(cell))
    text = json.dumps(cell) if isinstance(cell, bool) else str(cell).replace("\r\n", "\n")
    if re.search("[\ud800-\udfff]", text):
        raise PulseError(f"{row.place}: the {what} holds half of a character; correct or remove the row")
    return text


def _messages(row: Row, cell: Any, chat: bool) -> list[Message]:
    if isinstance(cell, str) and re.match(r"\s*\[\s*\{\s*[\"'](role|content)[\"']", cell):
        # A CSV cell holds messages as JSON, or from pandas as Python.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError):
                return _messages(row, list(parse(cell.strip())), chat)
        raise PulseError(f"{row.place}: the messages are not valid JSON; correct or remove the row")
    if not isinstance(cell, list) or not cell:
        text = _text(row, None if cell == [] else cell, "prompt")
        return [{"role": "user", "content": text.strip() if chat else text}]
    messages = []
    for message in cell:
        fields = {_plain(key): value for key, value in message.items()} if isinstance(message, dict) else {}
        role, content = str(fields.get("role")).strip().lower(), fields.get("content")
        if isinstance(content, list) and all(
            isinstance(p, dict) and p.get("type") == "text" for p in content
        ):
            content = "".join(str(part.get("text")) for part in content)
        if role not in ("system", "user", "assistant") or content is None:
            raise PulseError(
                f"{row.place}: {repr(message)[:60]} is not a message; "
                "give each a role (system, user or assistant) and a content"
            )
        messages.append({"role": role, "content": _text(row, content, "message").strip()})
    return messages
