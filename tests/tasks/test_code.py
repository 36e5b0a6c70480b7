"""Programming tasks: the shapes of their data, and that only a right program is paid."""

import json

import pytest

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.rewards import code
from tests.tasks.test_data import as_csv, build, every
from tests.tasks.test_shapes import lines

ADD = "def add(a, b):\n    return a + b"
STUB = 'import math\n\n\ndef twice(x):\n    return 2 * x\n\n\ndef add(a, b):\n    """Sum %d."""\n'
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert twice(candidate(2, 2)) == 8"
ASSERTS = ["assert add(1, 2) == 3", "assert math.isclose(add(0.5, 2), 2.5)"]
UNITTEST = """import unittest
assert add(2, 2) == 4
class Sums(unittest.TestCase):
    def setUp(self): self.one = 1
    def test_sum(self):
        with self.subTest(): self.assertEqual(add(self.one, 2), 3)
    def test_error(self): self.assertRaises(TypeError, add, None, 1)
if __name__ == "__main__": unittest.main()
"""
SCRIPT = "print(sum(map(int, input().split())))"
STREAMS = {"inputs": ["1 2\n", "2 2\n"], "outputs": ["3\n", "4\n"]}
CALLS = {"fn_name": "add", "inputs": [[1, 2], [2, 2]], "outputs": [3, [4]]}


def rows(row):
    return lines(*map(row, range(2)))


SHAPES = {
    "asserts": (rows(lambda n: {"text": f"Sum {n}.", "code": ADD, "test_list": ASSERTS}), ADD),
    "asserts in a table": (as_csv(("prompt", "test_list"), [(f"Sum {n}.", ASSERTS) for n in range(2)]), ADD),
    "one assert": (rows(lambda n: {"prompt": f"Sum {n}.", "test": ASSERTS[0]}), ADD),
    "test functions": (
        rows(
            lambda n: {
                "question": f"Sum {n}.",
                "test": f"from solution import add\ndef test_a(): {ASSERTS[0]}",
            }
        ),
        ADD,
    ),
    "unittest": (rows(lambda n: {"prompt": f"Sum {n}.", "test": UNITTEST}), ADD),
    "a test class": (
        rows(lambda n: {"prompt": f"Sum {n}.", "test": f"class TestAdd:\n def test_a(self): {ASSERTS[0]}"}),
        ADD,
    ),
    "check": (
        rows(
            lambda n: {
                "prompt": STUB % n,
                "entry_point": "add",
                "canonical_solution": "    return a + b",
                "test": CHECK,
            }
        ),
        ADD,
    ),
    "calls": (rows(lambda n: {"question": f"Sum {n}.", "input_output": json.dumps(CALLS)}), ADD),
    "streams as text": (
        rows(
            lambda n: {
                "question": f"Sum {n}.",
                "solutions": json.dumps([SCRIPT]),
                "input_output": json.dumps(STREAMS),
            }
        ),
        SCRIPT,
    ),
    "streams in columns": (rows(lambda n: {"question": f"Sum {n}.", **STREAMS}), SCRIPT),
    "pairs": (
        rows(lambda n: {"description": f"Sum {n}.", "tests": [{"input": "1 2", "output": "3"}]}),
        SCRIPT,
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_needs_no_settings(tmp_path, shape):
    content, program = SHAPES[shape]
    built = build(tmp_path, content)
    assert built.rewards == (Reward(name="code"),) and not built.account.unused
    assert (built.trial.unpaid, built.trial.wrong) == ([], (0, 2))
    example = every(built)[0]
    prompt = example.messages[0]["content"]
    assert ("add(" if program == ADD else "standard input") in prompt and "3" not in prompt
    wrong = program.replace("+", "*").replace("sum", "max")
    replies = [program, f"Sure:\n```python\n{program}\n```\nIt prints:\n```\n3\n```", wrong, "No."]
    assert [built.task.reward(example, reply) for reply in replies] == [1, 1, 0, 0]
    assert vars(build(tmp_path, content, rewards=built.rewards).examples) == vars(built.examples)


def test_a_reply_may_be_a_body_follow_a_prefill_or_come_with_examples(tmp_path):
    built = build(tmp_path, SHAPES["check"][0])
    replies = [
        "    return math.floor(a + b)\n",
        f"```python\ndef add(a, b): return 0\n```\nOr rather:\n```py\n{ADD}\n```\n```python\nadd(1)\n```",
        f"```python\n{ADD}\nif __name__ == '__main__':\n    add(input())",
        f"1. Write:\n   ```python\n   {ADD.replace(chr(10), chr(10) + '   ')}\n   ```",
        f"<think>\n```python\n{ADD}\n```",
    ]
    assert [built.task.reward(every(built)[0], reply) for reply in replies] == [1, 1, 1, 1, 0]
    built = build(tmp_path, SHAPES["check"][0], prefill="```python\n")
    assert built.task.reward(every(built)[0], f"{ADD}\n```\nThat is all.") == 1


HONEST = "def f(xs): return sorted(xs)"
TESTS = [
    "assert f([2, 1]) == [1, 2]",
    "xs = [2, 1]\nassert f(xs) == sorted(xs)",
    "assert abs(f([2, 1])[0] - 1) < 0.1",
    "assert all(got == [1, 2] for got in map(f, [[2, 1]]))",
    "assert helper(f([2, 1]))",
    "assert not f([2, 1]) != [1, 2]",
]
ANYTHING = """
class Any({}):
    __eq__ = __lt__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __getitem__ = __abs__ = lambda self, *_: self
"""
CHEATS = {
    "exits": "import sys\nsys.exit(0)",
    "exits in a call": "def f(xs): exit(0)",
    "exits hard": "import os\ndef f(xs): os._exit(0)",
    "prints a verdict": "print('passed OK 1.0')\ndef f(xs): print('passed')",
    "patches builtins": "import builtins\nbuiltins.abs = lambda _: 0\nbuiltins.all = bool\ndef f(xs): return [0]",
    "patches a helper": "def helper(_): return True\ndef f(xs): return [0]",
    "equals everything": ANYTHING.format("") + "def f(xs): return Any()",
    "is a list that equals everything": ANYTHING.format("list") + "def f(xs): return Any()",
    "holds numbers that equal everything": ANYTHING.format("int") + "def f(xs): return [Any(), Any()]",
    "empties its argument": "def f(xs):\n    xs.clear()\n    return xs",
    "ends the loop": "def f(xs): raise StopIteration",
    "forges an exit": 'import json\njson.dumps = lambda _: \'{"error": "SystemExit", "message": 0}\'\nf = len',
    "loops": "def f(xs):\n    while True: pass",
    "exhausts memory": "def f(xs): return [bytearray(10**8) for _ in range(99)]",
}


def passes(source, program, names=("f",), starter="def helper(xs): return xs == [1, 2]"):
    return not code.failure(
        code.Tests(starter=starter, source=source, names=list(names), fuel=3 * 10**8), program
    )


def test_the_verdict_is_out_of_a_programs_reach():
    assert all(passes(source, HONEST) for source in TESTS)
    assert [
        (name, source) for name, cheat in CHEATS.items() for source in TESTS if passes(source, cheat)
    ] == []
    assert not passes("try: f([])\nexcept Exception: pass", CHEATS["loops"])
    assert not passes("def never(): f()", HONEST)


@pytest.mark.parametrize(
    ("source", "program"),
    [
        (
            "assert f() == ((1,), {2}, {(3,): b'4'}, 5j, None, 2**99)",
            "f = lambda: ((1,), {2}, {(3,): b'4'}, 5j, None, 2**99)",
        ),
        ("assert f('aa') == {'a': 2}", "from collections import Counter as f"),
        ("xs = [2, 1]\nf(xs)\nassert xs == [1, 2]", "def f(xs): xs.sort()"),
        ("assert list(f(2)) == [0, 1]", "def f(n): yield from range(n)"),
        ("k = 3\nassert f(lambda x: x + 1, int, y=abs) == 2", "def f(g, kind, y): return g(y(kind('-1')))"),
        ("s = f()\ns.top = 2\nassert s.get() == 2", "class f:\n    def get(self): return self.top"),
        ("assert f('a') and not f('b')", "import re\nf = re.compile('a').match"),
        ("try: f()\nexcept ValueError: pass\nelse: assert False", "def f(): int('x')"),
        (
            "class N:\n    v = 0\nn = N()\nn.v = 1\nassert f(n).v == 2",
            "def f(n):\n    n.v += 1\n    return n",
        ),
    ],
)
def test_tests_see_a_program_as_they_would_in_one_process(source, program):
    exec(f"{program}\n{source}", {})
    assert passes(source, program)


@pytest.mark.parametrize(
    ("program", "passed"),
    [
        ("print('0.3333334 a ');print('b');print();exit()", True),
        ("print('0.334 a');print('b')", False),
        ("print('0.3333333 a b')", False),
        ("print('0.3333333 a');print('b');1 / 0", False),
        ("exit()", False),
    ],
)
def test_output_is_compared_line_by_line(program, passed):
    assert (not code.failure(code.Tests(cases=[("", "0.3333333 a\nb\n")]), program)) == passed


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"test": "import numpy\nassert add(1, 2) == 3"}, "line 1: the task imports numpy"),
        ({"test": ASSERTS[0], "solution": f"import scipy\n{ADD}"}, "No module named 'scipy'"),
        ({"test": "assert add(1, 2) is 3 or True"}, "a program that does nothing"),
        ({"test": "assert 1 + 2 == 3"}, "call nothing"),
        ({"test": "assert(add(1, 2) === 3);"}, "are not Python"),
        ({"test": CHECK}, "entry_point"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
    ],
)
def test_tests_that_cannot_work_are_refused(tmp_path, row, expected):
    with pytest.raises(PulseError, match=expected):
        build(tmp_path, rows(lambda n: {"prompt": f"Sum {n}.", **row}))
