"""Running untrusted Python within limits on fuel and memory.

Fuel counts WebAssembly instructions, so a slow or busy machine stops a program at the same point as a fast one.
Any thread may run programs, and they run in parallel, but one `Interpreter` is for one thread at a time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from pulse_swarm.tasks.sandbox import component

FUEL = 10**10
MEMORY_BYTES = 256 << 20


class Outcome(NamedTuple):
    stdout: str
    stderr: str
    error: str
    """Empty if the program ended normally. Otherwise its traceback, or the limit that stopped it."""


def run_python(source: str, stdin: str = "", fuel: int = FUEL) -> Outcome:
    """Run a script in a fresh interpreter."""
    with Interpreter(fuel) as interpreter:
        return interpreter.run(source, stdin)


class Interpreter:
    """A fresh Python, whose variables last from one `run` to the next. All its runs share the fuel.

    Once a limit has stopped it, what it had printed is lost, and every later run fails in the same way.
    """

    def __init__(self, fuel: int = FUEL, memory_bytes: int = MEMORY_BYTES) -> None:
        engine, python = component.load()

        from wasmtime import Store
        from wasmtime.component import Linker

        self.stopped = ""
        """Why the sandbox stopped this interpreter, if it has."""
        self.requests = 0
        """How many requests of its tests this interpreter has answered."""
        self._program: Interpreter | None = None
        self._store, linker = Store(engine), Linker(engine)
        self._store.set_fuel(fuel)
        self._store.set_limits(memory_size=memory_bytes)
        with linker, linker.root() as imports:
            imports.add_func("ask", self._ask)
            imports.close()
            self._instance = linker.instantiate(self._store, python)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.close()

    def run(self, source: str, stdin: str = "", module: str = "__main__") -> Outcome:
        """`module` is the value of `__name__`."""
        result = self._call("run", _encodable(source), _encodable(stdin), module)
        return Outcome(*result) if result else Outcome("", "", self.stopped)

    def connect(self, program: "Interpreter", names: Sequence[str]) -> None:
        """Let code that runs here call these globals of another interpreter, which cannot reach this one."""
        self._program = program
        self._call("link-names", list(names))

    def _ask(self, _: object, request: str) -> str:
        if self._program is None:
            return ""
        self._program.requests += 1
        return self._program._call("answer", request) or ""

    def _call(self, name: str, *arguments: object) -> Any:
        from wasmtime import WasmtimeError

        if self.stopped:
            return None
        function = self._instance.get_func(self._store, name)
        assert function
        try:
            return function(self._store, *arguments)
        except WasmtimeError as trap:
            if "fuel" in str(trap).rpartition("Caused by")[2]:
                self.stopped = "Stopped: the program ran for too long"
            elif "stack exhausted" in str(trap):
                self.stopped = "Stopped: the program's calls were nested too deeply"
            else:
                self.stopped = (
                    "Stopped: the program ran out of memory, or asked for a file, the network or the clock"
                )
            return None


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
