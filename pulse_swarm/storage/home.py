"""A peer's folder: its identity, its run, and what it has promised as a voter."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from blake3 import blake3
from filelock import FileLock, Timeout

from pulse_swarm.disk import TEMPORARY_SUFFIX, sync_folder, write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.paxos import Votes
from pulse_swarm.protocol.spec import CODEC, Run, SignedSpec
from pulse_swarm.protocol.wire import BadMessage, M, Message, NewerFormat, decode

PRIVATE = 0o600
KEPT, FORK = "kept", "fork"  # records that several parts of a peer read
# What any peer may delete or replace in its home.
OWN_NAMES = (
    *("lock", "spec", "votes", "peers", "port", "parked", "log.sqlite", "log.doubt", "log.damaged"),
    *("figures.sqlite", "payloads", "model", "converted", "scratch", "bootstraps", "flags"),
    *(KEPT, FORK, "log.forked", "figures.forked", "seeded-starts", "verifying", "parts"),
    *("paused", "resting", "options.json"),
)


def read_key(path: Path) -> Identity:
    try:
        return Identity.from_libp2p(path.read_bytes())
    except BadMessage:
        raise PulseError(f"the key {path} is damaged; restore it from a backup") from None


def create_key(path: Path) -> Identity:
    identity = Identity(secrets.token_bytes(32))
    write_atomically(path, identity.to_libp2p(), PRIVATE)
    return identity


def _holds_something(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


class HomeInUse(PulseError):
    pass


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.key = path / "identity.key"
        self.owner_key = path / "owner.key"
        self.join_file = path / "join.txt"
        self.log = path / "log.sqlite"
        self.payloads = path / "payloads"
        self._format = path / "pulse-swarm-home"

    def exists(self) -> bool:
        if not self._format.is_file():
            return False
        if self._codec() > CODEC:
            raise NewerFormat(f"the folder {self.path}")
        return True

    def _codec(self) -> int:
        number = self._format.read_bytes().strip() if self._format.is_file() else b""
        return int(number) if number.isdigit() else 0

    def _refuse_foreign(self) -> None:
        taken = [name for name in OWN_NAMES if _holds_something(self.path / name)]
        # A home that was restored without its marker is known by a record's hash.
        if taken and not self._read("spec") and not self._read("votes") and not self.exists():
            raise PulseError(
                f"{self.path} is not a pulse-swarm home, and a peer would delete or replace its "
                f"{', '.join(taken)}; name a new or empty folder"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the home if need be, and hold it. The kernel frees the lock when the process dies."""
        if self.path.exists() and not self.path.is_dir():
            raise PulseError(f"{self.path} is a file; name a folder")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        known = self.exists()
        if not known:
            self._refuse_foreign()
        # The short wait is for `is_in_use`, which holds the lock for a moment.
        lock = FileLock(self.path / "lock", timeout=0.2, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise HomeInUse(f"another peer is using {self.path}; stop it, or name another --home") from None
        try:
            if known:
                for leftover in self.path.glob(f".*.????????{TEMPORARY_SUFFIX}"):
                    leftover.unlink()
            if self._codec() < CODEC:  # from here on, an earlier release might misread the home and spoil it
                write_atomically(self._format, f"{CODEC}\n".encode())
            if not self.key.exists():
                # Votes come first, so that a key with no votes beside it always means they were lost.
                self.save("votes", Votes())
                create_key(self.key)
            yield
        finally:
            lock.release()

    def is_in_use(self) -> bool:
        with suppress(Timeout), FileLock(self.path / "lock", blocking=False):
            return False
        return True

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        sync_folder(self.path)

    def set_log_aside(self) -> None:
        """For a history that has been given up. Its log and its telemetry stay, under other names."""
        for name in ("parked", "verifying", "log.sqlite-wal", "log.sqlite-shm"):
            self.remove(name)
        for path in filter(Path.exists, (self.path / "figures.sqlite", self.log)):
            path.replace(path.with_suffix(".forked"))

    def identity(self) -> Identity:
        return read_key(self.key)

    def save(self, name: str, message: Message) -> None:
        data = message.encode()
        write_atomically(self.path / name, data + blake3(data).digest(), PRIVATE)

    def load(self, name: str, *kinds: type[M]) -> M | None:
        """The record, or None if it is absent or damaged."""
        data = self._read(name)
        return decode(data, *kinds) if data else None

    def _read(self, name: str) -> bytes | None:
        try:
            data = (self.path / name).read_bytes()
        except (FileNotFoundError, IsADirectoryError):
            return None
        return data[:-32] if blake3(data[:-32]).digest() == data[-32:] else None

    def run(self, expected: bytes | None = None) -> Run | None:
        self.exists()  # which refuses the home of a newer release
        signed = self.load("spec", SignedSpec)
        run = Run.open(signed) if signed else None
        if run and expected not in (None, run.id):
            raise PulseError(f"{self.path} belongs to another run; name a new folder with --home")
        return run
