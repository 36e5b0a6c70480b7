"""Writes that a crash or a full disk leaves either whole or absent."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

TEMPORARY_SUFFIX = ".tmp"


def sync_folder(path: Path) -> None:
    """Make a folder's entries, and so a rename within it, survive power loss. Likewise a file's bytes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a free name. The file or folder made there becomes `path`, if the block ends without an error."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")
    try:
        yield temporary
        sync_folder(temporary)
        os.replace(temporary, path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True) if temporary.is_dir() else temporary.unlink(
            missing_ok=True
        )
    sync_folder(path.parent)


@contextmanager
def atomic_file(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    with atomic_path(path) as temporary, open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
        yield file


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    with atomic_file(path, mode) as file:
        file.write(data)
