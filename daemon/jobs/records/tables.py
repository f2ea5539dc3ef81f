"""Parquet and Arrow tables, read a few rows and only some columns at a time."""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from shardfeed.daemon.jobs.records import limits
from shardfeed.daemon.jobs.records.lines import Advance
from shardfeed.daemon.jobs.records.names import PARQUET

_ARROW_FILE_MAGIC, _ARROW_STREAM_END = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"
_MOST_PARQUET_ROWS = 1024
"""The most rows that are read at once. Repeated values take far less room in the file than in memory."""
Pieces = Iterator[tuple[Any, float]]
"""Each `pyarrow.RecordBatch`, with the share of the file that has been read once it has."""


class Table(NamedTuple):
    path: Path
    size: int
    schema: Any
    """The table's `pyarrow.Schema`."""
    pieces: Callable[[list[str]], Pieces]

    def read(self, columns: Sequence[str], advance: Advance) -> Iterator[Any]:
        """Yield these columns, as one `pyarrow.RecordBatch` after another."""
        unpacked = reported = 0
        with _rejecting_damage(self.path):
            for piece, share in self.pieces(list(columns)):
                limits.require_unpackable(self.path, self.size, unpacked := unpacked + piece.nbytes)
                advance(int(share * self.size) - reported)
                reported = int(share * self.size)
                yield piece


@contextmanager
def open_table(path: Path, kind: str) -> Iterator[Table]:
    with open(path, "rb") as file:
        with _rejecting_damage(path):
            schema, pieces = (_parquet if kind == PARQUET else _arrow)(file)
        yield Table(path, os.fstat(file.fileno()).st_size, schema, pieces)


def _parquet(file: BinaryIO) -> tuple[Any, Callable[[list[str]], Pieces]]:
    from pyarrow import parquet

    # Without a buffer of its own, pyarrow reads a whole row group's column at once.
    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)

    def pieces(columns: list[str]) -> Pieces:
        done = 0
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            rows = min(_MOST_PARQUET_ROWS, _rows_in_a_piece(group.num_rows, group.total_byte_size))
            for piece in table.iter_batches(rows, [number], columns, use_threads=False):
                done += len(piece)
                yield piece, done / table.metadata.num_rows

    return table.schema_arrow, pieces


def _arrow(file: BinaryIO) -> tuple[Any, Callable[[list[str]], Pieces]]:
    """Open either of Arrow's layouts. The file is mapped, since one batch may be all of it."""
    import pyarrow

    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    source = pyarrow.BufferReader(pyarrow.py_buffer(mapped))
    if mapped[: len(_ARROW_FILE_MAGIC)] == _ARROW_FILE_MAGIC:
        reader = pyarrow.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    elif mapped[-len(_ARROW_STREAM_END) :] != _ARROW_STREAM_END:
        # A stream that is cut between two batches would still open.
        raise ValueError("it lacks the mark that ends an Arrow stream")
    else:
        reader = batches = pyarrow.ipc.open_stream(source)

    def pieces(columns: list[str]) -> Pieces:
        done = 0
        for batch in batches:
            wanted = batch.select(columns)
            rows = _rows_in_a_piece(len(wanted), wanted.nbytes)
            for first in range(0, len(wanted), rows):
                (piece := wanted.slice(first, rows)).validate(full=True)
                done += batch.nbytes * len(piece) / len(batch)
                yield piece, min(1, done / len(mapped))
                mapped.madvise(mmap.MADV_DONTNEED)

    return reader.schema, pieces


def _rows_in_a_piece(rows: int, size: int) -> int:
    return max(1, min(limits.PIECE_RECORDS, rows * limits.PIECE_BYTES // max(1, size)))


@contextmanager
def _rejecting_damage(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as failure:
        if isinstance(failure, OSError) and failure.errno:
            raise
        raise limits.damaged(path, failure) from None
