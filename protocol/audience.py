"""Who may read a file, and how a file is kept to those readers."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Audience(NamedTuple):
    """The users who may read a file beside its owner: all of them, one group, or none."""

    everyone: bool = False
    group: int | None = None

    def __and__(self, other: "Audience") -> "Audience":
        """The users who are in both. Two different groups are taken to share no member."""
        if self.everyone or self == other:
            return other
        return self if other.everyone else OWNER

    def __str__(self) -> str:
        if self.everyone:
            return "everyone"
        return "owner" if self.group is None else f"group:{self.group}"

    @classmethod
    def parse(cls, text: str) -> "Audience":
        """The inverse of `str`. A text that is damaged gives the owner alone."""
        kind, _, group = text.strip().partition(":")
        if kind == "group" and group.isdecimal():
            return cls(group=int(group))
        return EVERYONE if kind == "everyone" else OWNER

    def covers(self, status: os.stat_result) -> bool:
        """Whether the mode of this file lets nobody else read it."""
        is_group_allowed = not status.st_mode & stat.S_IRGRP or status.st_gid == self.group
        return self.everyone or (is_group_allowed and not status.st_mode & stat.S_IROTH)


EVERYONE, OWNER = Audience(everyone=True), Audience()


def audience_of(status: os.stat_result) -> Audience:
    """Who may read this file, or pass through this folder, going by its own mode."""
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


def _umask() -> int:
    """Reading the umask means setting it. Another thread meets only a stricter one meanwhile."""
    umask = os.umask(0o077)
    os.umask(umask)
    return umask
