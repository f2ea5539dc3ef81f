"""Mapping files into one range of addresses, so that a single numpy index can reach all of them.

Python's own `mmap` can neither choose the address nor map a file without holding a descriptor of it.
"""

import ctypes
import mmap
import os
from collections.abc import Sequence

import numpy as np

_MAP_FIXED = 0x10  # on Linux and on macOS
_HUGE_PAGE_BYTES = 2 << 20
_map = ctypes.CDLL(None, use_errno=True).mmap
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
        self.memory = np.frombuffer(reserved, np.uint8)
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


def _alignment(size: int) -> int:
    """Linux can map a large file by huge pages, but only at an address that is a multiple of their size."""
    return _HUGE_PAGE_BYTES if size >= _HUGE_PAGE_BYTES else mmap.PAGESIZE


def _rounded_up(number: int, multiple: int) -> int:
    return number + -number % multiple
