"""Files on disk: noticing that one has changed, who may read it, and writing it whole."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple


class Stamp(NamedTuple):
    """What `stat` says of a file. A different stamp means that the file may have changed.

    The ctime is included because `cp -p` over a file can keep all the other fields.
    """

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


def stamp_of(status: os.stat_result) -> Stamp:
    # This costs half as much as `Stamp(...)`. An idle daemon calls it for every file at every scan.
    return tuple.__new__(
        Stamp, (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    )


def stamp_at(path: str | os.PathLike[str]) -> Stamp | None:
    """Return the file's stamp, or None if the file cannot be reached."""
    try:
        return stamp_of(os.stat(path))
    except (OSError, ValueError):
        return None


class Audience(NamedTuple):
    """The users who may read a file beside its owner: all of them, one group, or none."""

    everyone: bool = False
    group: int | None = None

    def __and__(self, other: "Audience") -> "Audience":
        """Return the users who are in both. Two different groups are taken to share no member."""
        if self.everyone or self == other:
            return other
        return self if other.everyone else OWNER

    def __str__(self) -> str:
        if self.everyone:
            return "everyone"
        return "owner" if self.group is None else f"group:{self.group}"

    @classmethod
    def parse(cls, text: str) -> "Audience":
        """Read what `str` wrote. Damaged text gives the narrowest audience, the owner alone."""
        kind, _, group = text.strip().partition(":")
        if kind == "group" and group.isdecimal():
            return cls(group=int(group))
        return EVERYONE if kind == "everyone" else OWNER

    def covers(self, status: os.stat_result) -> bool:
        """Return whether a file's mode keeps out everyone who is not in this audience."""
        is_group_allowed = not status.st_mode & stat.S_IRGRP or status.st_gid == self.group
        return self.everyone or (is_group_allowed and not status.st_mode & stat.S_IROTH)


EVERYONE, OWNER = Audience(everyone=True), Audience()


def audience_of(status: os.stat_result) -> Audience:
    """Return who may read this file, or pass through this folder, going by its own mode."""
    allowed = status.st_mode << 2 if stat.S_ISDIR(status.st_mode) else status.st_mode
    if not allowed & stat.S_IRGRP:
        return OWNER
    return EVERYONE if allowed & stat.S_IROTH else Audience(group=status.st_gid)


def create_for(path: Path, audience: Audience) -> int:
    """Open a new file to write. At no moment can more read it than `audience` and the umask allow."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    descriptor = os.open(path, flags, 0o666 if audience.everyone else 0o600)
    if audience.group is not None:
        with suppress(OSError):  # if we are not in that group, the file stays ours alone
            os.chown(descriptor, -1, audience.group)
            os.chmod(descriptor, 0o640 & ~_umask())
    return descriptor


def close_to(path: Path, audience: Audience) -> None:
    """Close a file to all users who are not in `audience`, if it is there and may be changed."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        if not audience.covers(status := path.stat()):
            allowed = 0o750 if status.st_gid == audience.group else 0o700
            path.chmod(stat.S_IMODE(status.st_mode) & allowed)


def _umask() -> int:
    """Return the umask, which can only be read by setting it.

    Another thread that creates a file meanwhile gets a stricter one, never a looser one.
    """
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def temporary_beside(path: Path) -> Path:
    """Return the name under which `path` is written before it is renamed.

    Each file has one writer, so the name is fixed, and what a crash leaves is easy to find.
    """
    return path.with_name(f".{path.name}.shardfeed-tmp")


@contextmanager
def written_whole(
    path: Path, *, durable: bool, temporary: Path | None = None, audience: Audience = EVERYONE
) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` if the block succeeds, and is removed if the block raises.

    With `durable`, the file and its name are on the disk by the time that the block is left.
    """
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
        # File systems that lack F_FULLFSYNC each raise a different error.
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
