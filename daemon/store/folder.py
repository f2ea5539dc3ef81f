"""The state folder itself: its format version, and who may read it.

The folder's data was made from the inputs, some of which may be private or gone. So none of that data
is open to all users, whatever the inputs' modes are now. The store is open to the socket's group, so
that its members can read the files directly. They could ask the daemon for all of it anyway. The folder
itself and its lock stay within everyone's reach, since they hold no data and the socket lies beside them.

A subfolder's mode protects all that is below it. The objects' own modes follow the umask.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardfeed.daemon.problems import ProblemError
from shardfeed.daemon.store.lock import Lock
from shardfeed.protocol.files import written_whole

STATE_FORMAT = 3
"""The format that is written. Format 2 lacks the indexes, and the formats of corpus and piece that came
with them. Format 1 also differs in the catalog, which `format_1.py` converts."""
_DATA_FOLDERS = "store", "tmp", "pins", "outputs"
_DATA_FILES = "catalog.sqlite*", "daemon.log*"
FOLDER_MODE, FILE_MODE = 0o770, 0o660
"""The modes, less the umask, with which the folders and files that hold data are created."""


class StateFolder:
    """An open state folder. Its lock is held until `close`. `command` is shown as the lock's holder."""

    def __init__(self, path: Path, command: str) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        self.lock = Lock(path, command)
        try:
            self._check_format()
            _close_to_others(path)
            # Trainers of other users pass through to the socket, whatever the umask.
            mode = stat.S_IMODE(path.stat().st_mode)
            if mode & 0o011 != 0o011:
                path.chmod(mode | 0o011)
        except BaseException:
            self.close()
            raise

    def is_in_place(self) -> bool:
        """Return whether the folder at the path is still this one, and can be used now."""
        try:
            return not self.is_gone()
        except OSError:
            return False

    def is_gone(self) -> bool:
        """Return whether the folder was deleted or replaced. Raise OSError if its volume cannot say."""
        try:
            return not os.path.samestat(os.fstat(self.lock.descriptor), (self.path / "lock").stat())
        except (FileNotFoundError, NotADirectoryError):
            return True

    def close(self) -> None:
        self.lock.close()

    def _check_format(self) -> None:
        file = self.path / "format"
        try:
            found = int(file.read_bytes())
        except (FileNotFoundError, ValueError):
            found = 0
        if found < STATE_FORMAT:
            with written_whole(file, durable=True) as stream:
                stream.write(b"%d\n" % STATE_FORMAT)
        if found > STATE_FORMAT:
            raise ProblemError(
                self.path,
                f"the state has format {found}, and this shardfeed reads up to {STATE_FORMAT}",
                "Upgrade shardfeed",
            )


def _close_to_others(state_dir: Path) -> None:
    """Close to other users any data that an earlier release, a copy or a chmod has left open."""
    for path, status in _data_entries(state_dir):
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
    """Let the group that may connect to the socket read the store, and shut out any other group."""
    for name in _DATA_FOLDERS:
        with suppress(OSError):  # a full disk is reported by whatever needs the folder
            (state_dir / name).mkdir(FOLDER_MODE, exist_ok=True)
    group = socket.st_gid if socket.st_mode & stat.S_IWGRP else None
    for path, status in _data_entries(state_dir):
        mode = stat.S_IMODE(status.st_mode)
        with suppress(OSError):  # another user's entry cannot be changed, and keeps its group
            if status.st_gid != group:
                path.chmod(mode := mode & ~stat.S_IRWXG)
            if path.name == "store" and group is not None:
                os.chown(path, -1, group)
                path.chmod(mode | stat.S_IRGRP | stat.S_IXGRP)


def _data_entries(state_dir: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for pattern in (*_DATA_FOLDERS, *_DATA_FILES):
        for path in state_dir.glob(pattern):
            try:
                status = path.stat()
            except OSError:
                continue
            yield path, status
