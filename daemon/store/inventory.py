"""The supervisor's record of the store: which objects are sound, and when each was last used."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.timing import Clock
from shardfeed.protocol.files import Stamp, stamp_at

_USE_PRECISION_SECONDS = 2


@dataclass(frozen=True)
class Entry:
    stamp: Stamp
    used: float


class Inventory:
    def __init__(self, catalog: Catalog, store: Store, wall_clock: Clock) -> None:
        self.store, self._wall_clock = store, wall_clock
        self.entries = catalog.table("objects", Entry)
        self.damage_reported = False
        """Whether a reader has met a damaged object since the last audit began."""
        self.is_audited = False
        """False at the start, and until an audit succeeds: an object may be there but not listed."""

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def is_verified(self, key: str, stamp: Stamp) -> bool:
        entry = self.entries.get(key)
        return entry is not None and entry.stamp == stamp

    def register(self, key: str) -> bool:
        """Record an object that a builder has just written or verified. False if it is not there."""
        if stamp := stamp_at(self.store.path(key)):
            self.entries[key] = Entry(stamp, self._wall_clock())
        return stamp is not None

    def touch(self, keys: Iterable[str]) -> None:
        now = self._wall_clock()
        for key in keys:
            entry = self.entries.get(key)
            if entry and now - entry.used > _USE_PRECISION_SECONDS:
                self.entries[key] = Entry(entry.stamp, now)

    def remove(self, key: str) -> None:
        self.store.remove(key)
        if key in self.entries:
            del self.entries[key]

    @property
    def size(self) -> int:
        return sum([entry.stamp.size for entry in self.entries.values()])
