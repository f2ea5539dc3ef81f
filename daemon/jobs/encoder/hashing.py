"""Perfect hash tables: a lookup reads one pilot and one slot, and never probes.

A key's hash picks a bucket. The bucket's **pilot** is a number, found by trial, that sends all the
bucket's keys to free slots.
"""

from collections.abc import Sequence

import numpy as np

from shardfeed.daemon.jobs.encoder.layout import CannotHoldError, HashTable

_KEYS_PER_BUCKET = 2
_SLOTS_PER_KEY = 1.125


def mix(value: int) -> int:
    return (value ^ value >> 32) * 0x9E37_79B9_7F4A_7C15 & 0xFFFF_FFFF_FFFF_FFFF


def hash_of_word(word: bytes) -> int:
    hashed = mix(len(word))
    for at in range(0, len(word), 8):
        hashed = mix(hashed ^ int.from_bytes(word[at : at + 8], "little"))
    return hashed


def slot_of(table: HashTable, hashed: int) -> int:
    """What the only slot holds that a key with this hash can be in."""
    pilot = table.pilots.item(_scale(hashed, len(table.pilots)))
    return table.slots.item(_place(hashed, pilot, len(table.slots)))


def hash_table(entries: Sequence[tuple[int, int]], empty: int) -> HashTable:
    """`entries` are a key's hash and its slot. `empty` fills the other slots."""
    buckets: list[list[tuple[int, int]]] = [[] for _ in range(len(entries) // _KEYS_PER_BUCKET + 1)]
    for entry in entries:
        buckets[_scale(entry[0], len(buckets))].append(entry)
    pilots = np.zeros(len(buckets), np.uint16)
    slots = [empty] * (int(len(entries) * _SLOTS_PER_KEY) + 8)
    taken: set[int] = set()
    # The fullest buckets are the hardest to place, so they go while most slots are free.
    for number in sorted(range(len(buckets)), key=lambda number: -len(buckets[number])):
        for pilot in range(1 << 16):
            placed = {_place(hashed, pilot, len(slots)): slot for hashed, slot in buckets[number]}
            if len(placed) == len(buckets[number]) and taken.isdisjoint(placed):
                break
        else:
            raise CannotHoldError("its vocabulary, in which two tokens have one hash")
        pilots[number] = pilot
        taken.update(placed)
        for place, slot in placed.items():
            slots[place] = slot
    return HashTable(pilots, np.array(slots, np.uint64))


def _place(hashed: int, pilot: int, slots: int) -> int:
    return _scale(mix(hashed + pilot & 0xFFFF_FFFF_FFFF_FFFF), slots)


def _scale(hashed: int, count: int) -> int:
    return (hashed >> 32) * count >> 32
