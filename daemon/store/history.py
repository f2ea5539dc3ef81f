"""Earlier versions of the lists in the store, kept as their differences from later ones.

Each landing gives a new list of all shards, and a new manifest of val.bin. Kept whole, those would grow
with the square of the landings. So a version that is not in use is **folded**: it is replaced by a
**delta**, which has what sets it apart from a later version, its **base**. It is made whole again when it
is next asked for.

A delta expires as any object does. Its base was in service when it was made, and so outlasts it.

A version that no feeder has heard of is folded as soon as it is replaced, and nothing is synced. Any other
may be pinned. That is folded only when it has long been unused, once its delta and base are synced.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import msgpack

from shardfeed.daemon.store.inventory import Inventory
from shardfeed.daemon.store.objects import Entry, ListForm, Store
from shardfeed.protocol.objects import DamagedObjectError, digest_of, kind_of, version_of
from shardfeed.protocol.records import pack

DELTA_KIND, DELTA_FORMAT = "delta", 1
_SMALLEST_FOLDED_BYTES = 4096  # a smaller file takes as much of the disk
IDLE_SECONDS = 600
_OLDEST_SECONDS = 86_400
"""A version that has been unused for longer than this differs too much from the newest to be tried."""


class Delta(NamedTuple):
    format: int
    key: str
    base: str
    dropped: tuple[int, ...]
    """The indexes of the base's entries that this version lacks, in rising order."""
    added: tuple[tuple[int, Entry], ...]
    """The entries that the base lacks, each after its index in this version, in rising order."""
    references: tuple[str, ...]

    @classmethod
    def read(cls, store: Store, key: str) -> "Delta":
        return cls(
            *msgpack.unpackb(store.read(key), use_list=False, unicode_errors="surrogateescape")
        )

    def apply(self, entries: list[Entry]) -> None:
        """Turn the base's entries into those of this version."""
        for index in reversed(self.dropped):
            del entries[index]
        for index, entry in self.added:
            entries.insert(index, entry)


def references_of_delta(store: Store, key: str) -> tuple[str, ...]:
    return Delta.read(store, key).references


def store_delta(store: Store, form: ListForm, key: str, base: str, *, durable: bool) -> str | None:
    """Store a delta that gives `key` again, and return its own key, or None if it would save little."""
    own, others = _entries(store, form, key), _entries(store, form, base)
    own_set, others_set = set(own), set(others)
    dropped = tuple([index for index, entry in enumerate(others) if entry not in own_set])
    added = tuple([(index, entry) for index, entry in enumerate(own) if entry not in others_set])
    if 2 * len(added) > len(own):
        return None
    references = tuple(form.references(entry for _, entry in added))
    (delta := Delta(DELTA_FORMAT, key, base, dropped, added, references)).apply(
        again := list(others)
    )
    if digest_of(form.join(again)) != version_of(key):  # entries may have moved, or be listed twice
        return None
    stored = store.put(DELTA_KIND, pack(delta))
    for one in (base, stored) if durable else ():
        store.sync(one)
    return stored


@functools.lru_cache(maxsize=4)
def _entries(store: Store, form: ListForm, key: str) -> list[Entry]:
    return form.split(store.read(key))


class History:
    """The supervisor's record of which versions may be folded, and of how to get them back."""

    def __init__(self, inventory: Inventory, forms: Mapping[str, ListForm]) -> None:
        self._inventory, self._store, self.forms = inventory, inventory.store, forms
        self.newest: dict[str, str] = {}
        """The version that is in service, or was last, for each kind."""
        self._heard = {key for key in inventory.entries if kind_of(key) in forms}
        """The versions that may be pinned."""
        self._deltas: dict[str, Delta] = {}

    def note_use(self, key: str) -> None:
        """Note that a feeder is told of this object. If it is folded, make it whole."""
        if kind_of(key) in self.forms and key not in self._inventory:
            with suppress(DamagedObjectError):  # the audit drops what is damaged
                self._unfold(key)
        if kind_of(key) in self.forms and key in self._inventory:
            self._heard.add(key)

    def note_newest(self, key: str | None) -> None:
        """Note the version that is in service, and fold the one that it replaces if that is allowed."""
        if key is None or (replaced := self.newest.get(kind_of(key))) == key:
            return
        self.newest[kind_of(key)] = key
        if replaced and replaced not in self._heard and self._is_worth_folding(replaced):
            with suppress(DamagedObjectError):
                form = self.forms[kind_of(key)]
                self.replace(replaced, store_delta(self._store, form, replaced, key, durable=False))

    def idle_versions(self, now: float, needed: set[str]) -> list[str]:
        """Return the whole versions that are due to be folded against the newest.

        While a kind has no version in service, its newest may itself expire, and so is no base.
        """
        with_a_base = {kind for kind, key in self.newest.items() if key in needed}
        return [
            key
            for key, entry in self._inventory.entries.items()
            if kind_of(key) in with_a_base and key not in needed
            if IDLE_SECONDS < now - entry.used < _OLDEST_SECONDS and self._is_worth_folding(key)
        ]

    def replace(self, key: str, delta: str | None) -> None:
        if delta and self._inventory.register(delta):
            self._inventory.remove(key)

    def _is_worth_folding(self, key: str) -> bool:
        entry = self._inventory.entries.get(key)
        return entry is not None and entry.stamp.size >= _SMALLEST_FOLDED_BYTES

    def _unfold(self, key: str) -> None:
        if chain := self._chain_to(key):
            form = self.forms[kind_of(key)]
            entries = list(_entries(self._store, form, chain[0].base))
            for delta in chain:
                delta.apply(entries)
            self._inventory.register(self._store.put(kind_of(key), form.join(entries)))

    def _read_new_deltas(self) -> None:
        """Bring `_deltas` up to date. A damaged one is left to the audit, and the others still serve."""
        known, self._deltas = self._deltas, {}
        for key in [one for one in self._inventory.entries if kind_of(one) == DELTA_KIND]:
            try:
                self._deltas[key] = known.get(key) or Delta.read(self._store, key)
            except DamagedObjectError:
                self._inventory.damage_reported = True

    def _chain_to(self, key: str) -> list[Delta]:
        """Return the deltas that lead from a whole version to this one, or none if there is no way."""
        self._read_new_deltas()
        # A version that has been in service twice has two deltas, which may form a loop.
        of_version: defaultdict[str, list[Delta]] = defaultdict(list)
        for delta in self._deltas.values():
            of_version[delta.key].append(delta)
        reached_by: dict[str, Delta | None] = {key: None}
        waiting = deque([key])
        while waiting and waiting[0] not in self._inventory:
            for delta in of_version[waiting.popleft()]:
                if delta.base not in reached_by:
                    reached_by[delta.base] = delta
                    waiting.append(delta.base)
        chain, step = [], reached_by[waiting[0]] if waiting else None
        while step:
            chain.append(step)
            step = reached_by[step.key]
        return chain
