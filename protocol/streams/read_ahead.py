"""Reading ahead on data that is not in memory.

A disk serves many reads at once several times as fast as one after another. So a reader tells the
kernel of all the reads of its next group of batches. That would slow it down on cached files, so it
first tries a few of them. macOS has no such hint for many small reads, and reads as they come.
"""

import os
import resource
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import TypeVar

T = TypeVar("T")
_TAKES_HINTS = hasattr(os, "posix_fadvise")
# Linux cuts a hint to the device's read-ahead size, which is at least this by default.
_HINT_BYTES = 1 << 17
# A file system in user space, such as a mounted bucket, counts no blocks. Its reads show by their time.
_SLOW_READ_SECONDS = 0.01


def one_ahead(groups: Iterable[T], announce: Callable[[T], None]) -> Iterator[T]:
    """Yield the groups, and call `announce` on each before the previous one is yielded."""
    waiting: list[T] = []
    for group in groups:
        announce(group)
        yield from waiting
        waiting = [group]
    yield from waiting


class ColdProbe:
    """Tells, group after group, whether a reader's data must come from the disk."""

    def __init__(self) -> None:
        self._thread: int | None = None
        self._blocks = 0

    def is_cold(self, read: Callable[[T], object], samples: Sequence[T]) -> bool:
        """Return whether the next group is likely to be read from the disk.

        If this thread read the last group, the kernel's count of its disk reads since then says more than
        a few samples could. Otherwise all the samples are tried.
        """
        if not _TAKES_HINTS:
            return False
        thread, blocks = threading.get_ident(), _blocks_read()
        is_same_thread, has_read = thread == self._thread, blocks > self._blocks
        self._thread, self._blocks = thread, blocks
        if is_same_thread:
            return has_read or is_cold(read, samples[:1])
        return is_cold(read, samples)


def is_cold(read: Callable[[T], object], samples: Iterable[T]) -> bool:
    """Return whether reading any of the samples goes to the disk. Errors are left to the real read."""
    if not _TAKES_HINTS:
        return False
    blocks = _blocks_read()
    for sample in samples:
        started = time.monotonic()
        with suppress(OSError):
            read(sample)
        if _blocks_read() > blocks or time.monotonic() - started > _SLOW_READ_SECONDS:
            return True
    return False


def will_read(descriptor: int, offsets: Iterable[int], length: int) -> None:
    """Have the kernel begin to fetch `length` bytes at each offset."""
    will_read_ranges(descriptor, zip(offsets, repeat(length)))


def will_read_ranges(descriptor: int, ranges: Iterable[tuple[int, int]]) -> None:
    """Have the kernel begin to fetch these ranges, each an offset and a length."""
    advise, advice = os.posix_fadvise, os.POSIX_FADV_WILLNEED
    with suppress(OSError):
        for offset, length in ranges:
            while length > _HINT_BYTES:
                advise(descriptor, offset, _HINT_BYTES, advice)
                offset, length = offset + _HINT_BYTES, length - _HINT_BYTES
            advise(descriptor, offset, length, advice)


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
