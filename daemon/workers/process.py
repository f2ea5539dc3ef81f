"""One child process of the supervisor."""

import gc
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from shardfeed.daemon.workers.link import Link

_ENVIRONMENT = {
    # Idle thread pools cost start-up time and memory.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # glibc would otherwise hand each batch's memory back to the kernel, and fault it in again.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}


def collect_seldom() -> None:
    """Make garbage collections rare.

    Each new shard makes a few tuples for every known shard, which would set off a full
    collection of 50 ms.
    """
    gc.freeze()
    gc.set_threshold(20_000)


class Role(NamedTuple):
    """What a worker does, and how it is run."""

    name: str
    module: str
    """The module whose `run` the worker calls."""
    stall_factor: float = 1
    """A worker that still reports but makes no progress gets this many times `server.hang_seconds`."""
    is_background: bool = False
    """Whether the work is long, and should not make trainers wait for the CPU."""
    descriptors: tuple[int, ...] = ()
    """The file descriptors that the worker inherits."""


class WorkerProcess:
    def __init__(self, role: Role) -> None:
        ours, theirs = socket.socketpair()
        self.link = Link(ours)
        with theirs:
            arguments = [role.name, role.module, str(theirs.fileno()), str(os.getpid())]
            environment = {k: v for k, v in os.environ.items() if k != "NOTIFY_SOCKET"}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shardfeed.daemon.workers.child", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *role.descriptors],
                env=environment | _ENVIRONMENT,
                process_group=0,  # Ctrl-C reaches the supervisor alone
            )
        self.pid = self._process.pid
        if role.is_background:
            self._lower_priority()

    def end(self) -> str:
        """Kill the process if it still runs, and say how it ended."""
        self._process.kill()
        self.link.close()
        # A process may be stuck in the kernel, as on a dead network volume, so the wait is short.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode
        if status is None or status >= 0:
            return f"exited with status {status}"
        names = {known.value: known.name for known in signal.Signals}
        return f"was killed by {names.get(-status, -status)}"

    def _lower_priority(self) -> None:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.pid, os.getpriority(os.PRIO_PROCESS, 0) + 8)
