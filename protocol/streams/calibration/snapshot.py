"""A compiled calibration set: one immutable file, read through a memory map.

In order, all little-endian:

    float32 (2 * rows, width)   the query embeddings, then the document embeddings
    int32   (tokens,)           the texts without prefix and eos, between margins of zeros
    int64   (rows + 1,)         where each text starts in the tokens
    int64   (samples,)          the rows that were not left out
    JSON                        the Trailer
    uint64                      the length of that JSON

The margins let any text be read as a window as wide as the longest row, starting one prefix early.

This layout is frozen, and so the trailer has no version: the bytes give the snapshot its name, which
replicas on different releases must agree on, and released clients map the file themselves. What a
new feature must store goes in an object beside it.
"""

import json
import mmap
import os
import struct
from dataclasses import asdict, dataclass
from typing import Any
from weakref import WeakValueDictionary, finalize

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.stamp import Stamp, stamp_of

_LENGTH = struct.Struct("<Q")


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
    """The mapped arrays. The map and the descriptor are released with the last reference."""

    def __init__(self, path: str, stamp: Stamp) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        # Not __del__, during which another thread could still get this object by a weak reference.
        finalize(self, os.close, self._descriptor)
        if stamp_of(os.fstat(self._descriptor)) != stamp:
            raise DamagedObjectError
        self._size, self._mtime = stamp.size, stamp.mtime_ns
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._taken = 0
        end = self._size - _LENGTH.size
        (length,) = _LENGTH.unpack(self._map[end:])
        self.trailer = trailer = Trailer(**json.loads(self._map[end - length : end]))
        self.embeddings = self._next("<f4", 2 * trailer.rows * trailer.width).reshape(
            -1, trailer.width
        )
        self.tokens = self._next("<i4", trailer.tokens)
        self.starts = self._next("<i8", trailer.rows + 1)
        self.kept = self._next("<i8", trailer.samples)

    def require_unchanged(self) -> None:
        """Raise if the file was written to. Its removal does no harm to an open map."""
        status = os.fstat(self._descriptor)
        if status.st_mtime_ns != self._mtime or status.st_size != self._size:
            raise DamagedObjectError

    def _next(self, dtype: str, length: int) -> NDArray[Any]:
        array: NDArray[Any] = np.frombuffer(self._map, dtype, length, self._taken)
        self._taken += array.nbytes
        return array


_in_use: WeakValueDictionary[tuple[str, Stamp], CalibrationFile] = WeakValueDictionary()


def open_calibration_file(path: str, stamp: Stamp) -> CalibrationFile:
    """Epochs and streams share one map while any holds it: a new map takes its page faults anew."""
    file = _in_use.get((path, stamp))
    if file is None:
        file = _in_use[path, stamp] = CalibrationFile(path, stamp)
    return file
