"""Building CPython as a WebAssembly component, once, and keeping it in the user's cache folder."""

import atexit
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs
from blake3 import blake3
from filelock import FileLock

from pulse_swarm.errors import PulseError
from pulse_swarm.extras import install_advice
from pulse_swarm.tasks.task import NotInstalled

if TYPE_CHECKING:
    from wasmtime import Engine
    from wasmtime.component import Component

_GUEST = Path(__file__).with_name("guest")
_STACK_BYTES = 2_000_000
_SECONDS_BETWEEN_LINES = 10


def require_packages() -> list[str]:
    """The versions of the packages that the sandbox needs."""
    try:
        return [metadata.version(package) for package in ("wasmtime", "componentize-py")]
    except metadata.PackageNotFoundError:
        raise NotInstalled(f"there is no sandbox to run Python in; {install_advice('code')}") from None


@cache
def load() -> tuple["Engine", "Component"]:
    """The first call on a machine builds the component, which takes about half a minute."""
    sources = [file.read_bytes() for file in sorted(_GUEST.glob("*.*"))]
    key = blake3(repr([require_packages(), platform.machine(), sources]).encode()).hexdigest(8)
    path = platformdirs.user_cache_path("pulse-swarm") / "sandbox" / f"python-{key}.cwasm"

    from wasmtime import WasmtimeError
    from wasmtime.component import Component

    engine = _engine()
    atexit.register(load.cache_clear)  # wasmtime cannot free its objects once Python has begun to shut down
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            with suppress(WasmtimeError):  # it is missing, cut short, or was compiled for another CPU
                return engine, Component.deserialize_file(engine, str(path))
            _build(path)
            return engine, Component.deserialize_file(engine, str(path))
    except OSError as error:
        raise PulseError(
            f"cannot keep the Python sandbox in {path.parent} ({error}); make room there"
        ) from None


def _engine() -> "Engine":
    import wasmtime

    config = wasmtime.Config()
    config.consume_fuel = True
    config.max_wasm_stack = _STACK_BYTES
    return wasmtime.Engine(config)


def _build(path: Path) -> None:
    """Both steps run in child processes, which give back the gigabyte of memory that they take."""
    print(f"Building the Python sandbox, once, in {path.parent}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        shutil.copytree(_GUEST, Path(folder, "guest"), ignore=shutil.ignore_patterns("__pycache__"))
        Path(folder, "site-packages").mkdir()
        # --stub-wasi replaces every system call with a trap, so the component can ask the host for nothing.
        options = ["-d", "guest/python.wit", "-w", "python", "componentize", "--stub-wasi", "guest.main"]
        _step(
            "1 of 2, packing Python", folder, "-c", "from componentize_py import script; script()", *options
        )
        _step("2 of 2, compiling it", folder, "-m", __name__)
        Path(folder, "index.cwasm").replace(path)


def _step(what: str, folder: str, *arguments: str) -> None:
    started = time.monotonic()
    env = os.environ | {"VIRTUAL_ENV": folder}  # or componentize-py searches all the installed packages
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as child:
        while child.returncode is None:
            print(f"  step {what}: {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
            with suppress(subprocess.TimeoutExpired):
                output, _ = child.communicate(timeout=_SECONDS_BETWEEN_LINES)
    if child.returncode:
        cause = " ".join(output.split())[-500:] or f"exit status {child.returncode}"
        raise PulseError(
            f"the Python sandbox did not build ({cause}); it needs 1 GB of memory and 200 MB of disk"
        )


def _compile() -> None:
    from wasmtime.component import Component

    Path("index.cwasm").write_bytes(Component.from_file(_engine(), "index.wasm").serialize())


if __name__ == "__main__":
    _compile()
