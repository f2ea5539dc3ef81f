"""How a change to a file is noticed without reading it."""

import os
from typing import NamedTuple


class Stamp(NamedTuple):
    """`cp -p` over a file keeps all of these but the ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


def stamp_of(status: os.stat_result) -> Stamp:
    # Half the cost of `Stamp(...)`, which an idle daemon pays for every file at every scan.
    return tuple.__new__(
        Stamp, (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    )


def stamp_at(path: str | os.PathLike[str]) -> Stamp | None:
    try:
        return stamp_of(os.stat(path))
    except (OSError, ValueError):
        return None
