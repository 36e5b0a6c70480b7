"""From a row to its prompt and its answer, with an account of every row that is left out."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Number
from typing import Any, NamedTuple

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.data import columns
from pulse_swarm.tasks.data.cells import (
    Options,
    as_messages,
    as_options,
    as_part,
    as_text,
    is_blank,
    lettered,
)
from pulse_swarm.tasks.data.columns import ColumnLayout, find, no_column
from pulse_swarm.tasks.data.numbers import looks_numeric
from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.data.tables import BadRow, Row
from pulse_swarm.tasks.rewards.checks import BUILT_IN, COMPARING, last_match
from pulse_swarm.tasks.task import Example, Message

ASK_FOR_A_LETTER = "Answer with the letter of the right option."
TOO_LONG = "prompts that are too long"
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|(sum|average|mean):?", re.IGNORECASE)
_HOPELESS_ROWS = 1000


class Draft(NamedTuple):
    """A row whose prompt is finished. How to read its answer is decided later, from all the rows together."""

    place: str
    messages: str
    """As JSON, which takes a fraction of the memory. Empty if the prompt is too long."""
    answer: str
    decimal: str | None
    """The answer's decimal mark: empty for the usual one, and None if it could be either."""
    options: Options | None
    columns: dict[str, Any] | None


@dataclass
class ReadReport:
    rows: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    """How many rows were left out for each reason. A reason completes the sentence "Left out 7 ..."."""
    bad: list[tuple[str, str]] = field(default_factory=list)
    """The place of each bad row, and what is wrong with it."""
    unused: dict[str, None] = field(default_factory=dict)
    """Columns that hold something which the model does not see."""


class RowReader:
    def __init__(
        self, settings: DataSettings, fits: Callable[[Example], bool], rewards: Sequence[Reward]
    ) -> None:
        self._settings, self._fits = settings, fits
        comparing = [reward.name for reward in rewards if reward.name in COMPARING]
        self._needs_answer = bool(comparing or not rewards)
        # Other columns travel only if a reward can see them.
        self._needs_columns = any(reward.name == "gym" or reward.name not in BUILT_IN for reward in rewards)
        self._by_letter = not rewards or comparing[:1] == ["exact"]  # any other wants the answer as it is
        self._layout = lru_cache(256)(lambda names: columns.layout_of(names, settings))
        self._column = lru_cache(256)(lambda names, name: find(names, [name]))
        self._wanted = {
            name: {_key(value) for value in (values if isinstance(values, list) else [values])}
            for name, values in settings.keep.items()
        }
        self._found: set[tuple[str, str]] = set()
        self._labels = {_key(label): answer for label, answer in settings.labels.items()}
        self.account, self.prompt_column = ReadReport(), ""

    def drafts(self, rows: Iterable[Row]) -> Iterator[Draft]:
        account, good = self.account, 0
        for row in rows:
            if not row.fault and all(map(is_blank, row.cells.values())):
                continue
            account.rows += 1
            try:
                if row.fault:
                    raise BadRow(row.fault)
                if self._is_kept(cells := columns.flattened(row.cells)):
                    yield self._draft(row, cells)
                    good += 1
                else:
                    account.left_out["rows that data.keep does not pick"] += 1
            except BadRow as error:
                account.bad.append((row.place, str(error)))
                if not good and len(account.bad) == _HOPELESS_ROWS and not self._settings.skip_bad_rows:
                    return

    def check_filter(self) -> None:
        for name, values in self._wanted.items():
            if missing := sorted(value for value in values if (name, value) not in self._found):
                raise PulseError(f"no row has {missing[0]!r} as its {name!r}; correct data.keep")

    def _cell(self, cells: dict[str, Any], name: str, key: str) -> Any:
        if column := self._column(tuple(cells), name):
            return cells[column]
        raise no_column(cells, key, name)

    def _is_kept(self, cells: dict[str, Any]) -> bool:
        values = {(name, _key(self._cell(cells, name, "keep"))) for name in self._wanted}
        picked = {(name, value) for name, value in values if value in self._wanted[name]}
        self._found |= picked
        return picked == values

    def _draft(self, row: Row, cells: dict[str, Any]) -> Draft:
        settings, layout = self._settings, self._layout(tuple(cells))
        options, self.prompt_column = _options(cells, layout), layout.prompt or ""
        messages = self._question(cells, layout, options)
        reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if not messages or not messages[-1]["content"].strip():
            raise BadRow(f"{layout.prompt!r} is empty; fill it in, or remove the row")
        self._check_unused(row, cells, layout, reply)
        cell = cells[layout.answer] if layout.answer else reply
        answer = self._answer(cells, layout, cell)
        if _TOTAL.fullmatch(messages[-1]["content"]) and looks_numeric(answer):
            raise BadRow(f"{messages[-1]['content']!r} sums the table up, and is no question; remove the row")
        self._complete(messages, cells, layout, options)
        is_number = isinstance(cell[0] if isinstance(cell, list) and cell else cell, Number)
        decimal = "." if is_number else settings.decimal or (None if row.foreign else "")
        others = None
        if self._needs_columns:
            others = {n: c for n, c in row.cells.items() if n and (settings.template or n != layout.prompt)}
        fits = self._fits(Example(messages, answer, settings.prefill, {}, settings.chat))
        self.account.left_out[TOO_LONG] += not fits
        text = json.dumps(messages) if fits else ""
        return Draft(row.place, text, answer, decimal, (self._by_letter and options) or None, others)

    def _question(self, cells: dict[str, Any], layout: ColumnLayout, options: Options) -> list[Message]:
        settings, filled = self._settings, list[str]()

        def fill(match: re.Match[str]) -> str:
            if match[1]:
                return match[1]
            cell = self._cell(cells, match[2], "template")
            filled.append(
                lettered(options) if options and cell is cells[layout.options[0]] else as_part(cell)
            )
            return filled[-1]

        if settings.template:
            text = columns.PLACEHOLDER.sub(fill, settings.template)
            return as_messages(text if any(filled) else "", settings.chat)
        if not layout.prompt:
            raise no_column(cells, "prompt", settings.prompt)
        return as_messages(cells[layout.prompt], settings.chat)

    def _complete(
        self, messages: list[Message], cells: dict[str, Any], layout: ColumnLayout, options: Options
    ) -> None:
        """Join the question's other columns and the settings' texts to it."""
        settings, question = self._settings, messages[-1]["content"]
        system = as_part(cells[layout.system]) if layout.system else ""
        before = [as_part(cells[name]) for name in layout.contexts] + ([] if settings.chat else [system])
        after = [as_part(cells[layout.input])] if layout.input else []
        if layout.options and not settings.template and not settings.prompt:
            after.append(lettered(options) if options else as_part([cells[name] for name in layout.options]))
        wants_letter = options and self._by_letter and not settings.template
        after.append(settings.instruction or (ASK_FOR_A_LETTER if wants_letter else ""))
        parts = [*(text for text in before if text not in question), question, *after]
        messages[-1]["content"] = "\n\n".join(filter(None, parts))
        system = (system if settings.chat else "") or settings.system
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        if not settings.chat and len(messages) > 1:
            raise BadRow("several messages need a chat template; remove data.chat or data.system")

    def _answer(self, cells: dict[str, Any], layout: ColumnLayout, cell: Any) -> str:
        settings = self._settings
        if not layout.answer and (settings.answer or (self._needs_answer and cell is None)):
            raise no_column(cells, "answer", settings.answer)
        try:
            answer = as_text(cell, "answer").strip()
        except BadRow:
            if self._needs_answer or settings.answer:
                raise
            return ""  # a custom reward finds a list or an object among the columns
        if settings.answer_pattern:
            picked = last_match(settings.answer_pattern, answer)
            if picked is None:
                raise BadRow(f"data.answer_pattern is not in {answer[-60:]!r}; correct either")
            answer = picked.strip()
        if not answer and self._needs_answer:
            raise BadRow(
                f"{layout.answer or 'the reply'!r} is empty; fill it in, remove the row, "
                "or name another column with data.answer"
            )
        if self._labels and _key(answer) not in self._labels:
            raise BadRow(f"data.labels lacks {answer[:60]!r}; add it, or pick other rows with data.keep")
        return self._labels[_key(answer)] if self._labels else answer

    def _check_unused(self, row: Row, cells: dict[str, Any], layout: ColumnLayout, reply: str | None) -> None:
        settings = self._settings
        unused = [name for name in layout.unused if not is_blank(cells[name])]
        if len(self.account.unused) < 100:
            self.account.unused |= dict.fromkeys(unused)
        if settings.prompt or settings.template:
            return
        for name in unused:
            if columns.plain(name) in columns.UNJOINABLE:
                raise PulseError(f"{row.place}: {may_need([name], layout.prompt or '')}")
        if self._needs_answer and not settings.answer and not settings.labels:
            _refuse_preferences(row, cells, layout, unused, reply)


def may_need(names: list[str], prompt: str) -> str:
    template = "\\n\\n".join(f"{{{name}}}" for name in (*names[:6], prompt))
    return (
        f"the question may need {columns.listed(names)}; join text to it with "
        f'data.template = "{template}", or do without by setting data.prompt = "{prompt}"'
    )


def _refuse_preferences(
    row: Row, cells: dict[str, Any], layout: ColumnLayout, unused: list[str], reply: str | None
) -> None:
    names = {columns.plain(name) for name in unused}
    if not layout.answer and {"chosen", "rejected"} <= names:
        remedy = 'if the chosen replies are short answers, set data.answer = "chosen"'
    elif (
        layout.answer
        and columns.plain(layout.answer) in ("label", "correct")
        and (reply is not None or names & {"completion", "response", "output"})
        and _key(cells[layout.answer]) in ("true", "false", "0", "1")
    ):
        good = "true" if _key(cells[layout.answer]).isalpha() else "1"
        remedy = f"if the good replies are short answers, set data.keep = {{ {layout.answer} = {good} }}"
    else:
        return
    raise PulseError(
        f"{row.place}: this is preference data, which rates replies and has no answers; {remedy}"
    )


def _options(cells: dict[str, Any], layout: ColumnLayout) -> Options:
    given = [cells[name] for name in layout.options]
    if len(given) < 2:
        return as_options(given[0]) if given else {}
    while given and is_blank(given[-1]):
        given.pop()
    return as_options(given)


def _key(value: Any) -> str:
    """The text by which data.keep and data.labels compare a cell, so that 1 equals "1", and TRUE true."""
    text = as_part(value)
    return text.lower() if text.lower() in ("true", "false") else text
