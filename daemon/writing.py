"""Writing large files."""

import os

from shardfeed.protocol.files import sync_data

_HUGE_PAGE = 2 << 20


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    """Write all of `data`, and return the offset after it."""
    rest = _as_bytes(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
    return offset


class AlignedWriter:
    """Writes a run of a file in pieces that end on 2 MiB boundaries.

    Linux can then cache the file in huge pages, which makes random reads of its map a fifth faster.
    A `paced` writer syncs each piece, so that others' syncs never queue behind more than that.
    """

    def __init__(self, descriptor: int, offset: int, *, paced: bool = False) -> None:
        self._descriptor, self._written, self._paced = descriptor, offset, paced
        self._held: list[bytes | memoryview] = []
        self._room = _HUGE_PAGE - offset % _HUGE_PAGE

    def write(self, data: bytes | memoryview) -> None:
        """`data` must not change until it has been flushed."""
        rest = data if isinstance(data, bytes) else _as_bytes(data)
        while len(rest) >= self._room:
            self._held.append(memoryview(rest)[: self._room])
            rest = memoryview(rest)[self._room :]
            self.flush()
        self._held.append(rest)
        self._room -= len(rest)

    def flush(self) -> None:
        self._written = write_at(self._descriptor, b"".join(self._held), self._written)
        if self._paced:
            sync_data(self._descriptor)
        self._held, self._room = [], _HUGE_PAGE - self._written % _HUGE_PAGE


def _as_bytes(data: bytes | memoryview) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")
