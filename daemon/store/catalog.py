"""What was built from which files. It lives in memory, and SQLite carries it across restarts.

Everything in it can be found again from the inputs and the store. So a damaged catalog is
replaced, and a save that fails is tried again later.
"""

import logging
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import Any, TypeVar

import msgpack

from shardfeed.daemon.problems import Problem, error, warning

log = logging.getLogger(__name__)
T = TypeVar("T")
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_READONLY_DBMOVED")


class Table(MutableMapping[str, T]):
    """A dict of tuples that remembers which keys changed."""

    def __init__(self, rows: dict[str, T]) -> None:
        self.rows = rows
        self.changed: set[str] = set()

    def __getitem__(self, key: str) -> T:
        return self.rows[key]

    def __setitem__(self, key: str, value: T) -> None:
        if self.rows.get(key) != value:
            self.rows[key] = value
            self.changed.add(key)

    def __delitem__(self, key: str) -> None:
        del self.rows[key]
        self.changed.add(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)


class Catalog:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "catalog.sqlite"
        self._tables: dict[str, Table[Any]] = {}
        self._database: sqlite3.Connection | None = None
        self._inode = 0
        self.problem: Problem | None = None
        try:
            self._loaded = self._load()
        except (sqlite3.Error, ValueError, TypeError) as failure:
            self._loaded = {}
            self._failed(failure)

    def table(self, name: str, record: Callable[..., T]) -> Table[T]:
        """The rows saved under `name`. A record is saved as its fields, in order."""
        rows = {key: record(*fields) for key, fields in self._loaded.pop(name, {}).items()}
        self._tables[name] = Table(rows)
        return self._tables[name]

    def save(self) -> None:
        if not any(table.changed for table in self._tables.values()):
            return
        try:
            if self._database and not (
                self._path.exists() and self._path.stat().st_ino == self._inode
            ):
                raise ValueError("it was removed or replaced")
            with self._connect() as database:
                for name, table in self._tables.items():
                    for key in table.changed:
                        _save_row(database, name, key, table.get(key))
        except (sqlite3.Error, ValueError) as failure:
            self._failed(failure)
            return
        self.problem = None
        for table in self._tables.values():
            table.changed.clear()

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _connect(self) -> sqlite3.Connection:
        if self._database is None:
            self._database = sqlite3.connect(self._path, timeout=0.2)
            # Exclusive, so that SQLite needs no mapped index: a full disk would make that a SIGBUS.
            self._database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                "PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS records (kind TEXT, key BLOB, value BLOB,"
                " checksum INTEGER, PRIMARY KEY (kind, key)) WITHOUT ROWID"
            )
            self._inode = self._path.stat().st_ino
        return self._database

    def _load(self) -> dict[str, dict[str, Any]]:
        database = self._connect()
        if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise ValueError("SQLite's own check fails")
        loaded: dict[str, dict[str, Any]] = {}
        for name, key, value, checksum in database.execute("SELECT * FROM records"):
            if _checksum(name, key, value) != checksum:
                raise ValueError("a record does not match its checksum")
            fields = msgpack.unpackb(value, use_list=False, unicode_errors="surrogateescape")
            loaded.setdefault(name, {})[os.fsdecode(key)] = fields
        return loaded

    def _failed(self, failure: Exception) -> None:
        self.close()
        code = getattr(failure, "sqlite_errorname", "SQLITE_CORRUPT")
        if not code.startswith(_DAMAGE) and code != "SQLITE_IOERR_SHORT_READ":
            remedy = "Check the free space and permissions of server.state_dir"
            self.problem = error(self._path, f"the catalog cannot be saved ({failure})", remedy)
            return
        log.warning(
            "%s", warning(self._path, f"the catalog is damaged ({failure})", "It is being rebuilt")
        )
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        for table in self._tables.values():
            table.changed.update(table)


def _save_row(database: sqlite3.Connection, name: str, key: str, record: object) -> None:
    raw_key = os.fsencode(key)
    if record is None:
        database.execute("DELETE FROM records WHERE kind = ? AND key = ?", (name, raw_key))
        return
    value = msgpack.packb(record, unicode_errors="surrogateescape")
    row = (name, raw_key, value, _checksum(name, raw_key, value))
    database.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", row)


def _checksum(name: str, key: bytes, value: bytes) -> int:
    return zlib.crc32(str(name).encode() + key + value)
