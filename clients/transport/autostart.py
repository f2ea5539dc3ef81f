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

from shardfeed.clients.transport.waiting import SLICE_SECONDS
from shardfeed.protocol.endpoint import BAD_CONFIGURATION, FAILED, LOCKED, READY
from shardfeed.protocol.errors import UnreachableError, UsageError

IDLE_SECONDS = 60
_PAUSE_SECONDS = 1.0
_SERVICE_VARIABLES = "NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"
"""A trainer may be a systemd service, for which its daemon must not speak."""


class Starter:
    def __init__(self) -> None:
        self._next_try = 0.0

    def start(self, root: Path, keep_waiting: Callable[[], bool]) -> None:
        """Unless another process is at it, or this one just was. Raises if no daemon can start."""
        if time.monotonic() < self._next_try:
            return
        with _turn_at(root) as is_my_turn:
            if not is_my_turn:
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
def _turn_at(root: Path) -> Iterator[bool]:
    """This only spares hundreds of ranks a process each. The state folder's lock is what decides."""
    with ExitStack() as held:
        is_my_turn = True
        try:
            descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may have a copy
        except OSError as failure:
            is_my_turn = not isinstance(failure, BlockingIOError)
        yield is_my_turn


def _launch(root: Path, keep_waiting: Callable[[], bool]) -> str | None:
    """What the daemon says of its start. None if the wait ends first."""
    serve = [sys.executable, "-P", "-m", "shardfeed", "serve", str(root)]
    # The shell leaves at once, so the daemon is no child of the trainer's, nor in its group.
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
