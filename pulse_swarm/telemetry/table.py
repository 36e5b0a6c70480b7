"""A table of messages in a server's figures.sqlite. If the file is damaged or full, only telemetry is lost."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Generic

from pulse_swarm.protocol.wire import BadMessage, M, decode, unpack

Key = int | bytes


class Table(Generic[M]):
    def __init__(self, path: Path, name: str, kind: type[M], key: str = "round INTEGER") -> None:
        self._path, self._name, self._kind, self._key = path, name, kind, key.split()[0]
        self._schema = f"CREATE TABLE IF NOT EXISTS {name} ({key} PRIMARY KEY, data BLOB NOT NULL)"

    def put(self, rows: Mapping[Any, M]) -> bool:
        """Whether they were written."""
        values = [(key, message.encode()) for key, message in rows.items()]
        return self._execute(f"REPLACE INTO {self._name} VALUES (?, ?)", values) is not None

    def drop_up_to(self, key: Key) -> None:
        self._execute(f"DELETE FROM {self._name} WHERE {self._key} <= ?", [(key,)])

    def fields_in(self, table: str) -> list[dict[str, Any]]:
        """The fields of every message in another table of the file, for migrating it."""
        found = []
        for (data,) in self._read(f"SELECT CAST(data AS BLOB) FROM {table}", ()):
            with suppress(BadMessage):
                match unpack(data):
                    case (_, _, dict(fields)):
                        found.append(fields)
        return found

    def drop_tables(self, *tables: str) -> None:
        for table in tables:
            self._execute(f"DROP TABLE IF EXISTS {table}", [()])

    def get(self, key: Key) -> M | None:
        return next(iter(self._select("=", key, 1)), None)

    def after(self, key: Key, limit: int) -> list[M]:
        return self._select(">", key, limit)

    def _select(self, relation: str, key: Key, limit: int) -> list[M]:
        query = f"SELECT CAST(data AS BLOB) FROM {self._name} WHERE {self._key} {relation} ?"
        found = []
        for (data,) in self._read(f"{query} ORDER BY {self._key} LIMIT ?", (key, limit)):
            with suppress(BadMessage):
                found.append(decode(data, self._kind))
        return found

    def _read(self, query: str, values: tuple[object, ...]) -> list[Any]:
        return (self._execute(query, [values]) if self._path.exists() else None) or []

    def _execute(self, statement: str, values: Sequence[tuple[object, ...]]) -> list[Any] | None:
        try:
            with closing(sqlite3.connect(self._path, timeout=0)) as db:
                db.executescript(f"PRAGMA synchronous = OFF; {self._schema}")
                with db:
                    return [row for each in values for row in db.execute(statement, each).fetchall()]
        except sqlite3.OperationalError:  # full, locked, read-only, or no such table
            pass
        except sqlite3.DatabaseError:
            with suppress(OSError):
                self._path.unlink()
        return None
