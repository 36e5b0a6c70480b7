"""What the rows' answers are, taken together: options, worked solutions, numbers, formulas or text."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_uppercase as LETTERS

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.data.cells import Options
from pulse_swarm.tasks.data.numbers import looks_numeric, plain_number
from pulse_swarm.tasks.data.rows import Draft
from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.data.tables import BadRow
from pulse_swarm.tasks.rewards.notation import last_box
from pulse_swarm.tasks.rewards.stated import last_match, options_in

LONGEST_EXACT_WORDS = 12
_LATEX = re.compile(
    r"\\(?:[dt]?frac|sqrt|boxed|pi|text|math[a-z]+|left|infty|cdot|times|circ|begin|pm|log|ln|sin|cos)(?![a-z])"
    r"|[\w)}]\^[\w{(\\-]|^\$[^$]+\$$"
)
_NO_ANSWER = re.compile(r"#?n/a|nan|null|tbd|[-?\N{EN DASH}\N{EM DASH}]+|#[a-z/0]+[!?]", re.IGNORECASE)


# How a worked solution marks its final answer.
_ENDINGS: dict[str, Callable[[str], str | None]] = {
    "####": partial(last_match, r"####[ \t]*([^\n#]+)$"),
    r"\boxed{}": last_box,
    "<answer>": partial(last_match, r"(?i)<answer>\s*([^<]+?)\s*</answer>$"),
    "The answer is": partial(
        last_match, r"(?i)(?:the (?:final )?answer is:?|\banswer:)\s*([^\n]{1,80}?)\.?$"
    ),
}


# The ways in which an answer may name an option. Each lists the names of a row's options, in order.
_NAMINGS: dict[str, Callable[[Options], list[str]]] = {
    "labels": lambda options: [label.upper() for label in options],
    "texts": lambda options: list(options.values()),
    "places counted from 0": lambda options: [str(place) for place in range(len(options))],
    "places counted from 1": lambda options: [str(place + 1) for place in range(len(options))],
}


def _place(draft: Draft, naming: str) -> int | None:
    names = _NAMINGS[naming](draft.options or {})
    answer = draft.answer.strip("().").upper() if naming == "labels" else draft.answer
    if naming == "labels" and (labelled := re.match(r"\(?([A-Z])[.):] ", draft.answer)):  # as in "B) blue"
        answer = (
            labelled[1]
            if draft.answer[labelled.end() :] == (draft.options or {}).get(labelled[1])
            else answer
        )
    return names.index(answer) if answer in names else None


def find_options_in_prompts(parts: Sequence[list[Draft]]) -> None:
    """If most prompts list options and their answers name one, give each draft the options in its prompt."""

    def with_options(draft: Draft) -> Draft:
        if draft.options or not draft.messages:
            return draft
        return draft._replace(options=options_in(json.loads(draft.messages)[-1]["content"]) or None)

    sample = [with_options(d) for d in parts[0][:: len(parts[0]) // 200 + 1] if d.messages and not d.options]
    if 2 * sum(_place(d, "labels") is not None or _place(d, "texts") is not None for d in sample) > len(
        sample
    ):
        for drafts in parts:
            drafts[:] = map(with_options, drafts)


class Answers:
    def __init__(self, drafts: Sequence[Draft], settings: DataSettings, first: Reward | None) -> None:
        """`first` is the first reward that compares with the answer. With none, one is chosen."""
        given = [draft.answer for draft in drafts]
        self._naming = _naming([draft for draft in drafts if draft.options], bool(settings.labels))
        self.ending = None if self._naming or settings.answer_pattern or settings.labels else _ending(given)
        self.reward = first or self._suitable_reward(drafts)
        # The math reward finds the answer in a whole solution by itself, if less surely.
        self._takes_whole = first is not None and first.name == "math" and not settings.skip_bad_rows
        if self.reward.name in ("exact", "text") and not self.reward.pattern and all(map(_is_short, given)):
            self.ending = None  # such as "Answer: yes", which is the form that is asked for

    def picked(self, draft: Draft) -> str:
        if self._naming and draft.options:
            place = _place(draft, self._naming)
            if place is None:
                raise BadRow(f"the answer {draft.answer[:60]!r} is none of the options; correct it")
            return LETTERS[place]
        if not self.ending:
            return draft.answer
        if self.reward.name == "math" and draft.answer.count(r"\boxed") > 1:
            return draft.answer  # math-verify knows when several boxes make one answer
        if answer := _ENDINGS[self.ending](draft.answer):
            return answer
        if not _is_short(draft.answer) and not self._takes_whole:
            raise BadRow(f"the solution has no final answer after {self.ending}, as the others do; add one")
        return draft.answer

    def final(self, draft: Draft, names: set[str]) -> str:
        """The answer as it goes into the task file, given the names of the run's rewards."""
        answer = self.picked(draft)
        if "numeric" in names:
            return plain_number(answer, draft.decimal)
        if "choice" in names:
            if draft.messages and not re.fullmatch(r"\(?[A-Za-z][.)]?", answer):
                raise BadRow(
                    f"the answer {answer[:60]!r} is no option's letter; correct it, or choose another reward"
                )
            return answer.strip("().").upper()
        if "math" in names and _NO_ANSWER.fullmatch(answer):
            raise BadRow(f"{answer!r} stands for no answer; fill it in, or remove the row")
        return answer

    def _suitable_reward(self, drafts: Sequence[Draft]) -> Reward:
        if self._naming:
            return Reward(name="choice")
        pick = _ENDINGS[self.ending] if self.ending else str
        answers = [pick(draft.answer) or draft.answer for draft in drafts]
        answers = [answer for answer in answers if not _NO_ANSWER.fullmatch(answer)] or answers
        numbers = sum(map(looks_numeric, answers))
        formulas = sum(_LATEX.search(answer) is not None for answer in answers)
        if self.ending == r"\boxed{}" or (formulas and 2 * (formulas + numbers) >= len(answers)):
            return Reward(name="math")
        # A few odd cells among numbers are mistakes to report, and no reason to score all rows as text.
        odd = len(answers) - numbers
        if odd < numbers and odd <= max(1, len(answers) // 10):
            return Reward(name="numeric")
        long = sum(_words(answer) > LONGEST_EXACT_WORDS for answer in answers)
        if 2 * max(long, len({*filter(_is_worked, answers)})) > len(answers):
            raise PulseError(
                f"{drafts[0].place}: the answers are long texts, which no model would match word for word; "
                "pick the final answer out with data.answer_pattern, or name a reward with --reward"
            )
        return Reward(name="text")


def _words(answer: str) -> int:
    """Chinese and Japanese have no spaces, so there each character counts."""
    return len(re.findall("[\u3040-\u9fff]|[^\\s\u3040-\u9fff]+", answer))


def _is_worked(answer: str) -> bool:
    """A sentence with arithmetic in it."""
    return _words(answer) > 5 and re.search(r"\d\s*=\s*-?\$?\d", answer) is not None


def _is_short(answer: str) -> bool:
    return "\n" not in answer and len(answer.split()) <= 4


def _ending(answers: Sequence[str]) -> str | None:
    sample = answers[:: len(answers) // 1000 + 1]
    counts = {name: sum(bool(pick(answer)) for answer in sample) for name, pick in _ENDINGS.items()}
    best = max(counts, key=counts.__getitem__)
    return best if 2 * counts[best] > len(sample) else None


def _naming(drafts: Sequence[Draft], mapped: bool) -> str | None:
    """How the answers name their options. It is an error if two ways fit equally well and disagree."""
    if not drafts:
        return None
    places = {name: [_place(draft, name) for draft in drafts] for name in _NAMINGS}
    misses = {name: found.count(None) for name, found in places.items()}
    best, *others = (name for name in places if misses[name] == min(misses.values()))
    if 2 * misses[best] > len(drafts):
        if mapped:
            return None
        raise PulseError(
            f"{drafts[0].place}: the answers, such as {drafts[0].answer[:60]!r}, name none of the options; map "
            "them to letters with data.labels, or write the prompt yourself with data.template or data.prompt"
        )
    if rival := next((name for name in others if places[name] != places[best]), None):
        count = max(len(draft.options or ()) for draft in drafts)
        labels = ", ".join(f'{i} = "{letter}"' for i, letter in enumerate(LETTERS[:count]))
        raise PulseError(
            f"{drafts[0].place}: the answers could be the options' {best} or their {rival}; say which letter "
            f"each means, as in data.labels = {{ {labels} }}"
        )
    return best
