"""Files that a program still has open for writing.

A writer may pause for longer than a file takes to settle. A table has no footer until it is closed, and
the last line of a text may be cut, so such a file would be taken for a bad one.
"""

import fcntl
import os
import signal
from collections.abc import Collection, Iterator
from pathlib import Path

from shardfeed.daemon.build.builds import Tasks
from shardfeed.daemon.build.job import Job
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.workers.heartbeat import Progress

_RECHECK_SECONDS = 30


class OpenFiles:
    """Those of a job's inputs that were last found open. Closing one is an event, which wakes the job."""

    def __init__(self, job: Job) -> None:
        self._job, self._folder = job, Path()
        self.names: Collection[str] = ()

    def check(self, folder: Path, names: list[str]) -> Tasks:
        """Find out which of these files, which the job is about to read, are open."""
        job, self._folder = self._job, folder
        task = Task(find_open_files, folder, names)
        self.names = (yield from job.builds.run_once("open", task, folder)) or () if names else ()
        if self.names and job.context.serving:
            job.wake(job.context.clock() + _RECHECK_SECONDS)

    def problems(self) -> Iterator[Problem]:
        """Yield a warning for each file that `build` leaves out. A daemon only waits for them."""
        if not self._job.context.serving:
            yield from (open_file_warning(self._folder / name) for name in sorted(self.names))


def open_file_warning(path: Path) -> Problem:
    cause = "a program has it open for writing, so it is left out"
    return warning(path, cause, "Run this command again once that has finished")


def find_open_files(progress: Progress, folder: Path, names: list[str]) -> set[str]:
    """Return those of the files that are open for writing. This is a task."""
    progress.begin(folder.name)
    found = set()
    for name in names:
        progress.tick()
        if _is_open_for_writing(folder / name):
            found.add(name)
    return found


def _is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. That shows only this host's writers of our own files."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    try:
        with open(path, "rb") as file:
            try:
                # A writer that opens the file during the lease would send SIGIO, which ends a process.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return _grants_leases(path)
    except OSError:
        pass
    return False


def _grants_leases(path: Path) -> bool:
    """NFS refuses a lease on any file that the server has not delegated, so that says nothing."""
    device = path.stat().st_dev
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        own = [
            line for line in mounts if line.split()[2] == f"{os.major(device)}:{os.minor(device)}"
        ]
    return not any(line.partition(" - ")[2].startswith(("nfs", "cifs", "smb")) for line in own)
