"""A peer's folder: its identity, its run, and what it has promised as a voter."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from blake3 import blake3
from filelock import FileLock, Timeout

from pulse_swarm.disk import TEMPORARY_SUFFIX, sync_folder, write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.paxos import Votes
from pulse_swarm.protocol.spec import Run, SignedSpec
from pulse_swarm.protocol.wire import BadMessage, M, Message, NewerFormat, decode

# A release that stores a new field raises this, or an older one would take the log for damaged and cut it.
FORMAT = 1
PRIVATE = 0o600


def read_key(path: Path) -> Identity:
    try:
        return Identity.from_libp2p(path.read_bytes())
    except BadMessage:
        raise PulseError(f"the key {path} is damaged; restore it from a backup") from None


def create_key(path: Path) -> Identity:
    identity = Identity(secrets.token_bytes(32))
    write_atomically(path, identity.to_libp2p(), PRIVATE)
    return identity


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
        number = self._format.read_bytes().strip()
        if number.isdigit() and int(number) > FORMAT:
            raise NewerFormat(f"the folder {self.path}")
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the home if need be, and hold it. The kernel frees the lock when the process dies."""
        if self.path.exists() and not self.path.is_dir():
            raise PulseError(f"{self.path} is a file; name a folder")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        known = self.exists()
        lock = FileLock(self.path / "lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise HomeInUse(f"another peer is using {self.path}; stop it, or name another --home") from None
        try:
            if known:
                for leftover in self.path.glob(f".*.????????{TEMPORARY_SUFFIX}"):
                    leftover.unlink()
            else:
                write_atomically(self._format, f"{FORMAT}\n".encode())
            if not self.key.exists():
                # Votes come first, so that a key with no votes beside it always means they were lost.
                self.save("votes", Votes())
                create_key(self.key)
            yield
        finally:
            lock.release()

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        sync_folder(self.path)

    def identity(self) -> Identity:
        return read_key(self.key)

    def save(self, name: str, message: Message) -> None:
        data = message.encode()
        write_atomically(self.path / name, data + blake3(data).digest(), PRIVATE)

    def load(self, name: str, kind: type[M]) -> M | None:
        """The record, or None if it is absent or damaged."""
        try:
            data = (self.path / name).read_bytes()
        except FileNotFoundError:
            return None
        return decode(data[:-32], kind) if blake3(data[:-32]).digest() == data[-32:] else None

    def run(self, expected: bytes | None = None) -> Run | None:
        signed = self.load("spec", SignedSpec)
        run = Run.open(signed) if signed else None
        if run and expected not in (None, run.id):
            raise PulseError(f"{self.path} belongs to another run; name a new folder with --home")
        return run
