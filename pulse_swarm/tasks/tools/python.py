"""The built-in tool, which runs the model's programs in the WebAssembly sandbox."""

from pulse_swarm.tasks.sandbox import component
from pulse_swarm.tasks.sandbox.interpreter import run_python
from pulse_swarm.tasks.tools.toolbox import Tool

FUEL = 2 * 10**9  # about a second
MAX_OUTPUT = 2000  # characters

# This runs inside the sandbox, since even parsing a hostile program can crash CPython.
_RUNNER = """
import ast, sys
def run(source):
    tree, names = ast.parse(source), {"__name__": "__main__"}
    last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(tree, "<tool>", "exec"), names)
    value = eval(compile(ast.fix_missing_locations(ast.Expression(last)), "<tool>", "eval"), names)
    if value is not None:
        print(value)
run(sys.stdin.read())
"""


def python(code: str) -> str:
    """Run a Python program, and return what it prints. Each call starts afresh, with no files or network.

    Args:
        code: The program. The value of a last expression is printed too.
    """
    outcome = run_python(_RUNNER, str(code), FUEL)
    error = outcome.error.splitlines()[-1:]
    text = "\n".join(filter(None, [outcome.stdout.rstrip(), outcome.stderr.rstrip(), *error]))
    if len(text) > MAX_OUTPUT:
        return f"{text[: MAX_OUTPUT // 2]}\n[...]\n{text[-MAX_OUTPUT // 2 :]}"
    return text or "The program printed nothing."


def load_python() -> Tool:
    """Builds the sandbox now, or a failure to build it would reach only the model, as a call's error."""
    component.load()
    return python
