"""The state folder itself: its owner and its format version."""

import os
import stat
from pathlib import Path

from shardfeed.daemon.problems import ProblemError
from shardfeed.daemon.store.access import close_to_others
from shardfeed.daemon.store.lock import Lock
from shardfeed.protocol.files import written_whole

STATE_FORMAT = 2
"""Format 1 differs only in the catalog, which `format_1.py` converts as it is read."""


class StateFolder:
    """Holding one means holding the lock."""

    def __init__(self, path: Path, command: str) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        self.lock = Lock(path, command)
        try:
            self._check_format()
            close_to_others(path)
            # Trainers of other users pass through to the socket, whatever the umask.
            mode = stat.S_IMODE(path.stat().st_mode)
            if mode & 0o011 != 0o011:
                path.chmod(mode | 0o011)
        except BaseException:
            self.close()
            raise

    def is_in_place(self) -> bool:
        """Whether the folder at the path is this one, and can be used now."""
        try:
            return not self.is_gone()
        except OSError:
            return False

    def is_gone(self) -> bool:
        """Whether it was deleted, or the root swapped for another. Raises if its volume cannot say."""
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
