"""How a change to a file is noticed without reading it."""

import os

Stamp = tuple[int, int, int, int]
"""Size, mtime, ctime and inode. `cp -p` over a file keeps all but the ctime."""


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def stamp_at(path: str | os.PathLike[str]) -> Stamp | None:
    try:
        return stamp_of(os.stat(path))
    except (OSError, ValueError):
        return None
