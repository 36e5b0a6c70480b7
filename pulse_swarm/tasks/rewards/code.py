"""The `code` reward: 1 if the program in a reply passes all of its row's tests, in the sandbox.

Nothing that the program can reach decides this. Test code runs in an interpreter of its own and calls the
program across (see sandbox/guest/remote.py), and expected output is compared here, outside the sandbox.
"""

import math
import os
import re
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from pulse_swarm.tasks.sandbox.interpreter import FUEL, Interpreter, run_python
from pulse_swarm.tasks.task import Example, RewardFailed

COLUMN = "code_tests"
"""Where an example keeps its `Tests`."""
MAX_FUEL = 20 * FUEL
NEVER_CALLED = "The tests never call the program"
_MAX_THREADS = 4  # each may hold two interpreters' worth of memory
_BLOCK = re.compile(r"(?ms)^[ \t]*```[ \t]*([\w+#]*)[^\n]*\n(.*?)(?:```[ \t]*$|\Z)")


class Tests(BaseModel):
    __test__ = False

    starter: str = ""
    """Code that the prompt gives, such as imports and helpers. The program and the tests each get their own."""
    source: str = ""
    """Python that raises an exception if the program is wrong."""
    names: list[Annotated[str, Field(pattern=r"^\w+$")]] = []
    """What the program must define for `source`."""
    cases: list[tuple[str, str]] = []
    """In place of `source`: standard input, and the output that is expected for it."""
    fuel: int = Field(default=FUEL, gt=0, le=MAX_FUEL)


def tests_of(example: Example) -> Tests:
    try:
        return Tests.model_validate(example.columns.get(COLUMN))
    except ValidationError:
        raise RewardFailed(
            "the examples have no tests for the code reward; read the data again with that reward"
        ) from None


def score_programs(examples: Sequence[Example], replies: Sequence[str]) -> list[float]:
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
        return [float(not why) for why in threads.map(failure, map(tests_of, examples), replies)]


def failure(tests: Tests, reply: str) -> str:
    """Why the reply's program does not pass, or an empty string if it does."""
    program = program_in(reply, tests.names)
    if tests.cases:
        return next(filter(None, (_wrong_output(program, *case, tests.fuel) for case in tests.cases)), "")
    if re.match(r"\s*?^[ \t]+\S", program, re.MULTILINE):  # a body, which continues the starter's function
        is_whole = any(_defines(program, name) for name in tests.names)
        program = textwrap.dedent(program) if is_whole else f"{tests.starter}\n{program}"
    with Interpreter(tests.fuel) as candidate, Interpreter(tests.fuel) as judge:
        # Under another name than __main__, the examples that models add below their code do not run.
        for source in [program] if tests.starter in program else [tests.starter, program]:
            if error := candidate.run(source, module="solution").error:
                return error
        if tests.starter and (error := judge.run(tests.starter, module="tests").error):
            return error
        judge.connect(candidate, tests.names)
        error = judge.run(tests.source).error
        return candidate.stopped or error or ("" if candidate.requests else NEVER_CALLED)


def program_in(reply: str, names: Sequence[str]) -> str:
    """The last block of Python that defines what the tests need. With no fence, the reply is the program."""
    blocks: list[tuple[bool, str]] = [
        (language.lower().startswith("py"), code) for language, code in _BLOCK.findall(reply) if code.strip()
    ]
    if not blocks:
        return reply.partition("```")[0]
    return max(reversed(blocks), key=lambda b: (any(_defines(b[1], name) for name in names), b[0]))[1]


def _defines(code: str, name: str) -> bool:
    return re.search(rf"(?m)^[ \t]*(?:def|class) +{name}\b|^{name} *=", code) is not None


def _wrong_output(program: str, stdin: str, expected: str, fuel: int) -> str:
    outcome = run_python(program, stdin, fuel)
    got, wanted = (
        [line.split() for line in text.strip().splitlines()] for text in (outcome.stdout, expected)
    )
    is_same = list(map(len, got)) == list(map(len, wanted)) and all(
        map(_same_word, outcome.stdout.split(), expected.split())
    )
    return outcome.error or ("" if is_same else f"It printed {outcome.stdout[:60]!r}, not {expected[:60]!r}")


def _same_word(got: str, wanted: str) -> bool:
    """Where a decimal is expected, contests allow an error of a millionth."""
    if re.fullmatch(r"-?\d+\.\d+", wanted) and re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?", got):
        return math.isclose(float(got), float(wanted), rel_tol=1e-6, abs_tol=1e-6)
    return got == wanted
