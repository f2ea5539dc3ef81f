"""The catalog: what was built from which files. It lives in memory, and is saved in SQLite.

Everything in it can be found again from the inputs and the store. So a damaged catalog is
replaced, and a save that fails is tried again later.

A record is a frozen dataclass, and is saved by the names of its fields. So a field can be added
anywhere, with a default, and one that this release does not know is ignored. A row that does not
decode is dropped, and what it described is built again. A NamedTuple within a record is saved by
position, which suits only layouts that are frozen, such as `Stamp` and `Shard`.
"""

import logging
import os
import sqlite3
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgpack
from pydantic import TypeAdapter, ValidationError

from shardfeed.daemon.problems import Problem, error, warning
from shardfeed.daemon.store.folder import FILE_MODE
from shardfeed.daemon.store.format_1 import named_rows
from shardfeed.protocol.text import listed

log = logging.getLogger(__name__)
T = TypeVar("T")
_DAMAGE_CODES = (
    "SQLITE_CORRUPT",
    "SQLITE_NOTADB",
    "SQLITE_ERROR",
    "SQLITE_READONLY_DBMOVED",
    "SQLITE_IOERR_SHORT_READ",
)


class CatalogTable(dict[str, T]):
    """A dict that remembers which keys changed. Change it only by `[key] =` and `del`."""

    def __init__(self, records: dict[str, T]) -> None:
        super().__init__(records)
        self.changed: set[str] = set()

    def __setitem__(self, key: str, value: T) -> None:
        if self.get(key) != value:
            super().__setitem__(key, value)
            self.changed.add(key)

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        self.changed.add(key)


class Catalog:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "catalog.sqlite"
        self._tables: dict[str, CatalogTable[Any]] = {}
        self._database: sqlite3.Connection | None = None
        self._inode = 0
        self._migrated: set[tuple[str, str]] = set()
        """The table and key of each row that was read in format 1, and so must be saved again."""
        self.problem: Problem | None = None
        """Why the last save failed, if it did."""
        try:
            self._loaded = self._load()
        except (sqlite3.Error, ValueError, TypeError) as failure:
            self._loaded = {}
            self._handle_failure(failure)

    def table(self, name: str, record: type[T]) -> CatalogTable[T]:
        """Return the records that are saved under `name`. Call this only once for each name."""
        rows, records = self._loaded.pop(name, {}), {}
        decode = TypeAdapter(record).validate_python
        for key, row in rows.items():
            with suppress(ValidationError):
                records[key] = decode(row)
        table = self._tables[name] = CatalogTable(records)
        table.changed = {key for key in rows if key not in records or (name, key) in self._migrated}
        if dropped := rows.keys() - records.keys():
            cause = f"the record of {listed(sorted(dropped))} in its table {name} cannot be read"
            log.warning("%s", warning(self._path, cause, "It is being rebuilt"))
        return table

    def save(self) -> None:
        """Write the records that have changed. After a failure, the next call writes them again."""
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
        except (sqlite3.Error, ValueError, OSError) as failure:
            self._handle_failure(failure)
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
            # SQLite would open a new file to all users. Its WAL takes this file's mode.
            with suppress(OSError):
                self._path.touch(FILE_MODE, exist_ok=False)
            self._database = sqlite3.connect(self._path, timeout=0.2)
            # With an exclusive lock SQLite maps no index file, which on a full disk would be a SIGBUS.
            self._database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                "PRAGMA synchronous = NORMAL; PRAGMA fullfsync = ON;"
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
            key, row = os.fsdecode(key), _unpack_row(value)
            if isinstance(row, tuple):
                for table, named in named_rows(name, key, row).items():
                    loaded.setdefault(table, {})[key] = named
                    self._migrated.add((table, key))
            else:
                loaded.setdefault(name, {})[key] = row
        return loaded

    def _handle_failure(self, failure: Exception) -> None:
        """Delete a damaged catalog, so that the next save writes it whole. Report other failures."""
        self.close()
        code = getattr(failure, "sqlite_errorname", "SQLITE_CORRUPT")
        if isinstance(failure, OSError) or not code.startswith(_DAMAGE_CODES):
            remedy = "Check the free space and permissions of server.state_dir"
            self.problem = error(self._path, f"the catalog cannot be saved ({failure})", remedy)
            return
        log.warning(
            "%s", warning(self._path, f"the catalog is damaged ({failure})", "It is being rebuilt")
        )
        for suffix in ("", "-wal", "-shm"):
            with suppress(OSError):  # if the file cannot be removed, the next save reports that
                os.unlink(f"{self._path}{suffix}")
        for table in self._tables.values():
            table.changed.update(table)


def _unpack_row(value: bytes) -> Any:
    """Decode a row. If it cannot be read, return None, which no type of record accepts."""
    try:
        return msgpack.unpackb(value, use_list=False, unicode_errors="surrogateescape")
    except ValueError:
        return None


def _save_row(database: sqlite3.Connection, name: str, key: str, record: object) -> None:
    raw_key = os.fsencode(key)
    if record is None:
        database.execute("DELETE FROM records WHERE kind = ? AND key = ?", (name, raw_key))
        return
    value = msgpack.packb(record, default=vars, unicode_errors="surrogateescape")
    row = (name, raw_key, value, _checksum(name, raw_key, value))
    database.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", row)


def _checksum(name: str, key: bytes, value: bytes) -> int:
    return zlib.crc32(str(name).encode() + key + value)
