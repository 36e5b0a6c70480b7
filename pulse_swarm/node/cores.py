"""Sharing cores among the trainers on one machine: two that each take them all slow a step many times over."""

import fcntl
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import torch


class CoreShare:
    """Each trainer holds a lock on a file of its own, and counts the locked files."""

    def __init__(self) -> None:
        self._cores = torch.get_num_threads()
        self._folder = Path(tempfile.gettempdir()) / f"pulse-swarm-trainers-{os.getuid()}"
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            descriptor, name = tempfile.mkstemp(dir=self._folder)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.rename(name, f"{name}.lock")

    def apply(self) -> None:
        if "OMP_NUM_THREADS" not in os.environ:
            trainers = sum(map(_is_held, self._folder.glob("*.lock")))
            torch.set_num_threads(max(1, self._cores // max(1, trainers)))


def _is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
