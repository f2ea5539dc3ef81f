"""Rows that are described by where their tokens lie. There is no I/O here.

A **run** is a range of consecutive tokens that belong to one document, and that a loss mask treats alike.
A row is a list of runs, so one description gives its tokens, its `position_ids` and its `mask`.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.streams.documents import Flags, positions_after
from shardfeed.protocol.streams.shuffle import Ints


class Runs(NamedTuple):
    """The runs of some rows, row after row. Every field but `counts` has one entry for each run."""

    counts: Ints
    """The number of runs in each row. A row with none is all padding."""
    starts: Ints
    lengths: Ints
    begins: Flags
    """Whether the run begins a document."""
    is_trained: Flags
    """Whether the run's tokens count as targets."""

    @classmethod
    def whole(cls, counts: Ints, starts: Ints, stops: Ints) -> "Runs":
        """Return rows in which each of these ranges is a document, and no token is masked."""
        ones = np.ones(len(starts), bool)
        return cls(counts, starts, stops - starts, ones, ones)

    @classmethod
    def joined(cls, parts: Iterable["Runs"]) -> "Runs":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def split_at(self, edges: Ints) -> "Runs":
        """Return the same rows, with each run divided at those of the sorted `edges` that lie inside it."""
        if not len(edges):
            return self
        stops = self.starts + self.lengths
        low = np.searchsorted(edges, self.starts, side="right")
        parts = np.searchsorted(edges, stops) - low + 1
        firsts = np.cumsum(parts) - parts
        # Each part lies between two edges, except that a run's own bounds are the outermost ones.
        at = ranges(low, parts)
        starts, ends = edges.take(at - 1, mode="clip"), edges.take(at, mode="clip")
        starts[firsts], ends[firsts + parts - 1] = self.starts, stops
        begins = np.zeros(len(starts), bool)
        begins[firsts] = self.begins
        is_trained = self.is_trained.repeat(parts)
        return Runs(self._by_row(parts), starts, ends - starts, begins, is_trained)

    def masked(self, edges: Ints) -> "Runs":
        """Apply a loss mask that starts as true, and changes its value at each of the `edges`."""
        runs = self.split_at(edges)
        return runs._replace(is_trained=np.searchsorted(edges, runs.starts, side="right") % 2 == 0)

    def take(self, rows: Ints) -> "Runs":
        counts = self.counts[rows]
        at = ranges((np.cumsum(self.counts) - self.counts)[rows], counts)
        return Runs(counts, *(column[at] for column in self[1:]))  # type: ignore[arg-type]

    def tokens(self) -> Ints:
        """Return the number of tokens in each row, without its padding."""
        return self._by_row(self.lengths)

    def targets(self) -> Ints:
        """Return the number of targets that count in each row. A document's first token is never one."""
        return self._by_row((self.lengths - self.begins) * self.is_trained)

    def places(self, width: int) -> Ints:
        """Return where each run goes in the flat rows, if each of them has `width` tokens."""
        padding = width - self.tokens()
        padding_before = (np.cumsum(padding) - padding).repeat(self.counts)
        return np.cumsum(self.lengths) - self.lengths + padding_before

    def padding(self, width: int) -> Ints:
        """Return the offset of each padding token in the flat rows."""
        used = self.tokens()
        return ranges(np.arange(len(used)) * width + used, width - used)

    def positions_and_mask(self, seq_len: int) -> tuple[NDArray[np.integer], Flags]:
        """Return the rows' `position_ids` and `mask`. A row's padding is a document that is masked."""
        rows, width = len(self.counts), seq_len + 1
        used, row_ends = self.tokens(), np.cumsum(self.counts)
        is_padded = used < width
        places, where = self.places(width), row_ends[is_padded]
        places = np.insert(places, where, (np.arange(rows) * width + used)[is_padded])
        firsts = places[np.insert(self.begins, where, True)]
        mask = np.insert(self.is_trained, where, False).repeat(np.diff(places, append=rows * width))
        mask[firsts] = False
        return positions_after(firsts, rows, width)[:, :-1], mask.reshape(rows, width)[:, 1:]

    def _by_row(self, by_run: Ints) -> Ints:
        sums = np.concatenate([[0], np.cumsum(by_run)])
        return np.diff(sums[np.cumsum(self.counts)], prepend=0)


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return `arange(start, start + length)` for each pair, end to end."""
    shifts: Ints = (starts - np.cumsum(lengths) + lengths).repeat(lengths)
    return np.arange(len(shifts)) + shifts


def mask_edges(mask: Flags, first: int = 0, *, value_before: bool = True) -> Ints:
    """Return the offsets at which a loss mask changes its value. `mask` begins at the offset `first`."""
    return first + np.flatnonzero(np.diff(mask, prepend=value_before))
