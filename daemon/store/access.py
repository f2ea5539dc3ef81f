"""Who may read the state folder.

What it holds was made from the inputs, some of which may be private or gone. So none of it is open
to all users, whatever the inputs' modes are now. The store is open to the socket's group, whose
members can ask the daemon for all of it anyway, and so keep the shortcut. The folder itself and its
lock stay within everyone's reach, since they hold no data and the socket lies beside them.

A folder's mode protects all that is below it. The objects' own modes follow the umask.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardfeed.daemon.problems import ProblemError

_FOLDERS = "store", "tmp", "pins", "outputs"
_FILES = "catalog.sqlite*", "daemon.log*"
FOLDER_MODE, FILE_MODE = 0o770, 0o660
"""Each of these entries is created with one of these modes, less the umask."""


def close_to_others(state_dir: Path) -> None:
    """Close the entries that an earlier release, a copy or a chmod has left open to all users."""
    for path, status in _entries(state_dir):
        if not status.st_mode & stat.S_IRWXO:
            continue
        try:
            path.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXO)
        except OSError as failure:
            # A volume that has no modes shows each file as ours, or as anyone's to write.
            if status.st_uid != os.geteuid() and not status.st_mode & stat.S_IWOTH:
                raise ProblemError(
                    path,
                    f"every user can read it, and the daemon cannot change that ({failure.strerror})",
                    "Have its owner run `chmod o-rwx` on it, or give it to the daemon's user",
                ) from None


def share_with_socket(state_dir: Path, socket: os.stat_result) -> None:
    """Leave the entries open to no group but one that may connect, and let that one read the store."""
    for name in _FOLDERS:
        with suppress(OSError):  # whatever needs the folder reports a full disk
            (state_dir / name).mkdir(FOLDER_MODE, exist_ok=True)
    group = socket.st_gid if socket.st_mode & stat.S_IWGRP else None
    for path, status in _entries(state_dir):
        mode = stat.S_IMODE(status.st_mode)
        with suppress(OSError):  # an entry of another user's stays with the group that shares it
            if status.st_gid != group:
                path.chmod(mode := mode & ~stat.S_IRWXG)
            if path.name == "store" and group is not None:
                os.chown(path, -1, group)
                path.chmod(mode | stat.S_IRGRP | stat.S_IXGRP)


def _entries(state_dir: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for pattern in (*_FOLDERS, *_FILES):
        for path in state_dir.glob(pattern):
            try:
                status = path.stat()
            except OSError:
                continue
            yield path, status
