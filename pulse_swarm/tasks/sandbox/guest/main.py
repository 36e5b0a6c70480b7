"""What the component exports: see python.wit.

This folder is built into the component and runs only inside it, so it has no __init__.py.
"""

import io
import linecache
import sys
import traceback
import types

import wit_world  # type: ignore[import-not-found]

from . import environment, remote

_MAX_OUTPUT_BYTES = 1 << 24
_FILE = f"<program>{environment.NO_PATH}"
_MODULE = types.ModuleType("__main__")


class _Output(io.BytesIO):
    def close(self) -> None:
        """What a program has printed is kept even if it closes the stream."""

    def text(self) -> str:
        return bytes(self.getbuffer()[:_MAX_OUTPUT_BYTES]).decode(errors="replace")


class WitWorld(wit_world.WitWorld):  # type: ignore[misc]
    def run(self, source: str, stdin: str, module: str) -> tuple[str, str, str]:
        out, err, error = _Output(), _Output(), ""
        sys.stdin, sys.stdout, sys.stderr = (
            io.TextIOWrapper(stream, "utf-8", "replace", write_through=True)
            for stream in (io.BytesIO(stdin.encode()), out, err)
        )
        _MODULE.__name__, sys.modules[module] = module, _MODULE
        linecache.cache[_FILE] = (len(source), None, source.splitlines(True), _FILE)
        try:
            exec(compile(source, _FILE, "exec", dont_inherit=True), vars(_MODULE))
        except SystemExit as stop:
            # Leaving with no error code is a normal end for a script, but not for a module that is imported.
            error = "" if module == "__main__" and not stop.code else f"SystemExit: {stop.code}"
        except BaseException as raised:
            frames = raised.__traceback__ and raised.__traceback__.tb_next
            error = "".join(traceback.format_exception(type(raised), raised, frames, limit=-8)).strip()
        return out.text(), err.text(), error[-4000:].encode(errors="ignore").decode()

    def link_names(self, names: list[str]) -> None:
        remote.connect(vars(_MODULE), names, wit_world.ask)

    def answer(self, request: str) -> str:
        return remote.answer(vars(_MODULE), request)


environment.set_up()
