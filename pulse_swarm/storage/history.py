"""A peer's copy of the log: every certificate in SQLite, and the chain that they add up to."""

import logging
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from pulse_swarm.disk import write_atomically
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.exchanges import PATCH_BYTES_PER_PARAMETER
from pulse_swarm.protocol.rate_scale import RateScale
from pulse_swarm.protocol.records import Anchor, Certificate, Commit, Seal, SignedAmendment, Version
from pulse_swarm.protocol.retention import KeptVersion
from pulse_swarm.protocol.spec import Run
from pulse_swarm.protocol.wire import BadMessage, decode

log = logging.getLogger(__name__)

_LEAST_ROOM = 1 << 20
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS certificates (round INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS seal (only INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS reopening (only INTEGER PRIMARY KEY, data BLOB NOT NULL);
"""


def _is_damage(error: Exception) -> bool:
    """Not a full disk, a lock or a permission, which leave the file as good as it was."""
    name = getattr(error, "sqlite_errorname", None)
    # A flipped bit in the stored schema gives the plain SQLITE_ERROR, as "no such column".
    return name in (None, "SQLITE_ERROR") or str(name).startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def _cause(path: Path, error: Exception) -> str:
    """SQLite says "disk I/O error" when it has no room for its index of the journal."""
    if shutil.disk_usage(path.parent).free < _LEAST_ROOM:
        return "the disk is full; free some space"
    return f"{error}; check that its disk has room, and that it is writable and not in use"


class History:
    """Nothing enters the chain before it is checked and on disk. A failed write is an OSError."""

    def __init__(self, path: Path, run: Run) -> None:
        self.chain = Chain(run)
        self.anchors: list[Anchor] = []  # that commits have named
        self.kept: dict[int, Anchor] = {}  # old versions that a server keeps, each as an anchor of its own
        self._skipped = 0  # rounds of which a reader that began at a bookmark has no certificates
        self._skipped_versions: dict[int, Version] = {}
        self._doubt = path.with_suffix(".doubt")
        if not path.exists():
            write_atomically(self._doubt, b"")
        self._path = path
        try:
            self._db = sqlite3.connect(path, isolation_level=None)
            self._load()
        except (sqlite3.DatabaseError, BadMessage, TypeError) as error:
            if not _is_damage(error):
                raise OSError(f"cannot open {path}: {_cause(path, error)}") from error
            self._salvage(path)

    def _load(self) -> None:
        self._db.executescript(_SCHEMA)
        for certificate in self.certificates(0):
            self.chain.check(certificate)
            self._extend(certificate.commit)
        for (data,) in self._db.execute("SELECT data FROM seal").fetchall():
            seal = decode(data, Seal)
            if seal.version.round == self.chain.round:
                self.chain.check_seal(seal)
                self.chain.seal = seal
        for (data,) in self._db.execute("SELECT data FROM reopening").fetchall():
            if self.chain.reopens(amendment := decode(data, SignedAmendment)):
                self.chain.reopening = amendment

    def _salvage(self, path: Path) -> None:
        """Move the certificates that checked into a new file; the rest come from other peers."""
        log.warning("%s is damaged after round %d; fetching the rest from peers", path, self.chain.round)
        write_atomically(self._doubt, b"")
        rows = []
        if self.chain.round:
            query = "SELECT round, data FROM certificates WHERE round = ?"
            rows = [self._db.execute(query, (round + 1,)).fetchone() for round in range(self.chain.round)]
        self._db.close()
        path.replace(path.with_suffix(".damaged"))
        for suffix in ("-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        self._db = sqlite3.connect(path, isolation_level=None)
        self._db.executescript(_SCHEMA + "BEGIN;")
        self._db.executemany("INSERT INTO certificates VALUES (?, ?)", rows)
        self._db.execute("COMMIT")

    @property
    def intact(self) -> bool:
        """False from when the log is found damaged or missing until `vouch`, across restarts."""
        return not self._doubt.exists()

    def vouch(self) -> None:
        self._doubt.unlink(missing_ok=True)

    def hurry(self) -> None:
        """For a log that is thrown away after use, and so need not wait for the disk."""
        self._db.execute("PRAGMA synchronous = OFF")

    def skip(self, versions: Iterable[Version]) -> None:
        """Go on from where `chain` has been set to, knowing only these versions of the rounds before."""
        self._skipped = self.chain.round
        self._skipped_versions = {version.round: version for version in versions}

    def genuine(self, versions: Iterable[KeptVersion]) -> dict[int, Anchor]:
        """The kept versions that have a patch and match this log's seals. A patch is checked when it is applied."""
        largest, found = self.chain.run.spec.max_size(PATCH_BYTES_PER_PARAMETER), {}
        for kept in versions:
            if kept.patch and kept.patch.size <= largest:
                sealed = self.kept.get(kept.round) or self.version(kept.round)
                if sealed and sealed.digest == kept.digest:
                    found[kept.round] = Anchor(round=kept.round, digest=kept.digest, payload=kept.patch)
        return found

    def note_kept(self, versions: Iterable[KeptVersion]) -> None:
        self.kept = self.genuine(versions)

    def close(self) -> None:
        self._db.close()

    def _write(self, table: str, key: int, data: bytes) -> None:
        try:
            self._db.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", (key, data))
        except sqlite3.DatabaseError as error:
            raise OSError(f"cannot write the log: {_cause(self._path, error)}") from error

    def _extend(self, commit: Commit) -> None:
        before = self.chain.anchor
        self.chain.extend(commit)
        if self.chain.anchor and self.chain.anchor != before and self.chain.rolled_back != commit.round:
            self.anchors.append(self.chain.anchor)

    def add(self, record: Certificate | Seal | SignedAmendment) -> bool:
        """Whether the record was the next one. Raises BadMessage if it claims to be and is forged."""
        chain = self.chain
        if isinstance(record, Seal):
            if record.version.round != chain.round or chain.seal:
                return False
            chain.check_seal(record)
            self._write("seal", 0, record.encode())
            chain.seal = record
        elif isinstance(record, Certificate):
            if record.commit.round != chain.round + 1:
                return False
            chain.check(record)
            self._write("certificates", record.commit.round, record.encode())
            self._extend(record.commit)
        elif chain.reopens(record):
            self._write("reopening", 0, record.encode())
            chain.reopening = record
        else:
            return False
        return True

    def encoded(self, after: int) -> Iterator[bytes]:
        query = "SELECT round, data FROM certificates WHERE round > ? ORDER BY round LIMIT 1"
        while row := self._db.execute(query, (after,)).fetchone():
            after = row[0]
            yield row[1]

    def certificates(self, after: int) -> Iterator[Certificate]:
        return (decode(data, Certificate) for data in self.encoded(after))

    def commits(self, after: int) -> Iterator[Commit]:
        return (certificate.commit for certificate in self.certificates(after))

    def commit(self, round: int) -> Commit:
        return next(self.commits(round - 1))

    def certificate(self, round: int) -> Certificate | None:
        return next(self.certificates(round - 1), None) if round > self._skipped else None

    def version(self, round: int) -> Version | None:
        """The round's version, if it is sealed."""
        if round < self._skipped:
            return self._skipped_versions.get(round)
        if round < self.chain.round:
            return self.commit(round + 1).sealed
        return self.chain.seal.version if self.chain.seal and round == self.chain.round else None

    def digest(self, round: int) -> bytes | None:
        """The digest of the round's weights, if it is sealed. Round 0 is the base model."""
        sealed = self.version(round) if round else self.chain.run.spec.model
        return sealed.digest if sealed else None

    def rate_scale(self, round: int) -> RateScale:
        """The one that is in force in a round, once the round before is sealed."""
        before = self.version(round - 1) if round > 1 else None
        return before.scale if before else RateScale()

    def versions_back(self, round: int) -> Iterator[Version]:
        """The sealed version of a round, then the one that its patch starts from, and so on."""
        while version := self.version(round):
            yield version
            round = version.base
