"""The state folder itself: its format version, and the lock that gives it one owner."""

import fcntl
import os
import socket
import stat
from pathlib import Path

from shardfeed.daemon.problems import ProblemError
from shardfeed.protocol.atomic import written_whole

STATE_FORMAT = 2
"""Format 1 differs only in the catalog, which `format_1.py` converts as it is read."""


class StateFolder:
    """Holding one means holding the lock. The kernel drops it when the process ends."""

    def __init__(self, path: Path, command: str) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take_lock(command)
            self._check_format()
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
            return not os.path.samestat(os.fstat(self._lock), (self.path / "lock").stat())
        except (FileNotFoundError, NotADirectoryError):
            return True

    def close(self) -> None:
        os.close(self._lock)

    def _take_lock(self, command: str) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(self._lock, 200).decode(errors="replace").strip() or "another process"
            raise ProblemError(
                self.path,
                f"this root is in use by {holder}",
                "Stop that process first; a running daemon keeps the outputs current by itself",
            ) from None
        holder = f"`shardfeed {command}`, pid {os.getpid()} on {socket.gethostname()}"
        # Written over the old text, with no truncation, so that it needs no space on a full disk.
        os.pwrite(self._lock, holder.encode().ljust(200), 0)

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
