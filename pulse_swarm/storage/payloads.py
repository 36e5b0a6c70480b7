"""Payloads on disk, named by content. A payload's id covers its size and the hash of each chunk."""

import errno
import io
import logging
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from blake3 import blake3

from pulse_swarm.concurrency import Notice
from pulse_swarm.disk import TEMPORARY_SUFFIX, sync_folder
from pulse_swarm.protocol.spec import Ref

log = logging.getLogger(__name__)

MIN_CHUNK = 128 * 1024
MAX_CHUNKS = 32768  # so that the chunk hashes of any payload fit in one reply of 1 MiB
HASH = 32
RESERVE = 4 * 1024 * 1024  # left free, so that a store that fills its disk does not stop the log

# These say nothing about the file. Any other failure to read a payload means that it is lost.
PASSING_ERRORS = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EINTR, errno.EAGAIN}

T = TypeVar("T")


def chunk_size(size: int) -> int:
    """The least power of two, from MIN_CHUNK up, that cuts a payload into no more than MAX_CHUNKS."""
    return MIN_CHUNK << (max(0, size - 1) // (MIN_CHUNK * MAX_CHUNKS)).bit_length()


def chunk_count(size: int) -> int:
    return -(-size // chunk_size(size))


def name_payload(size: int, hashes: bytes) -> Ref:
    digest = blake3(size.to_bytes(8) + hashes, derive_key_context="pulse-swarm payload 1").digest()
    return Ref(id=digest, size=size)


def hash_chunks(path: Path) -> bytes:
    with path.open("rb") as file:
        step = chunk_size(os.fstat(file.fileno()).st_size)
        return b"".join(blake3(chunk).digest() for chunk in iter(lambda: file.read(step), b""))


def is_chunk(data: bytes, hashes: bytes, index: int) -> bool:
    return blake3(data).digest() == hashes[index * HASH : (index + 1) * HASH]


def _partial_name(ref: Ref) -> str:
    # With the size in the name, an offer of a true id and a false size cannot touch the true download.
    return f"{ref.id.hex()}.{ref.size}.part"


class _Metered(io.BufferedRandom):
    """A file that asks before it grows, so that its writer fails before it has given anything up."""

    def __init__(self, path: Path, grow: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path, "w+"))
        self._grow = grow

    def write(self, data: Any) -> int:
        self._grow(self.tell() + memoryview(data).nbytes)
        return super().write(data)


class Store:
    """Methods may block on the disk. Those that read a whole payload are safe to call from a thread."""

    def __init__(self, folder: Path, limit: int | None = None) -> None:
        self._folder, self._limit = folder, limit
        folder.mkdir(exist_ok=True)
        self._sizes: dict[str, int] = {}  # of whole payloads and partial ones, by file name
        self._used_at: dict[str, float] = {}
        self._hashes: dict[Ref, bytes] = {}
        self._claiming = threading.Lock()
        # Parts of a peer add functions to these lists, which the pruner calls to learn what must stay.
        self.in_use: list[Callable[[], Iterable[Ref]]] = []  # payloads that are in use, and are never pruned
        self.patch_trouble = Notice("patches can be stored again")  # a voter tells the other peers of it
        self.preferred: list[Callable[[], Iterable[Ref]]] = []  # those that only a shortage of room may cost
        for path in folder.iterdir():
            if not path.is_file():  # such as lost+found, when the folder is a disk of its own
                continue
            if path.suffix == TEMPORARY_SUFFIX:
                path.unlink()
            else:
                self._note(path, path.stat().st_size)

    def _note(self, path: Path, size: int) -> None:
        self._used_at[path.name] = time.monotonic()
        self._sizes[path.name] = size

    def _forget(self, name: str) -> None:
        self._sizes.pop(name, None)
        self._used_at.pop(name, None)
        (self._folder / name).unlink(missing_ok=True)

    def path(self, ref: Ref) -> Path:
        return self._folder / ref.id.hex()

    def holds(self, ref: Ref) -> bool:
        return self._sizes.get(ref.id.hex()) == ref.size

    @property
    def used(self) -> int:
        return sum(list(self._sizes.values()))

    def _excess(self, size: int) -> str | None:
        if self._limit is not None and self.used + size > self._limit:
            return f"the payload store has reached --max-disk ({self._limit} bytes); raise it"
        return None

    def shortage(self, size: int) -> str | None:
        """Why `size` more bytes do not fit, if they don't."""
        if reason := self._excess(size):
            return reason
        if shutil.disk_usage(self._folder).free < size + RESERVE:
            return "the disk is full; free some space"
        return None

    def require(self, size: int) -> None:
        if reason := self.shortage(size):
            raise OSError(errno.ENOSPC, reason)

    def _claim(self, name: str, size: int) -> None:
        """Count a file that is not in the store yet against the limit."""
        more = size - self._sizes.get(name, 0)
        if more > 0:
            with self._claiming:
                if reason := self._excess(more):
                    raise OSError(errno.ENOSPC, reason)
                self._sizes[name] = size

    def add(self, write: Callable[[BinaryIO], T]) -> tuple[Ref, T]:
        """Store what `write` writes, durably, and return its name and `write`'s result.
        A write that would pass the limit raises OSError."""
        name = f"{secrets.token_hex(8)}{TEMPORARY_SUFFIX}"
        try:
            with _Metered(self._folder / name, lambda size: self._claim(name, size)) as file:
                result = write(file)
            return self.take(self._folder / name), result
        finally:
            self._forget(name)

    def take(self, path: Path) -> Ref:
        """Move a file that is on the same disk into the store."""
        try:
            self._claim(path.name, path.stat().st_size)
            hashes = hash_chunks(path)
            ref = name_payload(path.stat().st_size, hashes)
            self.adopt(path, ref, hashes)
        finally:
            self._sizes.pop(path.name, None)
        return ref

    def _partial_path(self, ref: Ref) -> Path:
        return self._folder / _partial_name(ref)

    def has_partial(self, ref: Ref) -> bool:
        path = self._partial_path(ref)
        return path.name in self._sizes and path.exists()

    def partial(self, ref: Ref) -> Path:
        """The file that a download fills. It counts against the limit in full from the start."""
        path = self._partial_path(ref)
        with self._claiming:
            if path.name not in self._sizes:
                self.require(ref.size)
            self._note(path, ref.size)
        with path.open("ab") as file:
            file.truncate(ref.size)
        return path

    def adopt(self, path: Path, ref: Ref, hashes: bytes) -> None:
        with path.open("rb") as file:
            os.fsync(file.fileno())
        path.replace(self.path(ref))
        sync_folder(self._folder)
        self._hashes[ref] = hashes
        with self._claiming:
            self._note(self.path(ref), ref.size)
            self._sizes.pop(path.name, None)
        self._used_at.pop(path.name, None)

    def cached_hashes(self, ref: Ref) -> bytes | None:
        return self._hashes.get(ref) if self.holds(ref) else None

    def verify(self, ref: Ref) -> bytes | None:
        """Read the whole payload and return its chunk hashes. A damaged one becomes a partial download.

        Raises OSError if it cannot tell for now.
        """
        if not self.holds(ref):
            return None
        try:
            hashes = hash_chunks(self.path(ref))
        except OSError as error:
            if error.errno in PASSING_ERRORS:
                raise
            hashes = None
        if hashes is None or name_payload(ref.size, hashes) != ref:
            self.discard(ref)
            return None
        self._hashes[ref] = hashes
        self._note(self.path(ref), ref.size)
        return hashes

    def discard(self, ref: Ref) -> None:
        log.warning("the stored payload %s is damaged; fetching it again", ref.id.hex()[:12])
        path = self.path(ref)
        try:
            part = path.replace(self._partial_path(ref))
            self._note(part, part.stat().st_size)
        except FileNotFoundError:
            pass
        self._forget(path.name)

    def sweep(self, keep: Iterable[Ref], idle_seconds: float) -> None:
        """Delete payloads, whole or partial, that are not in `keep` and have lain idle."""
        before = time.monotonic() - idle_seconds
        kept = {name for ref in keep for name in (ref.id.hex(), _partial_name(ref))}
        for name, at in list(self._used_at.items()):
            if name not in kept and at <= before:
                self._forget(name)
        for ref in [ref for ref in list(self._hashes) if not self.holds(ref)]:
            del self._hashes[ref]
