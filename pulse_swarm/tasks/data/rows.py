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
from pulse_swarm.tasks.data import columns, programs
from pulse_swarm.tasks.data.cells import (
    Options,
    as_messages,
    as_options,
    as_part,
    as_text,
    is_blank,
    is_conversation,
    lettered,
)
from pulse_swarm.tasks.data.columns import ColumnLayout, find, find_all, no_column
from pulse_swarm.tasks.data.numbers import looks_numeric
from pulse_swarm.tasks.data.rendered import unwrapped
from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.data.tables import BadRow, Row
from pulse_swarm.tasks.rewards import code
from pulse_swarm.tasks.rewards.checks import BUILT_IN, COMPARING
from pulse_swarm.tasks.rewards.stated import last_match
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
    """Of a programming task, the data's own solution."""
    decimal: str | None
    """The answer's decimal mark: empty for the usual one, and None if it could be either."""
    options: Options | None
    columns: dict[str, Any] | None
    prefill: str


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
        self,
        settings: DataSettings,
        fits: Callable[[Example], bool],
        rewards: Sequence[Reward],
        all_columns: bool = False,
    ) -> None:
        self._settings, self._fits = settings, fits
        comparing = [reward.name for reward in rewards if reward.name in COMPARING]
        self._needs_answer = bool(comparing or not rewards)
        # Other columns travel only if a reward or an environment can see them.
        self._needs_columns = all_columns or any(r.name == "gym" or r.name not in BUILT_IN for r in rewards)
        self._by_letter = not rewards or comparing[:1] in (["choice"], ["exact"])  # others take it as it is
        self.is_code = (
            any(reward.name == "code" for reward in rewards) if rewards else bool(settings.tests) or None
        )
        """Whether the rows are programming tasks. If the settings do not say, the first row decides."""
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
                    if self.is_code is None:
                        self.is_code = not self._settings.answer and programs.has_tests(cells)
                    yield self._code_draft(row, cells) if self.is_code else self._draft(row, cells)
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
        if layout.unused and not (layout.options or settings.prompt or settings.template):
            layout = _with_listed_answers(cells, layout)
        options, self.prompt_column = _options(cells, layout), layout.prompt or ""
        messages, prefill = self._question(cells, layout, options), settings.prefill
        if settings.chat and len(messages) == 1 and (turns := unwrapped(messages[0]["content"])):
            messages, prefill = turns[0] or [{"role": "user", "content": ""}], prefill or turns[1]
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
        others = self._other_columns(row, layout)
        text = self._encoded(messages, answer, prefill)
        return Draft(row.place, text, answer, decimal, (self._by_letter and options) or None, others, prefill)

    def _code_draft(self, row: Row, cells: dict[str, Any]) -> Draft:
        settings = self._settings
        if settings.tests:
            self._cell(cells, settings.tests, "tests")
        elif not programs.has_tests(cells):
            raise no_column(cells, "tests", "")
        hidden = (
            [] if settings.prompt or settings.template else programs.hidden_columns(cells, settings.tests)
        )
        shown = {name: cell for name, cell in cells.items() if name not in hidden}
        if not columns.has_prompt(shown, settings) and (
            name := find(shown, ("text", "description", "content"))
        ):
            shown["prompt"] = shown.pop(name)
        layout = self._layout(tuple(shown))
        messages = self._question(cells | shown, layout, {})
        if messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
            raise BadRow("the prompt is empty, or ends in a reply; correct or remove the row")
        problem = programs.read_problem(cells, messages[-1]["content"], settings.tests, settings.chat)
        messages[-1]["content"] = problem.question
        self._complete(messages, shown, layout, {})
        self.account.unused |= dict.fromkeys(
            {*layout.unused} - {*programs.hidden_columns(cells, settings.tests)}
        )
        problem.tests.fuel = settings.fuel * 10**9
        others = (self._other_columns(row, layout) or {}) | {
            code.COLUMN: problem.tests.model_dump(exclude_defaults=True)
        }
        text = self._encoded(messages, "", settings.prefill)
        return Draft(row.place, text, problem.solution, "", None, others, settings.prefill)

    def _other_columns(self, row: Row, layout: ColumnLayout) -> dict[str, Any] | None:
        if not self._needs_columns:
            return None
        return {
            n: cell for n, cell in row.cells.items() if n and (self._settings.template or n != layout.prompt)
        }

    def _encoded(self, messages: list[Message], answer: str, prefill: str) -> str:
        if self._fits(Example(messages, answer, prefill, {}, self._settings.chat)):
            return json.dumps(messages)
        self.account.left_out[TOO_LONG] += 1
        return ""

    def _question(self, cells: dict[str, Any], layout: ColumnLayout, options: Options) -> list[Message]:
        """In a template, a column of messages stands for its last question, and keeps its other turns."""
        settings, filled, before, after = self._settings, list[str](), list[Message](), list[Message]()

        def fill(match: re.Match[str]) -> str:
            if match[1]:
                return match[1]
            cell = self._cell(cells, match[2], "template")
            if is_conversation(cell):
                before[:] = as_messages(cell, settings.chat)
                after[:] = [before.pop()] if len(before) > 1 and before[-1]["role"] == "assistant" else []
                cell = before.pop()["content"]
            filled.append(
                lettered(options) if options and cell is cells[layout.options[0]] else as_part(cell)
            )
            return filled[-1]

        if settings.template:
            text = columns.PLACEHOLDER.sub(fill, settings.template)
            return [*before, *as_messages(text if any(filled) else "", settings.chat), *after]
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
            other = next(
                (name for name in find_all(cells, columns.ANSWERS) if not is_blank(cells[name])), None
            )
            remedy = f'set data.answer = "{other}"' if other else "name another column with data.answer"
            raise BadRow(
                f"{layout.answer or 'the reply'!r} is empty; fill it in, remove the row, or {remedy}"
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


def _with_listed_answers(cells: dict[str, Any], layout: ColumnLayout) -> ColumnLayout:
    """A column `answers` lists the options if the answer is a place or a letter, and else other right answers."""
    name = find(layout.unused, ["answers"])
    if not name or not layout.answer or not (options := as_options(cells[name])):
        return layout
    answer = _key(cells[layout.answer])
    is_alias = columns.plain(layout.answer) not in ("label", "correct") and answer in options.values()
    if is_alias or not re.fullmatch(r"\d\d?|[A-Za-z]", answer):
        return layout
    return layout._replace(options=[name], unused=[other for other in layout.unused if other != name])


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
