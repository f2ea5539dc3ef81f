"""Packing whole documents into rows. There is no I/O here.

A document that is longer than a row is first split into **pieces** that overlap by one token, so that each
of its targets is in exactly one. The pieces are then packed a block at a time, longest first, each into
the fullest row that has room for it (best-fit decreasing). Stored states count on the rows that this gives,
so the method and its constants cannot change.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

import numpy as np

from shardfeed.protocol.streams.runs import Runs
from shardfeed.protocol.streams.shuffle import Ints

_BLOCK_PIECES = 8192
_ROW_BITS = 23
"""The bits that hold a row's number within a block. A block and what it takes over have fewer pieces."""
_NO_PIECES = np.empty((0, 2), np.int64)


def packed_rows(documents: Iterable[Ints], seq_len: int) -> Iterator[Runs]:
    """Yield the rows, a block at a time. Each array of `documents` has a start and a stop in each row.

    A block's emptiest row is packed again with the next block, so only the very last row need be short.
    """
    held = _NO_PIECES
    for block in _blocks(_pieces(documents, seq_len)):
        pieces = np.concatenate([held, block])
        lengths = pieces[:, 1] - pieces[:, 0]
        rows = _best_fit(lengths, seq_len + 1)
        emptiest = np.bincount(rows, lengths).argmin()
        held, is_done = pieces[rows == emptiest], rows != emptiest
        yield _as_runs(pieces[is_done], rows[is_done])
    yield _as_runs(held, np.zeros(len(held), np.int64))


def _pieces(documents: Iterable[Ints], seq_len: int) -> Iterator[Ints]:
    for bounds in documents:
        starts, stops = bounds.T
        counts = np.maximum(1, -(-(stops - starts - 1) // seq_len))
        ends, total = np.cumsum(counts), int(counts.sum())
        for first in range(0, total, _BLOCK_PIECES):  # one document may have millions of pieces
            numbers = np.arange(first, min(first + _BLOCK_PIECES, total))
            owners = np.searchsorted(ends, numbers, side="right")
            begins = starts[owners] + (numbers - ends[owners] + counts[owners]) * seq_len
            yield np.stack([begins, np.minimum(begins + seq_len + 1, stops[owners])], axis=1)


def _blocks(chunks: Iterable[Ints]) -> Iterator[Ints]:
    """Regroup the pieces into blocks of one size, so that the rows do not depend on how they were read."""
    waiting = _NO_PIECES
    for chunk in chunks:
        waiting = np.concatenate([waiting, chunk])
        if len(waiting) >= _BLOCK_PIECES:
            yield waiting[:_BLOCK_PIECES]
            waiting = waiting[_BLOCK_PIECES:]
    if len(waiting):
        yield waiting


def _best_fit(lengths: Ints, width: int) -> Ints:
    """Return the row of each piece."""
    order = np.argsort(-lengths, kind="stable")
    # Each row is one integer, with its room above its number. So a sorted list finds the best fit.
    open_rows: list[int] = []
    chosen, new_row, one_token = [], width << _ROW_BITS, 1 << _ROW_BITS
    for needed in (lengths[order] << _ROW_BITS).tolist():
        at = bisect_left(open_rows, needed)
        if at < len(open_rows):
            row = open_rows.pop(at) - needed
        else:
            row, new_row = new_row - needed, new_row + 1
        if row >= one_token:
            insort(open_rows, row)
        chosen.append(row)
    rows = np.empty_like(order)
    rows[order] = np.array(chosen) % one_token
    return rows


def _as_runs(pieces: Ints, rows: Ints) -> Runs:
    """Return the pieces by row. Within a row they keep the order that they have in the shard."""
    counts = np.bincount(rows)
    return Runs.whole(counts[counts > 0], *pieces[np.argsort(rows, kind="stable")].T)
