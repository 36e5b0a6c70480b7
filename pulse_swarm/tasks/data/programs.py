"""Rows of programming tasks: their tests, their own solutions, and what the prompt must tell the model."""

import ast
import builtins
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from pulse_swarm.tasks.data.cells import as_part, is_blank, parsed
from pulse_swarm.tasks.data.columns import find, find_all, plain
from pulse_swarm.tasks.data.tables import BadRow
from pulse_swarm.tasks.rewards.code import Tests
from pulse_swarm.tasks.sandbox.interpreter import run_python

# Columns that hold nothing but tests, and columns that do so only in some data.
_TESTS = ("test_list", "input_output", "test_cases", "unit_tests", "public_tests", "private_tests", "asserts")
_MAYBE_TESTS = ("test", "tests", "test_code", "verification_info.test_cases", "reward_model.ground_truth")
_SETUP = ("test_imports", "test_setup_code", "test_setup")
_ENTRY_POINTS = ("entry_point", "fn_name", "function_name")
_SOLUTIONS = ("canonical_solution", "code", "solution", "solutions", "completion", "response", "answer")
_INPUTS, _OUTPUTS = (
    ("inputs", "input", "stdin"),
    ("outputs", "output", "expected_output", "stdout", "expected"),
)
# JSON has no tuples, and some data wraps each expected value in a list.
_CALLS = """\
import json
for arguments, expected in {cases!r}:
    assert expected in [got := json.loads(json.dumps({function}(*arguments))), [got]], arguments
"""

Cases = list[tuple[Any, Any]]


class Problem(NamedTuple):
    question: str
    tests: Tests
    solution: str
    """The data's own, if it has one."""


def has_tests(cells: dict[str, Any]) -> bool:
    """Whether the row is a programming task."""
    if find(cells, _TESTS) or _paired_columns(cells):
        return True
    values = [_unpacked(cells[name]) for name in find_all(cells, _MAYBE_TESTS)]
    return any(
        _cases(value) or (isinstance(value, str | list) and "assert" in str(value)) for value in values
    )


def hidden_columns(cells: dict[str, Any], named: str) -> list[str]:
    """The columns that hold tests and solutions, which the prompt must not show."""
    known = (*_TESTS, *_MAYBE_TESTS, *_SETUP, *_ENTRY_POINTS, *_SOLUTIONS, "starter_code", named)
    roots = {name.split(".")[0] for name in (*find_all(cells, known), *_paired_columns(cells))}
    return [name for name in cells if name.split(".")[0] in roots]


def read_problem(cells: dict[str, Any], question: str, named: str, chat: bool) -> Problem:
    """`named` is the column of tests, if the settings give one."""
    values = [
        _unpacked(cells[name]) for name in find_all(cells, [named] if named else (*_TESTS, *_MAYBE_TESTS))
    ]
    values = values or [{name: _unpacked(cells[name]) for name in _paired_columns(cells)}]
    described = cells | next((value for value in values if isinstance(value, dict)), {})
    entry, given = (
        as_part(described.get(find(described, names) or "")) for names in (_ENTRY_POINTS, ["starter_code"])
    )
    solution, cases = _solution(cells), [case for value in values for case in _cases(value)]
    if given and given not in question:
        question += f"\n\n```python\n{given}\n```"
    if cases and not entry:
        tests = Tests(cases=[(_stream(stdin), _stream(stdout)) for stdin, stdout in cases])
        ask = "Write a Python program that reads standard input and prints the answer."
        return Problem(f"{question}\n\n{ask}" if chat else question, tests, solution)

    if cases:
        function = f"Solution().{entry}" if "class Solution" in given else entry
        calls = [(_arguments(arguments), _unpacked(expected)) for arguments, expected in cases]
        source = _CALLS.format(cases=calls, function=function)
        example = f"{function}({', '.join(map(repr, calls[0][0]))})"
    else:
        setup = [_unpacked(cells[name]) for name in find_all(cells, _SETUP)]
        source, example = "\n".join(_code([*setup, *values])), ""
    is_stub = bool(stub := _starter(question))
    tests, call = _function_tests(source, stub or _starter(given), entry, solution)
    if chat and is_stub:
        question = f"Complete this Python code.\n\n```python\n{question.strip()}\n```"
    elif not is_stub and not all(
        f"def {name}(" in question or f"class {name}" in question for name in tests.names
    ):
        names, call = " and ".join(f"`{name}`" for name in tests.names), example or call
        usage = f", to be called as in `{call}`" if 0 < len(call) <= 200 else ""
        question += f"\n\nWrite Python code that defines {names}{usage}."
    return Problem(question, tests, solution)


def _unpacked(cell: Any) -> Any:
    """A list or an object may have been stored as text."""
    is_packed = isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))
    return value if is_packed and (value := parsed(cell)) is not None else cell


def _paired_columns(cells: dict[str, Any]) -> list[str]:
    names = find_all(cells, ("inputs", "outputs"))
    return names if len(names) == 2 and all(isinstance(_unpacked(cells[n]), list) for n in names) else []


def _cases(value: Any) -> Cases:
    """Inputs with their expected outputs, from two lists side by side or from a list of pairs."""
    if isinstance(value, list):
        pairs = [_fields(item) for item in value if isinstance(item, dict)]
        return [pair for pair in pairs if pair]
    if not isinstance(value, dict) or not (pair := _fields(value)):
        return []
    if not all(isinstance(side, list) for side in pair):
        return [pair]
    if len(pair[0]) != len(pair[1]):
        raise BadRow(f"the tests have {len(pair[0])} inputs and {len(pair[1])} outputs; correct the row")
    return list(zip(*pair, strict=True))


def _fields(value: dict[str, Any]) -> tuple[Any, Any] | None:
    given, expected = find(value, _INPUTS), find(value, _OUTPUTS)
    return (value[given], value[expected]) if given and expected else None


def _stream(value: Any) -> str:
    text = "\n".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    return text.replace("\r\n", "\n")


def _arguments(value: Any) -> list[Any]:
    return value if isinstance(value := _unpacked(value), list) else [value]


def _code(values: list[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, list):
            yield from _code(value)
        elif isinstance(value, str):
            yield value.replace("\r\n", "\n").strip()


def _solution(cells: dict[str, Any]) -> str:
    for name in find_all(cells, _SOLUTIONS):
        cell = _unpacked(cells[name]) if plain(name) == "solutions" else cells[name]
        cell = cell[0] if isinstance(cell, list) and cell else cell
        if isinstance(cell, str) and not is_blank(cell):
            return cell.replace("\r\n", "\n")
    return ""


def _parse(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of "\d" in a string
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _starter(text: str) -> str:
    """The text as code that runs, if it is Python that ends in a function or a class to be finished."""
    code = text.rstrip()
    if code.endswith(":"):
        last = code.rpartition("\n")[2]
        code += f"\n{last[: len(last) - len(last.lstrip())]}    pass"
    tree = _parse(code)
    return code if tree and tree.body and isinstance(tree.body[-1], ast.FunctionDef | ast.ClassDef) else ""


def _bound(node: ast.AST) -> set[str]:
    """The names that this one node gives a value."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
            return {node.name or ""}
        case ast.Import() | ast.ImportFrom():
            return {(alias.asname or alias.name).split(".")[0] for alias in node.names}
        case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
            return {name}
        case ast.Assign():
            return set().union(*map(_bound, node.targets))
    return set()


def _function_tests(source: str, starter: str, entry: str, solution: str) -> tuple[Tests, str]:
    """Tests that run by themselves, and the first call that they make to the program."""
    tree, given = _parse(source), ast.parse(starter).body
    if not tree or not tree.body:
        raise BadRow(
            f"the tests {source[:60]!r} are not Python, or inputs with outputs; correct or remove the row"
        )
    tree.body = [node for node in tree.body if not _is_for_a_runner(node)]
    unfinished = _bound(given[-1]) if given else set()
    tree.body += _missing_calls(tree, entry or min(unfinished, default=""))
    nodes, own = list(ast.walk(tree)), (_parse(solution) or ast.parse("")).body
    free = {node.id for node in nodes if isinstance(node, ast.Name)}.difference(
        *map(_bound, nodes), ["__name__"]
    )
    # Helpers and modules must be the tests' own, or a program could bend them to its purpose.
    free = free.difference(*map(_bound, given)) | free & {*unfinished, entry}
    imports = [node for node in own if isinstance(node, ast.Import | ast.ImportFrom) and _bound(node) & free]
    free = free.difference(*map(_bound, imports))
    called = [node for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    defined = {*unfinished, entry}.union(*map(_bound, own))
    modules = free & sys.stdlib_module_names - defined - {ast.unparse(call.func) for call in called}
    names = free - modules - (vars(builtins).keys() - defined)
    if not names:
        raise BadRow(
            "the tests call nothing that a reply would define; give its name in a column entry_point"
        )
    tree.body[:0] = [*imports, *ast.parse("\n".join(f"import {module}" for module in sorted(modules))).body]
    _require_modules([*given, *tree.body])
    calls = sorted(
        (c for c in called if ast.unparse(c.func) in (*names, "candidate")), key=lambda c: c.lineno
    )
    call = ast.unparse(calls[0]).replace("candidate(", f"{entry}(", 1) if calls else ""
    return Tests(starter=starter, source=ast.unparse(tree), names=sorted(names)), call


def _is_for_a_runner(node: ast.stmt) -> bool:
    """The import of the solution's file, or the call of unittest's own runner, which needs a clock."""
    starts_unittest = isinstance(node, ast.If | ast.Expr) and "unittest.main(" in ast.unparse(node)
    return starts_unittest or getattr(node, "module", None) == "solution"


def _missing_calls(tree: ast.Module, entry: str) -> list[ast.stmt]:
    """Calls to check(candidate) and to test functions and classes, which the data leaves to whatever runs it."""
    used, calls = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}, []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name not in used:
            if node.name == "check" and node.args.args:
                calls.append(f"check({entry})")
            elif node.name.startswith("test"):
                calls.append(f"{node.name}()")
        elif isinstance(node, ast.ClassDef) and any("TestCase" in ast.unparse(base) for base in node.bases):
            # debug() lets a failure through, where run() would only record it.
            calls.append(f"unittest.defaultTestLoader.loadTestsFromTestCase({node.name}).debug()")
        elif isinstance(node, ast.ClassDef) and node.name.startswith("Test") and node.name not in used:
            methods = (each.name for each in node.body if isinstance(each, ast.FunctionDef))
            calls += (f"{node.name}().{name}()" for name in methods if name.startswith("test"))
    if "check()" in calls or not (tail := _parse("\n".join(calls))):
        raise BadRow("check(candidate) needs the name of the function; give it in a column entry_point")
    return tail.body


def _require_modules(statements: list[ast.stmt]) -> None:
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
            if missing := next((module for module in modules if not _is_in_sandbox(module)), None):
                raise BadRow(
                    f"the task imports {missing}, and the sandbox has only Python's standard library, without "
                    "what needs a C library or the operating system; rewrite or remove the row"
                )


@cache
def _is_in_sandbox(module: str | None) -> bool:
    return not run_python(f"import {module}").error
