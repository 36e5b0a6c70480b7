"""Reading a home that must not be changed: a read-only one, or another peer's."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pulse_swarm.storage.home import KEPT, Home

_COPIED = ("pulse-swarm-home", "spec", "log.sqlite", "log.sqlite-wal", "figures.sqlite", KEPT)


@contextmanager
def borrowed(home: Home) -> Iterator[Home]:
    """A temporary home with copies of the records, and a link to each whole payload. It has no identity."""
    with TemporaryDirectory(prefix="pulse-swarm-") as folder:
        copy = Home(Path(folder))
        for name in _COPIED:
            with suppress(FileNotFoundError):
                shutil.copyfile(home.path / name, copy.path / name)
        copy.payloads.mkdir()
        for path in home.payloads.glob("?" * 64):
            (copy.payloads / path.name).symlink_to(path.absolute())
        yield copy
