"""Reading ahead on data that is not in memory.

A disk serves many reads at once several times as fast as one after another. So a reader tells the
kernel of all the reads of its next group of batches. That would slow it down on cached files, so it
first tries a few of them. macOS has no such hint for many small reads, and reads as they come.
"""

import os
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
# Linux cuts a hint to the device's read-ahead size, which is at least this by default.
_HINT_BYTES = 1 << 17
# A file system in user space, such as a mounted bucket, counts no blocks. Its reads show by their time.
_SLOW_READ_SECONDS = 0.01


def one_ahead(groups: Iterable[T], announce: Callable[[T], None]) -> Iterator[T]:
    """The groups, each announced before the one ahead of it is given."""
    waiting: list[T] = []
    for group in groups:
        announce(group)
        yield from waiting
        waiting = [group]
    yield from waiting


def is_cold(read: Callable[[T], object], samples: Iterable[T]) -> bool:
    """Whether reading one of the samples goes to the disk. A failure is left for the real read."""
    if not hasattr(os, "posix_fadvise"):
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
    with suppress(OSError):
        for first in offsets:
            for at in range(first, first + length, _HINT_BYTES):
                size = min(_HINT_BYTES, first + length - at)
                os.posix_fadvise(descriptor, at, size, os.POSIX_FADV_WILLNEED)


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
