"""Putting files into the page cache and out of it, and checking that it worked."""

import ctypes
import mmap
import os

import numpy as np

from tests.support.daemon import until

_libc = ctypes.CDLL(None, use_errno=True)


def make_warm(paths):
    """Cached pages can go by themselves, so call this just before a turn."""
    buffer = bytearray(1 << 20)

    def read():
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        return min(map(_cached_share, paths)) > 0.99

    until(read, 120, what="the files to stay in memory")


def make_cold(paths):
    """The kernel keeps pages that are dirty or mapped, so this waits until the last reader has gone."""

    def drop():
        for path in paths:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return not any(map(_cached_share, paths))

    until(drop, what="the files to be cold: does a process map them, or is $TMPDIR a tmpfs?")


def _cached_share(path):
    data = np.memmap(path, np.uint8, "r")
    pages = np.empty(-(-len(data) // mmap.PAGESIZE), np.uint8)
    if _libc.mincore(data.ctypes, ctypes.c_size_t(len(data)), pages.ctypes):
        raise OSError(ctypes.get_errno(), f"mincore failed on {path}")
    return (pages & 1).mean()
