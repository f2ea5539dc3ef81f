"""Perfect hash tables: a lookup reads one pilot and one slot, and never probes.

A key's hash picks a bucket. The bucket's **pilot** is a number, found by trial, that sends all the
bucket's keys to free slots.
"""

from collections.abc import Sequence

import numpy as np

from shardfeed.daemon.jobs.encoder.layout import CannotHoldError, HashTable

_ROOM_PER_KEY = (0.5, 1.125), (1, 1.5), (2, 3)
"""The buckets and slots for each key, in the order in which they are tried.

The first pair serves real vocabularies. Keys in a regular grid need more.
"""
_TRIALS_PER_BUCKET = 10
_PILOTS = 1 << 16


def mix(value: int) -> int:
    return (value ^ value >> 32) * 0x9E37_79B9_7F4A_7C15 & 0xFFFF_FFFF_FFFF_FFFF


def hash_of_word(word: bytes) -> int:
    hashed = mix(len(word))
    for at in range(0, len(word), 8):
        hashed = mix(hashed ^ int.from_bytes(word[at : at + 8], "little"))
    return hashed


def slot_of(table: HashTable, hashed: int) -> int:
    """Return the content of the only slot that can hold a key with this hash."""
    pilot = table.pilots.item(_scale(hashed, len(table.pilots)))
    return table.slots.item(_slot_index(hashed, pilot, len(table.slots)))


def hash_table(entries: Sequence[tuple[int, int]], empty: int) -> HashTable:
    """Build a table. Each entry is a key's hash and the content of its slot. `empty` fills the others."""
    for buckets, slots in _ROOM_PER_KEY:
        counts = int(len(entries) * buckets) + 1, int(len(entries) * slots) + 8
        if table := _try_table(entries, empty, *counts):
            return table
    raise CannotHoldError("its vocabulary, in which two tokens have one hash")


def _try_table(
    entries: Sequence[tuple[int, int]], empty: int, bucket_count: int, slot_count: int
) -> HashTable | None:
    """Build a table of this size, or return None if finding its pilots takes too many trials."""
    buckets: list[list[tuple[int, int]]] = [[] for _ in range(bucket_count)]
    for entry in entries:
        buckets[_scale(entry[0], bucket_count)].append(entry)
    pilots, slots = np.zeros(bucket_count, np.uint16), [empty] * slot_count
    taken: set[int] = set()
    trials_left = _TRIALS_PER_BUCKET * bucket_count + _PILOTS
    # The fullest buckets are the hardest to place, so they go while most slots are free.
    for number in sorted(range(bucket_count), key=lambda number: -len(buckets[number])):
        for pilot in range(min(_PILOTS, trials_left)):
            placed = {
                _slot_index(hashed, pilot, slot_count): slot for hashed, slot in buckets[number]
            }
            if len(placed) == len(buckets[number]) and taken.isdisjoint(placed):
                break
        else:
            return None
        trials_left -= pilot
        pilots[number] = pilot
        taken.update(placed)
        for index, slot in placed.items():
            slots[index] = slot
    return HashTable(pilots, np.array(slots, np.uint64))


def _slot_index(hashed: int, pilot: int, slots: int) -> int:
    return _scale(mix(hashed + pilot & 0xFFFF_FFFF_FFFF_FFFF), slots)


def _scale(hashed: int, count: int) -> int:
    """Map a hash onto `range(count)`."""
    return (hashed >> 32) * count >> 32
