"""A stored set's files, mapped side by side, and the checks that they stay as the daemon verified them."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import finalize

import numpy as np

from shardfeed.protocol.files import Stamp, stamp_at, stamp_of
from shardfeed.protocol.maps import Region
from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.streams.read_ahead import will_read
from shardfeed.protocol.streams.shuffle import Ints

_MOST_DESCRIPTORS = 8
"""A set with more files than this holds none of them open, since a process may often open only 1,024."""
_CHECKS_SHARE = 0.03
"""The checks of such a set are spaced out so that they take at most this share of the time."""


class SetFiles:
    """The files with these paths and stamps. Offsets count bytes in `memory`, which has two margins."""

    def __init__(self, files: Sequence[tuple[str, Stamp]], margin: int) -> None:
        self._files, self._next_check = files, 0.0
        self._descriptors: list[int] = []
        # During a `__del__`, another thread could still get this object by a weak reference.
        finalize(self, _close_all, self._descriptors)
        region = Region([stamp.size for _, stamp in files], margin)
        self.memory, self.offsets = region.memory, np.array(region.offsets, np.int64)
        for index, (path, stamp) in enumerate(files):
            with open_verified(path, stamp) as descriptor:
                region.map(index, descriptor)
                if len(files) <= _MOST_DESCRIPTORS:
                    self._descriptors.append(os.dup(descriptor))

    def require_unchanged(self) -> None:
        """Raise if a file was written to. The removal of one that is held open does no harm."""
        if self._descriptors:
            for descriptor, (_, stamp) in zip(self._descriptors, self._files, strict=True):
                status = os.fstat(descriptor)
                if status.st_mtime_ns != stamp.mtime_ns or status.st_size != stamp.size:
                    raise DamagedObjectError
        elif (began := time.monotonic()) >= self._next_check:
            if any(stamp_at(path) != stamp for path, stamp in self._files):
                raise DamagedObjectError
            self._next_check = began + (time.monotonic() - began) / _CHECKS_SHARE

    def touch(self, offset: int) -> None:
        """Read one byte with `pread`. The map would fetch much more."""
        index = int(self.offsets.searchsorted(offset, side="right")) - 1
        with self._opened(index) as descriptor:
            os.pread(descriptor, 1, offset - self.offsets.item(index))

    def will_read(self, offsets: Ints, length: int) -> None:
        """Have the kernel fetch `length` bytes from each of these offsets on.

        Left to itself, it fetches all of its read-ahead size around each, one after another.
        """
        owners = self.offsets[1:].searchsorted(offsets, side="right")
        for index in set(owners.tolist()):
            with self._opened(index) as descriptor:
                will_read(
                    descriptor, (offsets[owners == index] - self.offsets[index]).tolist(), length
                )

    @contextmanager
    def _opened(self, index: int) -> Iterator[int]:
        if self._descriptors:
            yield self._descriptors[index]
        else:
            with open_verified(*self._files[index]) as descriptor:
                yield descriptor


@contextmanager
def open_verified(path: str, stamp: Stamp) -> Iterator[int]:
    """Yield a descriptor of a file in the store, unless it is gone or has another stamp."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise DamagedObjectError from None
    try:
        if stamp_of(os.fstat(descriptor)) != stamp:
            raise DamagedObjectError
        yield descriptor
    finally:
        os.close(descriptor)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
