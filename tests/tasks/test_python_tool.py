import pytest

from pulse_swarm.tasks.tools.python import MAX_OUTPUT, python


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("47*83", "3901"),
        (
            "import math\ndef f(n):\n    return math.factorial(n)\nprint('é')\n[f(n) for n in (3, 4)]",
            "é\n[6, 24]",
        ),
        ("x = 1", "The program printed nothing."),
        ("", "The program printed nothing."),
        ("print(1)\n1/0", "1\nZeroDivisionError: division by zero"),
        ("x", "NameError: name 'x' is not defined"),
        ("47*", "SyntaxError: invalid syntax"),
        ("while True: pass", "Stopped: the program ran for too long"),
    ],
)
def test_the_model_gets_what_a_person_at_a_prompt_would_see(code, result):
    assert python(code) == result


def test_long_output_loses_its_middle():
    result = python("for n in range(10000): print(n)")
    assert len(result) < MAX_OUTPUT + 10 and result.startswith("0\n1\n") and result.endswith("9998\n9999")
