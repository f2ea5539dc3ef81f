"""A compiled calibration set: one immutable file, read through a memory map.

In order, all little-endian:

    float32 (2 * rows, width)   the query embeddings, then the document embeddings
    int32   (tokens,)           the texts without prefix and eos, between margins of zeros
    int64   (rows + 1,)         where each text starts in the tokens
    int64   (samples,)          the rows that were not left out
    JSON                        the Trailer
    uint64                      the length of that JSON

The margins let any text be read as a window as wide as the longest row, starting one prefix early.

This layout is frozen, and so the trailer has no version: the bytes give the snapshot its name, and
stored states and pins hold that name. What a new feature must store goes in an object beside it.
"""

import json
import math
import mmap
import os
import struct
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, finalize

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.files import Stamp, stamp_of
from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.streams.read_ahead import is_cold, will_read
from shardfeed.protocol.streams.shuffle import Ints

_LENGTH = struct.Struct("<Q")
_SAMPLES, _ENTRIES_PER_HINT = 8, 2048
Located = list[tuple[str, Any]]
"""The path and the stamp of each set's file, in a form that a message can hold."""


@dataclass(frozen=True)
class Trailer:
    name: str
    rows: int
    samples: int
    width: int
    tokens: int
    query_prefix: list[int]
    doc_prefix: list[int]
    eos: int
    pad: int

    def pack(self) -> bytes:
        text = json.dumps(asdict(self), sort_keys=True).encode()
        return text + _LENGTH.pack(len(text))


class CalibrationFile:
    """A compiled set's arrays. Its map and its descriptor are released with the last reference."""

    def __init__(self, path: str, stamp: Stamp) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        # During a `__del__`, another thread could still get this object by a weak reference.
        finalize(self, os.close, self._descriptor)
        if stamp_of(os.fstat(self._descriptor)) != stamp:
            raise DamagedObjectError
        self._size, self._mtime = stamp.size, stamp.mtime_ns
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._taken = 0
        self._offsets: dict[int, int] = {}
        """Where each array begins in the file, by the array's `id`."""
        end = self._size - _LENGTH.size
        (length,) = _LENGTH.unpack(self._map[end:])
        self.trailer = trailer = Trailer(**json.loads(self._map[end - length : end]))
        self.embeddings = self._next("<f4", 2 * trailer.rows, trailer.width)
        self.tokens = self._next("<i4", trailer.tokens)
        self.starts = self._next("<i8", trailer.rows + 1)
        self.kept = self._next("<i8", trailer.samples)

    def require_unchanged(self) -> None:
        """Raise if the file was written to. Its removal does no harm to an open map."""
        status = os.fstat(self._descriptor)
        if status.st_mtime_ns != self._mtime or status.st_size != self._size:
            raise DamagedObjectError

    def touch(self, array: NDArray[Any], row: int) -> None:
        """Read one byte of an array's row with `pread`. The map would fetch much more."""
        os.pread(self._descriptor, 1, self._offsets[id(array)] + row * array.strides[0])

    def will_read(self, array: NDArray[Any], rows: Ints, length: int) -> None:
        """Have the kernel fetch `length` rows from each of these on.

        Left to itself, it fetches all of its read-ahead size around each, one after another.
        """
        first, width = self._offsets[id(array)], array.strides[0]
        will_read(self._descriptor, (first + rows * width).tolist(), length * width)

    def take(self, table: Ints, rows: Ints) -> Ints:
        """Return many entries of `starts` or `kept`, with a hint to the kernel if they are on disk."""
        if is_cold(partial(self.touch, table), rows[:_SAMPLES].tolist()):
            self.will_read(
                table, np.unique(rows // _ENTRIES_PER_HINT) * _ENTRIES_PER_HINT, _ENTRIES_PER_HINT
            )
        return table.take(rows)

    def _next(self, dtype: str, *shape: int) -> NDArray[Any]:
        flat: NDArray[Any] = np.frombuffer(self._map, dtype, math.prod(shape), self._taken)
        array = flat.reshape(shape)
        self._offsets[id(array)] = self._taken
        self._taken += array.nbytes
        return array


_in_use: WeakValueDictionary[tuple[str, Stamp], CalibrationFile] = WeakValueDictionary()


def open_calibration_file(path: str, stamp: Stamp) -> CalibrationFile:
    """Open a compiled set, or return the map that is already open, whose pages are faulted in."""
    file = _in_use.get((path, stamp))
    if file is None:
        file = _in_use[path, stamp] = CalibrationFile(path, stamp)
    return file


def open_files(located: Located) -> list[CalibrationFile]:
    try:
        return [open_calibration_file(path, Stamp(*stamp)) for path, stamp in located]
    except FileNotFoundError:
        raise DamagedObjectError from None
