"""Which of a row's columns is the prompt, which the answer, and which others the question needs."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.data.tables import BadRow

PROMPTS = (
    "prompt", "question.stem", "question", "problem", "messages", "query", "instruction", "input",
    "conversations", "conversation",
)  # fmt: skip
ANSWERS = (
    "answer.value", "answer.text", "answer", "final_answer", "expected_answer", "correct_answer", "answerkey",
    "reward_model.ground_truth", "solution", "target", "ground_truth", "label", "output", "answers.text",
    "answers", "correct", "completion", "response",
)  # fmt: skip
CONTEXTS = ("context", "passage", "body", "story", "article", "paragraph", "document", "table", "premise")
OPTIONS = ("choices", "options", "endings", "question.choices", "answer_choices", "candidates")
# What the question needs, but has no one way to be written in a prompt.
UNJOINABLE = ("tools", "functions", "starter_code", "hypothesis", "image", "images", "audio", "video")
PLACEHOLDER = re.compile(r"\{(\{\w[\w .-]*\})\}|\{([^\W\d][\w .-]*)\}")
"""`{column}`, or `{{word}}` for a word in braces. Other braces, as in `\\boxed{}`, are text."""


class ColumnLayout(NamedTuple):
    prompt: str | None
    answer: str | None
    system: str | None
    contexts: list[str]
    input: str | None
    options: list[str]
    """One column that lists them, or a column for each."""
    unused: list[str]


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_all(names: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """The columns among `names` that `wanted` asks for, in its order, ignoring letter case and spacing."""
    spellings = {plain(name): name for name in names} | {name: name for name in names}
    return list(filter(None, (spellings.get(name) or spellings.get(plain(name)) for name in wanted)))


def find(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    return next(iter(find_all(names, wanted)), None)


def template_columns(template: str) -> list[str]:
    return [match[2] for match in PLACEHOLDER.finditer(template) if match[2]]


def _prompt_names(settings: DataSettings) -> Sequence[str]:
    return template_columns(settings.template) or ([settings.prompt] if settings.prompt else PROMPTS)


def has_prompt(names: Iterable[str], settings: DataSettings) -> bool:
    return find(names, _prompt_names(settings)) is not None


def layout_of(names: Sequence[str], settings: DataSettings) -> ColumnLayout:
    """Decide what each column is for. Others join the prompt only if the settings do not say what it is."""
    asked = find_all(names, _prompt_names(settings))
    # A column that picks the rows holds one value, and so is not their answer.
    free = [name for name in names if name not in find_all([name], settings.keep)]
    answer = find(names, [settings.answer]) if settings.answer else find(free, ANSWERS)
    if settings.template or settings.prompt:
        rest, options = [], find_all(asked, OPTIONS)[:1]
    else:
        asked = asked[:1]
        rest = [name for name in names if name not in (*asked, answer)]
        options = find_all(rest, OPTIONS)[:1] or _option_columns(rest)
    system, given = find(rest, ["system", "system_prompt"]), find(rest, ["input"])
    contexts = find_all(rest, CONTEXTS)
    used = [*asked, answer, system, *contexts, given, *options, *find_all(names, settings.keep)]
    roots = {name.split(".")[0] for name in used if name}
    opened = {name.rpartition(".")[0] for name in asked if "." in name}  # whose other fields may matter
    others = [name for name in names if name and name not in used]
    unused = [n for n in others if n.rpartition(".")[0] in opened or not _is_part(n, names, roots)]
    return ColumnLayout(next(iter(asked), None), answer, system, contexts, given, options, unused)


def _is_part(name: str, names: Sequence[str], roots: set[str]) -> bool:
    """Whether it is a field of another column, or a column of which a field is used."""
    return name in roots or ("." in name and name.split(".")[0] in names)


def _option_columns(names: Sequence[str]) -> list[str]:
    for prefix in ("option_", "option", "choice_", "choice", "answer_", "answer", "op", ""):
        # Numbered answers are more often several right ones.
        for marks in ("abcdefghij", "0123456789", "123456789")[: 1 if "answer" in prefix else 3]:
            found = find_all(names, [prefix + mark for mark in marks])
            in_turn = [plain(name) for name in found] == [prefix + mark for mark in marks[: len(found)]]
            # Two columns called a and b are more often a sum's terms.
            if in_turn and (len(found) >= 3 or (len(found) == 2 and (prefix or found == ["A", "B"]))):
                return found
    return []


def flattened(cells: Mapping[str, Any], depth: int = 3) -> dict[str, Any]:
    """Add each field of a nested object as a column of its own, called `column.field`."""
    nested = {
        f"{name}.{key}": value
        for name, cell in cells.items()
        if depth and isinstance(cell, dict)
        for key, value in flattened(cell, depth - 1).items()
    }
    return {**cells} | {name: cell for name, cell in nested.items() if name not in cells}


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:12])


def no_column(names: Iterable[str], key: str, given: str) -> BadRow:
    if close := difflib.get_close_matches(given, list(names), 1):
        return BadRow(f"there is no column {given!r}; did you mean {close[0]!r}?")
    remedy = f"add one, or name it with data.{key}"
    if key == "prompt":
        remedy += ", or write a question around one with data.template"
    if key == "template":
        remedy = f"correct data.template, or write {{{{{given}}}}} for a word in braces"
    return BadRow(f"no {repr(given) if given else key} column among {listed(names)}; {remedy}")
