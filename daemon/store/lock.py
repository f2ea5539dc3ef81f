"""The lock that gives a state folder one owner, and how `shardfeed serve` takes it over.

A daemon that ends when idle **gives way**: it stops, and none starts, while another process holds the
file `wanted`. That needs no signal, so it works across users, containers and hosts.
"""

import fcntl
import os
import re
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

from shardfeed.daemon.problems import ProblemError

GIVES_WAY = "serve --idle-exit"
"""The command under which a daemon that gives way holds the lock."""
_HOLDER = re.compile(r"`shardfeed (?P<command>.*)`, pid (?P<pid>\d+) on (?P<host>\S+)")
_NAME_WAIT_SECONDS, _KILL_SECONDS, _GIVE_UP_SECONDS = 0.2, 10, 15


class RootInUseError(ProblemError):
    is_on_this_host = True


class Lock:
    """An flock on the file `lock`, which names its holder. The kernel drops it when the process ends."""

    def __init__(self, folder: Path, command: str) -> None:
        self._folder = folder
        self.descriptor = _open(folder / "lock")
        try:
            self._take(command)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self.descriptor)

    def is_wanted(self) -> bool:
        """Return whether a `shardfeed serve` is waiting for the lock."""
        try:
            wanted = os.open(self._folder / "wanted", os.O_RDONLY)
        except OSError:
            return False
        try:
            return not _try_lock(wanted, fcntl.LOCK_SH)
        finally:
            os.close(wanted)

    def _take(self, command: str) -> None:
        if command == GIVES_WAY and self.is_wanted():
            raise self._in_use("a `shardfeed serve` that is starting")
        if not _try_lock(self.descriptor):
            time.sleep(_NAME_WAIT_SECONDS)  # a holder writes its name just after it takes the lock
            if command == "serve" and self._holder_is(command=GIVES_WAY):
                self._take_over()
            if not _try_lock(self.descriptor):
                raise self._in_use(self._holder or "another process")
        holder = f"`shardfeed {command}`, pid {os.getpid()} on {socket.gethostname()}"
        # The name goes over the old one, with no truncation, so it needs no space on a full disk.
        os.pwrite(self.descriptor, holder.encode().ljust(200), 0)

    def _take_over(self) -> None:
        """Ask the holder to give way, and wait for the lock. A holder that takes too long is killed."""
        wanted, began = _open(self._folder / "wanted"), time.monotonic()
        try:
            while not _try_lock(self.descriptor) and self._holder_is(command=GIVES_WAY):
                _try_lock(wanted)
                if (waited := time.monotonic() - began) > _GIVE_UP_SECONDS:
                    return
                if waited > _KILL_SECONDS:
                    self._kill_holder()
                time.sleep(0.02)
        finally:
            os.close(wanted)

    def _kill_holder(self) -> None:
        """Kill a holder that is stopped or hung.

        If the holder is in another container, its pid may be some other process's here. So that process
        is killed only if it has the lock file open.
        """
        if found := self._holder_is(host=socket.gethostname()):
            with suppress(OSError):
                holds = Path(f"/proc/{found['pid']}/fd").iterdir()
                if any(os.path.samestat(one.stat(), os.fstat(self.descriptor)) for one in holds):
                    os.kill(int(found["pid"]), signal.SIGKILL)

    @property
    def _holder(self) -> str:
        return os.pread(self.descriptor, 200, 0).decode(errors="replace").strip()

    def _holder_is(self, **fields: str) -> re.Match[str] | None:
        """Return the holder's command, pid and host, if they have these values."""
        found = _HOLDER.fullmatch(self._holder)
        return found if found and fields.items() <= found.groupdict().items() else None

    def _in_use(self, holder: str) -> RootInUseError:
        found = _HOLDER.fullmatch(holder)
        error = RootInUseError(
            self._folder,
            f"this root is in use by {holder}",
            "Stop that process first; a running daemon keeps the outputs current by itself",
        )
        error.is_on_this_host = not found or found["host"] == socket.gethostname()
        return error


def _open(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)


def _try_lock(descriptor: int, how: int = fcntl.LOCK_EX) -> bool:
    """Take the lock if it is free, and return whether it is now held."""
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
