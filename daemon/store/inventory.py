"""The supervisor's record of the store: which objects are sound, and when each was last used."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardfeed.daemon.clock import Clock
from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.files import Stamp, stamp_at

_USE_PRECISION_SECONDS = 2


@dataclass(frozen=True)
class Entry:
    stamp: Stamp
    """The object's stamp when it was last known to be sound."""
    used: float
    """The time of its last use, on the wall clock. Retention counts from then."""


class Inventory:
    def __init__(self, catalog: Catalog, store: Store, wall_clock: Clock) -> None:
        self.store, self._wall_clock = store, wall_clock
        self.entries = catalog.table("objects", Entry)
        self.damage_reported = False
        """Whether a reader has met a damaged object since the last audit began."""
        self.is_audited = False
        """Whether an audit has succeeded since the start. Until then, `entries` may lack an object."""

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def is_verified(self, key: str, stamp: Stamp) -> bool:
        """Return whether the object was found sound when it had this stamp."""
        entry = self.entries.get(key)
        return entry is not None and entry.stamp == stamp

    def register(self, key: str) -> bool:
        """Record an object that has just been written or verified. Return whether it is there."""
        if stamp := stamp_at(self.store.path(key)):
            self.entries[key] = Entry(stamp, self._wall_clock())
        return stamp is not None

    def touch(self, keys: Iterable[str]) -> None:
        """Note that these objects are in use, which puts off their expiry."""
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
