"""The builder process. It runs one task at a time, and is the only process that maps users' files."""

import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec

from shardfeed.daemon.problems import InputMovedError, ProblemError
from shardfeed.daemon.processes.link import Link
from shardfeed.protocol.objects import DamagedObjectError

P = ParamSpec("P")
_BEAT_SECONDS = 0.25


class Report(NamedTuple):
    """What a builder is working on. After a crash, `item` names the input to blame."""

    item: str
    done: int
    total: int
    ticks: int = 0


class Outcome(NamedTuple):
    value: Any
    failure: Exception | None


class BuilderBugError(Exception):
    """A task raised something that it was not written to raise."""


class Progress:
    def __init__(self, send: Callable[[Report], None] = lambda _: None) -> None:
        self._send = send
        self.report = Report("", 0, 0)
        self._lock = threading.Lock()

    def begin(self, item: str, total: int = 0, done: int = 0) -> None:
        with self._lock:
            self.report = Report(item, done, total)
            self._send(self.report)

    def advance(self, amount: int) -> None:
        with self._lock:
            self.report = self.report._replace(done=self.report.done + amount)

    def tick(self) -> None:
        """Show signs of life during work that has no measure."""
        self.report = self.report._replace(ticks=self.report.ticks + 1)

    def repeat(self) -> None:
        with self._lock:
            self._send(self.report)


class Task:
    """A call to make in a builder. The function gets a Progress before its other arguments."""

    def __init__(
        self, function: Callable[Concatenate[Progress, P], Any], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self._call: tuple[Callable[..., Any], Any, Any] = function, args, kwargs

    def run(self, progress: Progress) -> Outcome:
        function, args, kwargs = self._call
        try:
            return Outcome(function(progress, *args, **kwargs), None)
        except (ProblemError, InputMovedError, DamagedObjectError) as failure:
            return Outcome(None, failure)
        except OSError as failure:
            # A library's subclass may not unpickle, and must not be imported by the supervisor.
            plain = OSError(failure.errno, failure.strerror or str(failure), failure.filename)
            return Outcome(None, plain)
        except Exception as failure:
            where = traceback.extract_tb(failure.__traceback__)[-1]
            return Outcome(None, BuilderBugError(f"{failure!r:.300} in {where.name}"))


def run(link: Link) -> None:
    progress = Progress(link.send_now)

    def beat() -> None:
        while True:
            progress.repeat()
            time.sleep(_BEAT_SECONDS if progress.report.item else 1)

    threading.Thread(target=beat, daemon=True).start()
    while True:
        for task in link.wait():
            outcome = task.run(progress)
            progress.report = Report("", 0, 0)
            link.send_now(outcome)
