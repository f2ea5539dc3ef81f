"""One version of a set, as a stream reads it: where each row's tokens and embeddings lie in memory.

A set that was compiled from three files is read as a set of one part.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.files import Stamp
from shardfeed.protocol.streams.calibration.layouts import (
    Manifest,
    PartEntry,
    Trailer,
    has_queries,
    read_trailer,
)
from shardfeed.protocol.streams.calibration.set_files import SetFiles, open_verified
from shardfeed.protocol.streams.calibration.settings import MAX_PREFIX_TOKENS
from shardfeed.protocol.streams.read_ahead import is_cold
from shardfeed.protocol.streams.shuffle import Ints

_SAMPLES, _ENTRIES_PER_HINT = 8, 2048
Located = list[list[tuple[str, Any]]]
"""For each set, the path and the stamp of its own file and then of its parts, as a message holds them."""


class StoredSet:
    """`floats` and `tokens` are two views of all the set's files. A position is an index in them.

    Any row can be read as a window as wide as the longest one, starting one prefix early.
    """

    def __init__(self, own: tuple[str, Stamp], *parts: tuple[str, Stamp]) -> None:
        with open_verified(*own) as descriptor:
            self.trailer = trailer = read_trailer(descriptor)
        width, roles = trailer.width, 1 + has_queries(trailer)
        if isinstance(trailer, Manifest):
            entries, longest, self._added_eos = trailer.parts, trailer.longest, 0
            self._row_floats, self._role_floats = roles * width, np.array([(roles - 1) * width, 0])
        else:
            entries = [PartEntry("", trailer.rows, trailer.samples, trailer.tokens, 0)]
            longest, self._added_eos = 0, 1  # the file has margins of its own
            self._row_floats, self._role_floats = width, np.array([trailer.rows * width, 0])
        prefixes = trailer.query_prefix or (), trailer.doc_prefix or ()
        self.files = SetFiles(
            parts or [own], 4 * (longest + max(MAX_PREFIX_TOKENS, *map(len, prefixes)))
        )
        self.floats: NDArray[np.float32] = self.files.memory.view("<f4")
        self.tokens: NDArray[np.int32] = self.files.memory.view("<i4")
        self._tables: Ints = self.files.memory.view("<i8")

        # Each array from here on has an entry for each part.
        rows, samples, tokens, self._openings = np.array(
            [entry[1:] for entry in entries], np.int64
        ).T
        self._first_rows, self._first_samples = np.cumsum(rows) - rows, np.cumsum(samples) - samples
        self._samples, self._first_floats = samples, self.files.offsets // 4
        self._first_tokens = self._first_floats + rows * roles * width
        self._starts = (self._first_tokens + tokens) // 2
        self._kept = self._starts + rows + 1

    def rows_of(self, samples: Ints) -> Ints:
        """Return the row of each sample. They differ only if rows were left out."""
        if self.trailer.samples == self.trailer.rows:
            return samples
        part = _part_of(samples, self._first_samples)
        rows = self._take(samples + (self._kept - self._first_samples)[part])
        rows += self._first_rows[part]
        return rows

    def locate(
        self, rows: Ints, roles: NDArray[np.uint8], framed: Trailer
    ) -> tuple[Ints, Ints, Ints]:
        """Return the positions of the rows' tokens, their lengths, and the positions of their embeddings.

        A role is 0 for a document, and 1 for a query. The rows have room for the prefixes of `framed`.
        """
        part = _part_of(rows, self._first_rows)
        rows = rows - self._first_rows[part]
        starts = self._take(entries := rows + self._starts[part])
        prefixes = framed.doc_prefix, framed.query_prefix
        starts -= np.array([len(prefix or ()) for prefix in prefixes]).take(roles)
        if self._openings.any():
            is_replaced = np.array([prefix is not None for prefix in prefixes])
            starts += self._openings[part] * is_replaced.take(roles)
        lengths = self._tables[1:].take(entries) - starts + self._added_eos
        embeddings = (
            rows * self._row_floats + self._role_floats.take(roles) + self._first_floats[part]
        )
        return starts + self._first_tokens[part], lengths, embeddings

    def texts(self, at_once: int) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Yield the rows that are not left out, a few at a time, with the bounds of their stored tokens."""
        for part, samples in enumerate(self._samples.tolist()):
            for first in range(0, samples, at_once):
                self.files.require_unchanged()
                rows = self._tables[self._kept[part] :][first : min(first + at_once, samples)]
                starts, origin = self._tables[self._starts[part] :], self._first_tokens[part]
                yield (
                    rows + self._first_rows[part],
                    starts[rows] + origin,
                    starts[rows + 1] + origin,
                )

    def _take(self, entries: Ints) -> Ints:
        """Return many entries of the parts' tables, with a hint to the kernel if they are on disk."""
        if is_cold(self.files.touch, (8 * entries[:_SAMPLES]).tolist()):
            in_order = np.sort(entries)
            is_first = np.diff(in_order // _ENTRIES_PER_HINT, prepend=-1) > 0
            self.files.will_read(8 * in_order[is_first], 8 * _ENTRIES_PER_HINT)
        return self._tables.take(entries)


def _part_of(numbers: Ints, firsts: Ints) -> Ints | int:
    return firsts[1:].searchsorted(numbers, side="right") if len(firsts) > 1 else 0


_in_use: WeakValueDictionary[tuple[tuple[str, Stamp], ...], StoredSet] = WeakValueDictionary()


def open_sets(located: Located) -> list[StoredSet]:
    """Open these sets. One that is open already is shared, since its pages are faulted in."""
    sets = []
    for files in located:
        key = tuple([(path, Stamp(*stamp)) for path, stamp in files])
        if (stored := _in_use.get(key)) is None:
            stored = _in_use[key] = StoredSet(*key)
        sets.append(stored)
    return sets
