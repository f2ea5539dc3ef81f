"""Mapping files, and copying many ranges of the maps at once.

Python's own `mmap` can neither choose the address nor map a file without holding a descriptor of it.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_MAP_FIXED = 0x10  # on Linux and on macOS
_HUGE_PAGE_BYTES = 2 << 20
_MOST_RANGES = 1024  # IOV_MAX
_libc = ctypes.CDLL(None, use_errno=True)
_write_to_process = getattr(_libc, "process_vm_writev", None)
if _write_to_process:
    _write_to_process.restype = ctypes.c_ssize_t
    _write_to_process.argtypes = (
        ctypes.c_int,
        *[ctypes.c_void_p, ctypes.c_ulong] * 2,
        ctypes.c_ulong,
    )
_map = _libc.mmap
_map.restype = ctypes.c_void_p
_map.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64


class Region:
    """Room for files of these sizes, with `margin` bytes before and after. Where no file is, it reads as 0.

    The files stay mapped for as long as any view of `memory` is in use. To read a page that its file has
    lost kills the process with SIGBUS.
    """

    def __init__(self, sizes: Sequence[int], margin: int = 0) -> None:
        self._sizes = sizes
        room = sum([size + _alignment(size) for size in sizes]) + 2 * margin
        reserved = mmap.mmap(-1, _rounded_up(room, mmap.PAGESIZE), mmap.MAP_PRIVATE, mmap.PROT_READ)
        self._reserved, self.memory = reserved, np.frombuffer(reserved, np.uint8)
        self.address: int = self.memory.ctypes.data
        self.offsets: list[int] = []
        """Where in `memory` each file begins."""
        end = self.address + margin
        for size in sizes:
            start = _rounded_up(end, _alignment(size))
            self.offsets.append(start - self.address)
            end = start + size

    def map(self, index: int, descriptor: int) -> None:
        """Map a file at its place. The descriptor may be closed afterwards."""
        address, flags = self.address + self.offsets[index], mmap.MAP_SHARED | _MAP_FIXED
        if _map(address, self._sizes[index], mmap.PROT_READ, flags, descriptor, 0) != address:
            raise OSError(errno := ctypes.get_errno(), os.strerror(errno))

    def expect_random_reads(self) -> None:
        """Have the kernel fetch only the page that is asked for, if that is not in memory."""
        self._reserved.madvise(mmap.MADV_RANDOM)


def copy_ranges(
    addresses: NDArray[np.int64], lengths: NDArray[np.int64], into: NDArray[np.uint8]
) -> bool:
    """Copy ranges of this process's memory, end to end, and return whether they could all be read.

    The kernel does the copying, so a page that its file has lost ends the copy, and raises no SIGBUS.
    """
    if _write_to_process is None:
        return False
    sources, to = np.stack([addresses, lengths], axis=1), into.ctypes.data
    if lengths.sum() > len(into):
        raise ValueError("The ranges do not fit.")
    for first in range(0, len(sources), _MOST_RANGES):
        some = sources[first : first + _MOST_RANGES]
        size = int(some[:, 1].sum())
        target = (ctypes.c_size_t * 2)(to, size)
        if _write_to_process(os.getpid(), some.ctypes.data, len(some), target, 1, 0) != size:
            return False
        to += size
    return True


@functools.cache
def can_copy_ranges() -> bool:
    """Only Linux has the call that `copy_ranges` makes, and a sandbox may refuse it."""
    source, into = np.ones(1, np.uint8), np.zeros(1, np.uint8)
    return copy_ranges(np.array([source.ctypes.data]), np.array([1]), into) and bool(into[0])


def _alignment(size: int) -> int:
    """Linux can map a large file by huge pages, but only at an address that is a multiple of their size."""
    return _HUGE_PAGE_BYTES if size >= _HUGE_PAGE_BYTES else mmap.PAGESIZE


def _rounded_up(number: int, multiple: int) -> int:
    return number + -number % multiple
