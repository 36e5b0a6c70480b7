"""The sandbox runs ordinary Python, and gives a program nothing of the machine."""

import socket
import subprocess
import sys
from importlib import metadata

import pytest

from pulse_swarm.errors import PulseError
from pulse_swarm.tasks.sandbox import component
from pulse_swarm.tasks.sandbox.interpreter import Interpreter, run_python

ORDINARY = """
import bisect, collections, dataclasses, datetime, decimal, fractions, functools, hashlib, heapq, itertools
import json, random, re, statistics, string, sys, threading, unicodedata
sys.setrecursionlimit(10**6)

@dataclasses.dataclass
class Point:
    x: int

@functools.cache
def depth(n):
    return n and depth(n - 1) + 1

def main():
    print(Point(int(input())), depth(3000), sys.stdin.buffer is not None, sys.maxsize)
    print(hashlib.md5("é".encode("cp1252")).hexdigest(), statistics.median([1, 2]), unicodedata.name("é"))
    print(datetime.datetime.strptime("2020", "%Y"), random.Random(5).random(), decimal.Decimal(1) / 3)

threading.stack_size(1 << 26)
threading.Thread(target=main).start()
"""


def test_a_program_prints_what_it_does_outside():
    native = subprocess.run([sys.executable, "-c", ORDINARY], input="7\n", text=True, capture_output=True)
    assert run_python(ORDINARY, "7\n") == (native.stdout, "", "") and "3000" in native.stdout


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("while True: pass", "ran for too long"),
        ("a = bytearray(10**7)\nwhile True: a[:]", "ran for too long"),
        ("bytearray(10**9)", "MemoryError"),
        ("def f(): f()\nf()", "RecursionError"),
        (
            "import sys\nsys.setrecursionlimit(10**8)\ndef f(_): return list(map(f, [0]))\nf(0)",
            "nested too deeply",
        ),
        ("import numpy", "No module named 'numpy'"),
        ("x = (", "SyntaxError"),
        ("import json\njson.loads('x')", "JSONDecodeError"),
        ("exit(3)", "SystemExit: 3"),
        ("import time\ntime.time()", "has no clock"),
        ("import datetime\ndatetime.datetime.now()", "the clock"),
    ],
)
def test_a_failure_is_named_and_the_next_program_runs(source, error):
    assert error in run_python(source, fuel=10**8).error
    assert run_python("print(1)\nexit()") == ("1\n", "", "")


def test_no_file_port_or_variable_of_the_host_is_reached(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    (secret := tmp_path / "secret").write_text("hidden")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for source in (
            f"print(open({str(secret)!r}).read())",
            f"import _io\nprint(_io.FileIO({str(secret)!r}).read())",
            f"import _io\n_io.FileIO({str(tmp_path / 'new')!r}, 'w')",
            f"import socket\nsocket.socket().connect({server.getsockname()})",
            "import os\nprint(os.environ['SECRET'])",
        ):
            outcome = run_python(source)
            assert outcome.error and not outcome.stdout
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert list(tmp_path.iterdir()) == [secret]


def test_variables_last_in_one_interpreter_and_reach_no_other():
    with Interpreter() as interpreter:
        interpreter.run("import math\nmath.pi = x = 3")
        assert interpreter.run("print(x, math.pi)").stdout == "3 3\n"
    assert run_python("import math\nprint(math.pi > 3, 'x' in globals())").stdout == "True False\n"


def test_a_missing_extra_is_named(monkeypatch):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(
        PulseError,
        match=r"`pip install 'componentize-py\S*<\S+' 'wasmtime\S*<\S+'`",
    ):
        component.load.__wrapped__()
