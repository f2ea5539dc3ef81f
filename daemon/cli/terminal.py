"""The commands' plain lines, log and progress bars. Users' text is escaped here, on its way out."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from shardfeed.daemon.workers import heartbeat
from shardfeed.daemon.workers.heartbeat import Report
from shardfeed.protocol.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

log = logging.getLogger("shardfeed")
_BAR_AFTER_SECONDS, _REDRAW_SECONDS = 0.3, 0.1
_LINE_EVERY_SECONDS = 5
_JOURNAL_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4}


def echo(line: object, *, is_error: bool = False) -> None:
    """Print one line, with escapes in place of any control characters."""
    print(printable(str(line)), file=sys.stderr if is_error else sys.stdout, flush=True)


def passed_over_lines(status: dict[str, Any]) -> list[str]:
    return [f"Passed over: {row['message']}" for row in status["passed_over"]]


class Terminal(logging.Handler):
    """Shows the log and the builders' progress on standard error.

    Progress is drawn as bars in a terminal, and is logged as plain lines anywhere else.
    """

    def __init__(self, *, timestamps: bool = False) -> None:
        super().__init__()
        self._to_journal = _is_journal()
        self._timestamps = timestamps and not self._to_journal
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._next_shown: dict[str, float] = {}
        """For each job that is at work, the time from which its progress is next shown."""

    def __enter__(self) -> Self:
        log.addHandler(self)
        log.setLevel(logging.INFO)
        return self

    def __exit__(self, *_: object) -> None:
        self.show({})
        log.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            line = f"{record.levelname.lower()}: {line}"
        if self._to_journal:
            line = f"<{_JOURNAL_PRIORITIES.get(record.levelno, 6)}>{line}"
        elif self._timestamps:
            line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}"
        try:
            if self._bars:
                self._bars.console.out(line, highlight=False)
            else:
                print(line, file=sys.stderr, flush=True)
        except OSError:
            pass  # a full disk or a closed pipe under the log must not stop the daemon

    def show(self, reports: dict[str, Report]) -> None:
        """Show all the work in hand, which `reports` has by job. Short work is never shown."""
        now = time.monotonic()
        for job in self._next_shown.keys() - reports.keys():
            del self._next_shown[job]
            if self._bars and job in self._tasks:
                self._bars.remove_task(self._tasks.pop(job))
        if self._bars and not self._tasks:
            self._bars.stop()
            self._bars = None
        for job, report in reports.items():
            delay = _BAR_AFTER_SECONDS if self._is_terminal else _LINE_EVERY_SECONDS
            if now < self._next_shown.setdefault(job, now + delay):
                continue
            if self._is_terminal:
                self._draw(job, report)
            else:
                self._next_shown[job] = now + delay
                share = f", {min(report.done / report.total, 1):.0%}" if report.total else ""
                log.info("%s: working on %s%s.", job, report.item, share)

    @contextmanager
    def progress_of(self, job: str) -> Iterator[heartbeat.Progress]:
        """Yield a `Progress` for work that this process does itself, and show it until the block ends."""
        progress, is_done = heartbeat.Progress(), threading.Event()

        def keep_showing() -> None:
            while not is_done.wait(_REDRAW_SECONDS):
                self.show({job: progress.report})

        (thread := threading.Thread(target=keep_showing)).start()
        try:
            yield progress
        finally:
            is_done.set()
            thread.join()

    def _draw(self, job: str, report: Report) -> None:
        if self._bars is None:
            from rich import console, progress  # slow to import, and mostly not needed

            self._bars = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TimeElapsedColumn(),
                console=console.Console(stderr=True),
                transient=True,
            )
            self._bars.start()
        if job not in self._tasks:
            self._tasks[job] = self._bars.add_task("", total=None)
        description = f"{job}: {printable(report.item)[-50:]}"
        self._bars.update(
            self._tasks[job],
            description=description,
            completed=report.done,
            total=report.total or None,
        )


def _is_journal() -> bool:
    """Return whether standard error goes to systemd's journal, which adds its own timestamps."""
    try:
        status = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
