"""The two kinds of file that say where a span's rows lie. Feeders write them, and readers read them.

A **skip list** has the windows that are left out. A **row table** has the runs of each row. Both are worked
out from a shard's index when a stream first needs them, and are kept in the store's `cache` folder, under a
digest of what they hold. One that is missing or damaged is made again.
docs/4-reference/shards.md has their layouts.
"""

import functools
import os
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from shardfeed.protocol.errors import NotReadyError
from shardfeed.protocol.objects import digest_of
from shardfeed.protocol.streams.runs import Runs
from shardfeed.protocol.streams.shuffle import Ints

TABLE_FORMAT, _SKIPS_FORMAT = b"sfrows01", b"sfskip01"
_FOOTER = struct.Struct("<Q8s")
_PAGE_BOUNDS = struct.Struct("<QQ")
_RUN_BYTES = 16
_PAGE_TOKENS, _MOST_PAGE_ROWS, _CACHED_PAGES = 1 << 16, 64, 8192
_BEGINS, _IS_TRAINED, _FLAG_BITS = 1, 2, 2


class TableLostError(NotReadyError):
    """A skip list or a row table is missing or damaged. The feeder removes it, and then makes it again."""

    def __init__(self, path: str) -> None:
        super().__init__(
            "A file in the daemon's cache is missing or damaged, and is being made again."
        )
        self.path = path


def pack_skips(skipped: Ints) -> bytes:
    """Return a skip list. `skipped` has the first window and the end of each range, in order."""
    return _SKIPS_FORMAT + skipped.astype("<i8").tobytes()


def read_skips(path: str) -> Ints:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except FileNotFoundError:
        raise TableLostError(path) from None
    if digest_of(data) != os.path.basename(path):
        raise TableLostError(path)
    return np.frombuffer(data, "<i8", offset=len(_SKIPS_FORMAT)).reshape(-1, 2)


class TableWriter:
    """Writes a row table to an empty file: pages of rows, then a directory of the pages, and a footer."""

    def __init__(self, file: BinaryIO, seq_len: int) -> None:
        self._file, self._page_rows = file, _rows_in_a_page(seq_len)
        self._waiting: list[bytes] = []
        self._bounds = array("Q", [0])
        self.rows = 0

    def add(self, runs: Runs) -> None:
        flags = runs.begins * _BEGINS + runs.is_trained * _IS_TRAINED
        data = (
            np.stack([runs.starts, runs.lengths << _FLAG_BITS | flags], 1).astype("<i8").tobytes()
        )
        ends = (np.cumsum(runs.counts) * _RUN_BYTES).tolist()
        self._waiting += [data[start:end] for start, end in pairwise([0, *ends])]
        self.rows += len(ends)
        self._write_pages(len(self._waiting) - len(self._waiting) % self._page_rows)

    def finish(self) -> None:
        self._write_pages(len(self._waiting))
        # The directory is reversed, so that a page's entry lies a known distance from the file's end.
        self._file.write(np.array(self._bounds, "<u8")[::-1].tobytes())
        self._file.write(_FOOTER.pack(self.rows, TABLE_FORMAT))
        self._file.write(_checksum(_FOOTER.pack(self.rows, TABLE_FORMAT), 0))

    def _write_pages(self, rows: int) -> None:
        for first in range(0, rows, self._page_rows):
            own = self._waiting[first : first + self._page_rows]
            offsets = np.cumsum([4 * (len(own) + 1), *map(len, own)]).astype("<u4")
            page = b"".join([offsets.tobytes(), *own])
            self._file.write(page + _checksum(page, len(self._bounds) - 1))
            self._bounds.append(self._bounds[-1] + len(page) + 4)
        del self._waiting[:rows]


def count_rows(path: str) -> int | None:
    """Return the number of rows in a table, or None if it is missing or its footer is damaged."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _FOOTER.size - 4))
            footer, checksum = file.read(_FOOTER.size), file.read()
    except FileNotFoundError:
        return None
    return int(_FOOTER.unpack(footer)[0]) if checksum == _checksum(footer, 0) else None


def read_rows(rows: Iterable[tuple[str, int]], seq_len: int) -> Runs:
    """Return the runs of these rows, each of which is given as a table's path and a number."""
    records = list(_records(rows, _rows_in_a_page(seq_len)))
    counts = np.fromiter(map(len, records), np.int64, len(records)) // _RUN_BYTES
    starts, rest = np.frombuffer(b"".join(records), "<i8").reshape(-1, 2).T
    return Runs(counts, starts, rest >> _FLAG_BITS, rest & _BEGINS > 0, rest & _IS_TRAINED > 0)


def _records(rows: Iterable[tuple[str, int]], page_rows: int) -> Iterator[bytes]:
    for path, row in rows:
        page, offsets = _page(path, row // page_rows)
        at = row % page_rows
        yield page[offsets[at] : offsets[at + 1]]


@functools.lru_cache(maxsize=_CACHED_PAGES)
def _page(path: str, number: int) -> tuple[bytes, memoryview]:
    """Return a page, and the offsets of its rows. Pages are cached, since a table never changes."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise TableLostError(path) from None
    try:
        size = os.fstat(descriptor).st_size
        entry = size - _FOOTER.size - 4 - 8 * (number + 2)
        if entry < 0:
            raise TableLostError(path)
        stop, start = _PAGE_BOUNDS.unpack(os.pread(descriptor, _PAGE_BOUNDS.size, entry))
        data = os.pread(descriptor, stop - start, start) if start < stop < size else b""
    finally:
        os.close(descriptor)
    page = data[:-4]
    if not page or data[-4:] != _checksum(page, number):
        raise TableLostError(path)
    return page, memoryview(page).cast("I")


def _checksum(data: bytes, number: int) -> bytes:
    """Return a page's checksum. It covers the page's number, so that a wrong directory shows too."""
    return zlib.crc32(data, number).to_bytes(4, "little")


def _rows_in_a_page(seq_len: int) -> int:
    return max(1, min(_MOST_PAGE_ROWS, _PAGE_TOKENS // seq_len))
