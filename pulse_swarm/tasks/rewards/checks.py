"""The built-in rewards, and the child process that computes them for a `Checker`.

Patterns and answers come from a run's owner and completions from a model, so any check may never end.
math-verify's own timeouts are signals, which reach no thread but the main one and interrupt no C code.
"""

import json
import logging
import re
import resource
import signal
import sys
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import cache, partial
from typing import Any

from pulse_swarm.tasks.rewards import stated

MEMORY_BYTES = 4 << 30
COMPARING = ("exact", "text", "choice", "numeric", "math")
"""The rewards that compare a completion with the example's answer."""
_ABOUT_CASE = (
    r"(?i)(upper|lower|camel|snake|title)[ _-]?case|capitali[sz](e|ation|ing)|capital letters|all caps"
)

Check = Callable[[str, str, Any], float]
"""Takes the text, the answer, and the example's prompt (or for `gym`, its other columns)."""


def _exact(_: dict[str, Any]) -> Check:
    def normal(text: str) -> list[str]:
        return unicodedata.normalize("NFC", text).split()

    return lambda text, answer, _: normal(text) == normal(answer)


def _text(_: dict[str, Any]) -> Check:
    return lambda text, answer, prompt: _states(text, answer, not re.search(_ABOUT_CASE, prompt), prompt)


def _states(reply: str, answer: str, ignore_case: bool, prompt: str = "") -> bool:
    """A plain number is compared by its value. One with a leading zero is a code, and so is text."""
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", answer):
        return stated.stated_number(reply) == Fraction(answer)
    return bool(answer) and stated.states_text(reply, answer, ignore_case, prompt)


def _choice(_: dict[str, Any]) -> Check:
    return lambda text, answer, prompt: stated.stated_letter(text, stated.options_in(prompt)) == answer


def _numeric(reward: dict[str, Any]) -> Check:
    def check(text: str, answer: str, _: Any) -> float:
        text = f"<answer>{text}</answer>" if reward["pattern"] else text  # all that it picked is the answer
        expected, found = stated.stated_number(answer), stated.stated_number(text)
        if expected is None or found is None:
            return 0.0
        return abs(found - expected) <= Fraction(str(reward["tolerance"])) * abs(expected)

    return check


def _math(reward: dict[str, Any]) -> Check:
    from pulse_swarm.tasks.rewards.formulas import states_formula

    states_formula(
        r"\boxed{\frac{1}{2}}", "x+1", False
    )  # builds the parser, which no completion should pay for
    return lambda text, answer, _: states_formula(text, answer, picked=bool(reward["pattern"]))


def _gym(reward: dict[str, Any]) -> Check:
    from reasoning_gym import create_dataset  # type: ignore[import-untyped]

    datasets = cache(lambda name, options: create_dataset(name, **json.loads(options)))
    scoring = False

    def refuse_code(event: str, arguments: tuple[Any, ...]) -> None:
        # Some scorers pass the model's text to eval(). Imports compile files, and literal_eval "<unknown>".
        if scoring and event == "compile" and arguments[1] == "<string>":
            raise PermissionError("a scorer may not run text as code")

    def check(text: str, answer: str, columns: Any) -> float:
        nonlocal scoring
        scoring = True
        try:
            dataset = datasets(columns["gym"], columns["options"])
            return _gym_score(text, answer, partial(dataset.score_answer, entry=columns["entry"]))
        finally:
            scoring = False

    sys.addaudithook(refuse_code)
    return check


def _gym_score(reply: str, answer: str, scorer: Callable[[str], float]) -> float:
    """A generator's scorer expects a bare answer, and often pays any text that contains it, by its share."""
    if _states(reply, answer, ignore_case=False):
        return scorer(answer)
    statement = next(stated.statements(reply))
    score = max(map(scorer, {statement.text, statement.clause}))  # a puzzle may have other solutions
    return 0.0 if score < 1 and answer and answer.lower() in statement.text.lower() else score


CHECKS: dict[str, Callable[[dict[str, Any]], Check]] = {
    "exact": _exact,
    "text": _text,
    "choice": _choice,
    "numeric": _numeric,
    "regex": lambda _: lambda *_: 1.0,  # there is nothing to check once its pattern has matched
    "math": _math,
    "gym": _gym,
}
BUILT_IN = (*CHECKS, "code")


def main() -> None:
    """Read a reward and its time limit, then answer each line of [text, answer, columns] with a number."""
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    reward, seconds = json.loads(sys.stdin.readline())
    try:
        check = CHECKS[reward["name"]](reward)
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
            found = stated.last_match(reward["pattern"], text) if reward["pattern"] else text
            score = 0.0 if found is None else float(check(found, answer, columns))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(score, file=replies, flush=True)


if __name__ == "__main__":
    main()
