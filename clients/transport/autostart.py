"""Starting a detached daemon on a root where none answers."""

import fcntl
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shardfeed.clients.transport.clock import SLICE_SECONDS
from shardfeed.protocol.endpoint import BAD_CONFIGURATION, FAILED, LOCKED, READY
from shardfeed.protocol.errors import UnreachableError, UsageError

IDLE_SECONDS = 60
_PAUSE_SECONDS = 1.0
_SERVICE_VARIABLES = "NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"
"""The variables that a daemon does not inherit. A trainer may be a systemd service, and its daemon must
not report to systemd in its name."""


class DaemonStarter:
    def __init__(self) -> None:
        self._next_try = 0.0

    def start(self, root: Path, keep_waiting: Callable[[], bool]) -> None:
        """Start a daemon on `root`, and wait for it while `keep_waiting` allows. Raise if none can start.

        Do nothing if another process is starting one, or if this process tried less than a second ago.
        """
        if time.monotonic() < self._next_try:
            return
        with _starting_lock(root) as has_lock:
            if not has_lock:
                return
            report = _launch(root, keep_waiting)
        self._next_try = time.monotonic() + _PAUSE_SECONDS
        if report is None:
            return
        text, _, outcome = report.strip().rpartition("\n")
        if outcome not in (READY, LOCKED):
            cause = text if outcome in (FAILED, BAD_CONFIGURATION) else report.strip()
            kind = UsageError if outcome == BAD_CONFIGURATION else UnreachableError
            raise kind(
                f"No daemon can be started on {root}. "
                + (cause or f"It ended without a word; run `shardfeed serve {root}` to see why.")
            )


@contextmanager
def _starting_lock(root: Path) -> Iterator[bool]:
    """Try to lock the root folder, and yield False if another process holds that lock.

    The lock only keeps hundreds of ranks from each launching a process. Which daemon serves the root is
    decided by the state folder's own lock.
    """
    with ExitStack() as held:
        has_lock = True
        try:
            descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may have a copy
        except OSError as failure:
            has_lock = not isinstance(failure, BlockingIOError)
        yield has_lock


def _launch(root: Path, keep_waiting: Callable[[], bool]) -> str | None:
    """Launch a daemon, and return its report of its start, or None if the wait ends first."""
    serve = [sys.executable, "-P", "-m", "shardfeed", "serve", str(root)]
    # The shell exits at once, so the daemon is neither the trainer's child nor in its process group.
    with subprocess.Popen(
        ["/bin/sh", "-c", '"$@" &', "sh", *serve, f"--idle-exit={IDLE_SECONDS}", "--detached"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={name: value for name, value in os.environ.items() if name not in _SERVICE_VARIABLES},
        start_new_session=True,
    ) as shell:
        assert shell.stdout is not None
        report, poller = b"", select.poll()
        poller.register(shell.stdout, select.POLLIN)
        while keep_waiting():
            if poller.poll(SLICE_SECONDS * 1000):
                if not (more := os.read(shell.stdout.fileno(), 1 << 16)):
                    return os.fsdecode(report)
                report += more
    return None
