"""The built-in rewards, and the child process that computes them for a `Checker`.

Patterns and answers come from a run's owner and completions from a model, so any check may never end.
math-verify's own timeouts are signals, which reach no thread but the main one and interrupt no C code.
"""

import json
import logging
import math
import re
import resource
import signal
import sys
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import cache
from typing import Any

from pulse_swarm.tasks.rewards.notation import final_number, readings

MEMORY_BYTES = 4 << 30
COMPARING = ("exact", "numeric", "math")
"""The rewards that compare a completion with the example's answer."""
_ANSWER_TAGS = r"<answer>(.*?)</answer>"

Check = Callable[[str, str, Any], float]
"""Takes the text, the answer and the example's other columns."""


def last_match(pattern: str, text: str) -> str | None:
    """The first group of the pattern's last match, or all of that match if no group took part in it."""
    matches = list(re.finditer(pattern, text, re.DOTALL))
    return next((g for g in matches[-1].groups() if g is not None), matches[-1][0]) if matches else None


def _exact(_: dict[str, Any]) -> Check:
    def normal(text: str) -> list[str]:
        return unicodedata.normalize("NFC", text).split()

    return lambda text, answer, _: normal(text) == normal(answer)


def _numeric(reward: dict[str, Any]) -> Check:
    def check(text: str, answer: str, _: Any) -> float:
        expected = final_number(answer)
        return abs(final_number(text) - expected) <= Fraction(str(reward["tolerance"])) * abs(expected)

    return check


def _math(reward: dict[str, Any]) -> Check:
    from math_verify import parse, verify  # type: ignore[import-untyped]

    def read(text: str, bare: bool) -> list[Any]:
        # math-verify looks for LaTeX only between delimiters.
        boxed = bare and not re.search(r"\\boxed|(?<!\\)\$.+\$", text, re.DOTALL)
        texts = readings(f"\\boxed{{{text}}}" if boxed else text)
        return [found for text in texts for found in parse(text, parsing_timeout=None)]

    def check(text: str, answer: str, _: Any) -> float:
        expected, found = read(answer, True), read(text, bool(reward["pattern"]))
        return bool(verify(expected, found, float_rounding=_decimals(expected), timeout_seconds=None))

    check(r"\boxed{\frac{1}{2}}", "x+1", None)  # builds the parser, which no completion should pay for
    return check


def _decimals(expected: list[Any]) -> int:
    """math-verify compares six decimals, by which all tiny numbers are equal. This keeps four digits."""
    with suppress(Exception):  # most formulas have no value
        value = abs(float(expected[0]))
        return max(6, 3 - math.floor(math.log10(value))) if value else 15
    return 6


def _gym(reward: dict[str, Any]) -> Check:
    from reasoning_gym import create_dataset  # type: ignore[import-untyped]

    datasets = cache(lambda name, options: create_dataset(name, **json.loads(options)))
    scoring = False

    def refuse_code(event: str, arguments: tuple[Any, ...]) -> None:
        # Some scorers pass the model's text to eval(). Imports compile files, and literal_eval "<unknown>".
        if scoring and event == "compile" and arguments[1] == "<string>":
            raise PermissionError("a scorer may not run text as code")

    def check(text: str, _: str, columns: Any) -> float:
        nonlocal scoring
        tagged = None if reward["pattern"] else last_match(_ANSWER_TAGS, text)
        scoring = True
        try:
            dataset = datasets(columns["gym"], columns["options"])
            return float(dataset.score_answer((text if tagged is None else tagged).strip(), columns["entry"]))
        finally:
            scoring = False

    sys.addaudithook(refuse_code)
    return check


# Each makes the check for a reward's settings. `regex` has nothing to check once its pattern has matched.
BUILT_IN = {"exact": _exact, "numeric": _numeric, "regex": lambda _: lambda *_: 1, "math": _math, "gym": _gym}


def main() -> None:
    """Read a reward and its time limit, then answer each line of [text, answer, columns] with a number."""
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    reward, seconds = json.loads(sys.stdin.readline())
    try:
        check = BUILT_IN[reward["name"]](reward)
    except ImportError as error:
        print(error, file=replies, flush=True)
        return
    with suppress(OSError, ValueError):  # macOS sets no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        text, answer, columns = json.loads(line)
        # The kernel ends this process when the timer runs out. It counts CPU time, so load changes no reward.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        score = 0.0
        with suppress(Exception):  # text that can't be read as an answer is a wrong answer
            found = last_match(reward["pattern"], text) if reward["pattern"] else text
            score = 0.0 if found is None else float(check(found, answer, columns))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(score, file=replies, flush=True)


if __name__ == "__main__":
    main()
