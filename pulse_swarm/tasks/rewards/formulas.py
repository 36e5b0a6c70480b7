"""Comparing formulas. math-verify parses and compares them, once the stated answer has been found.

Left to find it by itself, math-verify joins a corrected box to the wrong one before it, takes any number
after the word "answer", and falls back on a part of a formula that it cannot parse.
"""

import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify  # type: ignore[import-untyped]

from pulse_swarm.tasks.rewards import notation
from pulse_swarm.tasks.rewards.stated import Statement, is_conclusion, last_boxes, statements

_SCIENTIFIC = r"\d+(?:\.\d+)?[eE][-+]?\d\d?(?![\da-zA-Z])"
# 2e-1 may as well hold Euler's number, so it is read both ways.
_SURELY_SCIENTIFIC = rf"(?![2-9]e[-+]\d(?!\d)){_SCIENTIFIC}"
_MATH = re.compile(r"(?<!\\)\$+([^$]+)\$+(?!\d)|\\[(\[](.+?)\\[)\]]", re.DOTALL)
_REASONING = r"(?i)\b(?:so|since|then|thus|hence|therefore|because|if|is|get|gives|not)\b|\.\s"


def states_formula(reply: str, answer: str, picked: bool) -> bool:
    """`picked` says that a pattern has already taken the answer out of the reply."""
    # The data's answer may be a whole solution, whose boxes are all parts of it.
    boxed = dict.fromkeys(box.content for box in notation.boxes(answer))
    is_bare = bool(boxed) or not _MATH.search(answer)
    expected = _read(Statement(", ".join(boxed) or answer, "marked" if is_bare else "whole"))
    found = _stated(reply, picked)
    parts = len(expected[0].args) if expected and type(expected[0]).__name__ in ("FiniteSet", "Tuple") else 0
    given = [box.content for box in notation.boxes(reply)]
    if 1 < parts <= len(given) and "," not in last_boxes(reply):  # a box for each part, with words between
        found = _parse(", ".join(given[-parts:]), bare=True)
    return bool(verify(expected, found, float_rounding=_decimals(expected), timeout_seconds=None))


def _stated(reply: str, picked: bool) -> list[Any]:
    for statement in statements(reply):
        if picked and statement.kind == "whole" and not _MATH.search(reply):
            statement = Statement(statement.text, "marked")
        if (statement.kind != "phrase" or is_conclusion(statement)) and (found := _read(statement)):
            return found
    return []


def _read(statement: Statement) -> list[Any]:
    text = re.sub(r"(?<![\w)])\*\*(.+?)\*\*(?![\w(])", r"\1", statement.clause).strip().removesuffix(".")
    formulas, between = [one or other for one, other in _MATH.findall(text)], _MATH.sub(" ", text)
    is_list = re.search(r"[,;]|\b(?:and|or)\b", between) and not re.search(_REASONING, between)
    if len(formulas) > 1 and is_list and len(between.split()) <= 4 * len(formulas):
        return _parse(", ".join(formulas), bare=True)  # the parts of one answer, as in "$3$ wide, $8$ long"
    if len(formulas) == 1 and not between.strip():
        return _parse(formulas[0], bare=True)
    if not formulas and not notation.is_prose(text) and "\n" not in text:
        return _parse(text, bare=True)
    number = None if statement.kind == "whole" else notation.only_number(text)
    with_unit = [] if number is None else _parse(str(number), bare=True)  # as in "6 eggs"
    if statement.kind == "marked":
        return _parse(text, bare=True) + with_unit
    if not formulas and re.search(r"\d or \W?\d[^a-zA-Z]*\Z", text):
        return [text]  # several guesses, which equal nothing
    return with_unit + _parse(re.sub("(?i)answer", "", text), bare=False)


def _parse(text: str, bare: bool) -> list[Any]:
    """A bare text is one formula. In any other, the last formula or number counts."""
    text = re.sub(r"(?<=\d) (?=\d{3}(?!\d))", "", notation.plain_fractions(text))
    text = re.sub(r"(?:\\?sqrt|√)\s*(?:\(([^()]*)\)|(?<=√)([\d.]+|[a-z]))", r"\\sqrt{\1\2}", text)
    spellings = (
        re.sub(rf"(?<![\da-zA-Z.]){pattern}", lambda number: f"{Decimal(number[0]):f}", text)
        for pattern in (_SURELY_SCIENTIFIC, _SCIENTIFIC)
    )
    options = {"extraction_config": [LatexExtractionConfig()]} if bare else {}
    return [
        found
        for spelt in dict.fromkeys(spellings)
        for found in parse(
            f"\\boxed{{{spelt}}}" if bare else spelt,
            extraction_mode="first_match",
            parsing_timeout=None,
            **options,
        )
    ]


def _decimals(expected: list[Any]) -> int:
    """math-verify compares six decimals, by which all tiny numbers are equal. This keeps four digits."""
    with suppress(Exception):  # most formulas have no value
        value = abs(float(expected[0]))
        return max(6, 3 - math.floor(math.log10(value))) if value else 15
    return 6
