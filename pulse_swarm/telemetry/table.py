"""A table of messages in a hub's figures.sqlite. A file that is damaged or cannot be written loses figures only."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Generic

from pulse_swarm.protocol.wire import BadMessage, M, decode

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

    def get(self, key: Key) -> M | None:
        return next(iter(self._select("=", key, 1)), None)

    def after(self, key: Key, limit: int) -> list[M]:
        return self._select(">", key, limit)

    def _select(self, relation: str, key: Key, limit: int) -> list[M]:
        query = f"SELECT CAST(data AS BLOB) FROM {self._name} WHERE {self._key} {relation} ?"
        found = []
        if self._path.exists():
            for (data,) in self._execute(f"{query} ORDER BY {self._key} LIMIT ?", [(key, limit)]) or ():
                with suppress(BadMessage):
                    found.append(decode(data, self._kind))
        return found

    def _execute(self, statement: str, values: Sequence[tuple[object, ...]]) -> list[Any] | None:
        try:
            with closing(sqlite3.connect(self._path, timeout=0)) as db:
                db.executescript(f"PRAGMA synchronous = OFF; {self._schema}")
                with db:
                    return [row for each in values for row in db.execute(statement, each).fetchall()]
        except sqlite3.OperationalError:  # full, locked or read-only
            pass
        except sqlite3.DatabaseError:
            with suppress(OSError):
                self._path.unlink()
        return None
