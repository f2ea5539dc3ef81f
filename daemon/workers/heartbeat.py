"""How every worker shows that it is alive, and what it is working on.

A thread repeats the worker's report. If the reports stop, the process is stopped or starved. If
they no longer change, its work is stuck.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

_BUSY_SECONDS, _IDLE_SECONDS = 0.25, 1.0


class Report(NamedTuple):
    """What a worker is working on, and how far it has come. `item` is empty between tasks."""

    item: str = ""
    done: int = 0
    total: int = 0
    is_input: bool = False
    """Whether `item` is a user's input that is being read. Only then is a crash blamed on it."""
    ticks: int = 0
    """A count that only makes the report differ, for work that has no measure."""


class Progress:
    """A worker's current report. Tasks update it, and `beat_for_ever` sends it to the supervisor."""

    def __init__(self, send: Callable[[Report], None] = lambda _: None) -> None:
        self._send = send
        self.report = Report()
        self._lock = threading.Lock()

    def begin(self, item: str, total: int = 0, done: int = 0) -> None:
        """Start on work that no input can be blamed for."""
        self._announce(Report(item, done, total))

    def begin_reading(self, item: str, total: int = 0, done: int = 0) -> None:
        """Start to read a user's input. If the worker now dies, that input is blamed."""
        self._announce(Report(item, done, total, is_input=True))

    def finish(self) -> None:
        with self._lock:
            self.report = Report()

    def advance(self, amount: int) -> None:
        with self._lock:
            self.report = self.report._replace(done=self.report.done + amount)

    def tick(self) -> None:
        """Show signs of life during work that has no measure."""
        with self._lock:
            self.report = self.report._replace(ticks=self.report.ticks + 1)

    def beat_for_ever(self) -> None:
        while True:
            with self._lock:
                self._send(self.report)
            time.sleep(_BUSY_SECONDS if self.report.item else _IDLE_SECONDS)

    def _announce(self, report: Report) -> None:
        with self._lock:
            self.report = report
            self._send(report)
