"""Cutting one span of a shard into rows, by the shard's index.

The result is a count of rows, and the files that say where they lie (`protocol/streams/tokens/tables.py`).
A file is named by what decides its content, so streams and feeders share it, and a lost one can be made
again and checked. Each function here yields between chunks of its work.
"""

from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from shardfeed.daemon.corpus.hashes import Hashes, are_among
from shardfeed.daemon.corpus.index_file import IndexFile, in_chunks
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.objects import CACHE_FOLDER, version_of
from shardfeed.protocol.streams.packing import packed_rows
from shardfeed.protocol.streams.runs import Runs
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.shard_table import Span
from shardfeed.protocol.streams.tokens.tables import (
    TABLE_FORMAT,
    TableWriter,
    count_rows,
    pack_skips,
)

T = TypeVar("T")
Chunked = Generator[None, None, T]
NO_HASHES: Hashes = np.empty(0, np.uint64)
_WINDOWS_AT_ONCE = 1 << 13


class RowShape(NamedTuple):
    """The settings that decide how a span is cut."""

    seq_len: int
    pack: bool
    documents: bool


def find_copies(index: IndexFile, span: Span, held_out: Hashes) -> Chunked[Hashes]:
    """Return those of the sorted `held_out` hashes that a document in the span has."""
    found = [NO_HASHES]
    for documents in in_chunks(index.overlapping(span.first, span.stop)):
        # A search is several times as fast if both lists are sorted, and the shorter is looked up.
        fewer, more = sorted([np.sort(documents["hash"]), held_out], key=len)
        found.append(np.unique(fewer[are_among(fewer, more)]))
        yield
    return np.unique(np.concatenate(found))


def cut(
    store: Store, index: IndexFile, span: Span, shape: RowShape, copies: Hashes
) -> Chunked[Span]:
    """Return the span cut into rows that leave out the documents with these sorted hashes."""
    return (_pack if shape.pack else _cut_windows)(store, index, span, shape, copies)


def _pack(
    store: Store, index: IndexFile, span: Span, shape: RowShape, copies: Hashes
) -> Chunked[Span]:
    # A document that the span's start cuts takes one token more, so that its next target has an input.
    first = max(0, span.first - 1)
    edges = index.edges_within(first, span.stop)

    def bounds() -> Iterator[Ints]:
        return (np.maximum(one, first) for one in _bounds(index, span, copies))

    name = yield from _name_of(f"packed {shape.seq_len} {len(edges)}", bounds(), edges)
    blocks = (runs.masked(edges) for runs in packed_rows(bounds(), shape.seq_len))
    rows = yield from _stored_table(store, name, blocks, shape.seq_len)
    return Span(span.first, span.stop, rows, table=name)


def _cut_windows(
    store: Store, index: IndexFile, span: Span, shape: RowShape, copies: Hashes
) -> Chunked[Span]:
    whole = result = Span.of_windows(span.first, span.stop, shape.seq_len)
    if len(copies) and len(skipped := (yield from _skipped(index, whole, shape.seq_len, copies))):
        name = version_of(store.put(CACHE_FOLDER, pack_skips(skipped)))
        result = whole._replace(rows=whole.rows - int(np.diff(skipped).sum()), skips=name)
    if shape.documents and not index.follows_separators:
        what = f"windows {shape.seq_len} {span.first} {whole.rows}"
        name = yield from _name_of(what, _bounds(index, span, NO_HASHES), np.empty(0, np.int64))
        yield from _stored_table(store, name, _windows(index, whole, shape.seq_len), shape.seq_len)
        result = result._replace(table=name)
    return result


def _bounds(index: IndexFile, span: Span, left_out: Hashes) -> Iterator[Ints]:
    """Yield the bounds of the span's documents. None goes past the span's end."""
    for documents in in_chunks(index.overlapping(span.first, span.stop)):
        bounds = np.stack([documents["start"], np.minimum(documents["stop"], span.stop)], axis=1)
        yield bounds[~are_among(documents["hash"], left_out)]


def _skipped(index: IndexFile, span: Span, seq_len: int, copies: Hashes) -> Chunked[Ints]:
    """Return the ranges of the windows that have a token of a copy, separators aside."""
    ranges = [np.empty((0, 2), np.int64)]
    for chunk in in_chunks(index.overlapping(span.first, span.stop)):
        found = chunk[are_among(chunk["hash"], copies)]
        firsts = found["start"] + found["opening"] - span.first
        lasts = found["stop"] - found["closing"] - 1 - span.first
        # A window's last token is also the first of the next window.
        windows = np.stack([(firsts - 1) // seq_len, lasts // seq_len + 1], axis=1)
        ranges.append(_merged(windows.clip(0, span.rows)))
        yield
    return _merged(np.concatenate(ranges))


def _merged(ranges: Ints) -> Ints:
    """Join the sorted ranges that touch or overlap, and drop the empty ones."""
    starts, stops = ranges[ranges[:, 0] < ranges[:, 1]].T
    is_first = starts > np.append(-1, stops[:-1])[: len(starts)]
    return np.stack([starts[is_first], stops[np.roll(is_first, -1)]], axis=1)


def _windows(index: IndexFile, span: Span, seq_len: int) -> Iterator[Runs]:
    """Yield all of the span's windows, divided at the bounds of their documents."""
    for first in range(0, span.rows, _WINDOWS_AT_ONCE):
        starts = span.first + np.arange(first, min(first + _WINDOWS_AT_ONCE, span.rows)) * seq_len
        documents = index.overlapping(starts.item(0), starts.item(-1) + seq_len + 1)
        windows = Runs.whole(np.ones(len(starts), np.int64), starts, starts + seq_len + 1)
        yield windows.split_at(np.union1d(documents["start"], documents["stop"]))


def _name_of(what: str, bounds: Iterable[Ints], mask_edges: Ints) -> Chunked[str]:
    digest = xxhash.xxh3_128(TABLE_FORMAT + what.encode() + b"\n")
    digest.update(mask_edges.data)
    for chunk in bounds:
        digest.update(chunk.astype("<i8").tobytes())
        yield
    return digest.hexdigest()


def _stored_table(store: Store, name: str, blocks: Iterable[Runs], seq_len: int) -> Chunked[int]:
    """Write a row table unless it is there, and return its number of rows."""
    key = f"{CACHE_FOLDER}/{name}"
    if (rows := count_rows(store.path(key))) is not None:
        return rows
    with store.scratch_file() as (path, descriptor):
        with open(descriptor, "wb", closefd=False) as file:
            writer = TableWriter(file, seq_len)
            for runs in blocks:
                writer.add(runs)
                yield
            writer.finish()
        store.adopt(key, path, durable=False)
    return writer.rows
