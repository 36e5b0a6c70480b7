"""Makes the interpreter look like an ordinary Python. It runs once, when the component is built.

None of this is what confines a program. The component's system calls are stubs that stop it, so a program
that undoes these replacements gains nothing. They only turn such a stop into an exception that says why.
"""

import builtins
import functools
import gc
import importlib.machinery
import io
import linecache
import os
import pkgutil
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

# Modules that act when imported, or are large and of no use without files, a terminal or a network.
_LEFT_OUT = {
    "antigravity", "this", "idlelib", "tkinter", "turtle", "turtledemo", "pydoc", "pydoc_data", "ensurepip",
    "venv", "webbrowser", "ftplib", "imaplib", "poplib", "smtplib", "mailbox", "wsgiref", "xmlrpc", "_pyrepl",
}  # fmt: skip
_WITH_SUBMODULES = (
    "collections",
    "concurrent",
    "email",
    "encodings",
    "html",
    "json",
    "unittest",
    "urllib",
    "xml",
)
NO_PATH = "\ud800"
"""On a syntax error CPython opens the source file, unless its name has this, which no path can hold."""
_compile = compile
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "clock_gettime")
_FILE_CALLS = ("open", "stat", "lstat", "listdir", "scandir", "getcwd", "mkdir", "remove")


def set_up() -> None:
    # With functools' cache in C, a memoised recursion would soon exhaust WebAssembly's small stack.
    delattr(sys.modules["_functools"], "_lru_cache_wrapper")
    importlib.reload(functools)
    _import_standard_library()
    for clock in _CLOCKS:
        setattr(time, clock, _lacking("clock"))
        setattr(time, f"{clock}_ns", _lacking("clock"))
    for call in _FILE_CALLS:
        setattr(os, call, _lacking("files"))
    seed = random.Random.seed
    replacements: list[tuple[object, str, object]] = [
        (builtins, "open", _open),
        (builtins, "compile", _compile_without_file),
        (io, "open", _open),
        (builtins, "exit", sys.exit),
        (builtins, "quit", sys.exit),
        (linecache, "updatecache", lambda *_: []),
        (time, "sleep", lambda _: None),
        (random.Random, "seed", lambda self, a=None, version=2: seed(self, a or 0, version)),
        (random, "seed", lambda a=None, version=2: seed(vars(random)["_inst"], a or 0, version)),
        # There are no threads. Contest programs start one only to get a deeper stack, so it runs at once.
        (threading, "stack_size", lambda *_: 0),
        (threading.Thread, "start", lambda self: self.run()),
        (threading.Thread, "join", lambda *_, **__: None),
        # WebAssembly has 32-bit addresses, but programs use this as a number larger than any other.
        (sys, "maxsize", 2**63 - 1),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
    random.seed(0)
    sys.set_int_max_str_digits(0)
    gc.freeze()  # or each collection would touch, and so copy, every page of the standard library


def _import_standard_library() -> None:
    """With no files to import from later, only the modules that are imported now will exist."""
    names = sorted(sys.stdlib_module_names - _LEFT_OUT)
    for package in _WITH_SUBMODULES:
        found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        names += (module.name for module in found if not module.name.endswith("__main__"))
    for name in names:
        with suppress(Exception):  # such as those for Windows, or that need a C library
            importlib.import_module(name)
    sys.meta_path[:] = [importlib.machinery.BuiltinImporter]


def _lacking(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise OSError(f"the sandbox has no {what}")

    return refuse


def _compile_without_file(source: Any, filename: str, *arguments: Any, **keywords: Any) -> Any:
    return _compile(source, filename.removesuffix(NO_PATH) + NO_PATH, *arguments, **keywords)


def _open(file: object, mode: str = "r", *_: object, **__: object) -> Any:
    """Contest programs read standard input as open(0)."""
    if file not in (0, 1, "/dev/stdin"):
        _lacking("files")()
    stream = sys.stdout if file == 1 else sys.stdin
    return stream.buffer if "b" in mode else stream
