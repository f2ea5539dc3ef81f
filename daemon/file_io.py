"""The file I/O that several packages share: reading users' files, and writing large ones."""

import gzip
import io
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import xxhash

from shardfeed.daemon.problems import InputChangedError, PathLike
from shardfeed.protocol.files import Stamp, stamp_at, sync_data

_READ_BYTES = 1 << 18
_HUGE_PAGE_BYTES = 2 << 20


def digest_of_file(path: PathLike, advance: Callable[[int], None] | None = None) -> str:
    """Return the file's digest. `advance` is told the length of each piece that has been read."""
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with open(path, "rb", buffering=0) as file:
        while length := file.readinto(buffer):
            digest.update(buffer[:length])
            if advance:
                advance(length)
    return digest.hexdigest()


@contextmanager
def unchanged(stamps: Mapping[Path, Stamp | None]) -> Iterator[None]:
    """Raise InputChangedError unless the files have these stamps both before and after the block.

    That error replaces any that the block raises, since a change may have caused the other.
    """

    def check() -> None:
        if any(stamp_at(path) != stamp for path, stamp in stamps.items()):
            raise InputChangedError from None

    check()
    try:
        yield
    finally:
        check()


def open_text(
    stream: io.BufferedReader | gzip.GzipFile, errors: str, newline: str | None = None
) -> io.TextIOWrapper:
    """Open a user's file as text: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors, newline)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    """Write all of `data`, and return the offset after it."""
    rest = _as_bytes(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
    return offset


class AlignedWriter:
    """Writes consecutive bytes from `offset` on, in pieces that end on 2 MiB boundaries.

    Linux can then cache the file in huge pages, which makes random reads of its map a fifth faster.
    A `paced` writer syncs each piece, so that another process's sync never waits for more than one.
    """

    def __init__(self, descriptor: int, offset: int, *, paced: bool = False) -> None:
        self._descriptor, self._written, self._paced = descriptor, offset, paced
        self._held: list[bytes | memoryview] = []
        self._room = _HUGE_PAGE_BYTES - offset % _HUGE_PAGE_BYTES

    def write(self, data: bytes | memoryview) -> None:
        """Add `data`, which is not copied, and so must not change until it has been flushed."""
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
        self._held, self._room = [], _HUGE_PAGE_BYTES - self._written % _HUGE_PAGE_BYTES


def _as_bytes(data: bytes | memoryview) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")
