"""Files that appear whole or not at all."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shardfeed.protocol.audience import EVERYONE, Audience, create_for


def temporary_beside(path: Path) -> Path:
    """Each file has one writer, so the name is fixed and what a crash leaves is easy to find."""
    return path.with_name(f".{path.name}.shardfeed-tmp")


@contextmanager
def written_whole(
    path: Path, *, durable: bool, temporary: Path | None = None, audience: Audience = EVERYONE
) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends well, and vanishes if it does not."""
    temporary = temporary or temporary_beside(path)
    try:
        temporary.unlink(missing_ok=True)
        with open(create_for(temporary, audience), "wb") as file:
            yield file
            if durable:
                file.flush()
                sync_to_disk(file.fileno())
        os.replace(temporary, path)
    except BaseException as failure:
        with suppress(OSError):
            temporary.unlink()
        # An OSError with no errno is not the system's, and a file name would replace its message.
        if (
            isinstance(failure, OSError)
            and failure.errno
            and failure.filename in (None, str(temporary))
        ):
            failure.filename = str(path)
        raise
    if durable:
        sync_folder(path.parent)


def sync_to_disk(descriptor: int, *, with_times: bool = True) -> None:
    """Make a file outlast a power cut. On macOS, `fsync` leaves it in the drive's own cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        # File systems that lack it do not agree on an error.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    if with_times:
        os.fsync(descriptor)
    else:
        sync_data(descriptor)


def sync_data(descriptor: int) -> None:
    """Hand data to the drive early. Only `sync_to_disk` makes it durable on every system."""
    getattr(os, "fdatasync", os.fsync)(descriptor)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot sync a folder
            sync_to_disk(descriptor)
    finally:
        os.close(descriptor)
