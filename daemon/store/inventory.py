"""The supervisor's record of the store: which objects are sound, and when each was last used."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.stamp import Stamp, stamp_at

_USE_PRECISION_SECONDS = 2


class Entry(NamedTuple):
    stamp: Stamp
    used: float


class Inventory:
    def __init__(self, catalog: Catalog, store: Store) -> None:
        self.store = store
        self.entries = catalog.table("objects", Entry)

    def __contains__(self, key: str) -> bool:
        return key in self.entries.rows

    def register(self, key: str) -> None:
        """Record an object that a builder has just written or verified."""
        if stamp := stamp_at(self.store.path(key)):
            self.entries[key] = Entry(stamp, time.time())

    def touch(self, keys: Iterable[str]) -> None:
        now = time.time()
        for key in keys:
            entry = self.entries.get(key)
            if entry and now - entry.used > _USE_PRECISION_SECONDS:
                self.entries[key] = entry._replace(used=now)

    def remove(self, key: str) -> None:
        self.store.remove(key)
        self.entries.pop(key, None)

    @property
    def size(self) -> int:
        return sum([entry.stamp[0] for entry in self.entries.rows.values()])
