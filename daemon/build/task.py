"""Tasks, which are the calls that a job has a builder make, and the builder's loop that runs them."""

from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec

from shardfeed.daemon.problems import InputChangedError, ProblemError, log_traceback
from shardfeed.daemon.workers.heartbeat import Progress, Report
from shardfeed.daemon.workers.link import Link
from shardfeed.protocol.objects import DamagedObjectError

P = ParamSpec("P")


class Outcome(NamedTuple):
    """The value that a task returned, or the exception that it raised."""

    value: Any
    failure: Exception | None = None


class BuilderError(Exception):
    """A builder died, hung or never started, or its task raised what it was not written to raise."""

    def __init__(self, reason: str, report: Report) -> None:
        super().__init__(reason, report)
        self.reason = reason
        """What happened to the builder, as the rest of a sentence, such as "was killed by SIGBUS"."""
        self.input = report.item if report.is_input else None
        """The input that the builder was reading as it died, if there was one."""


class Task:
    """A call that is pickled and sent to a builder. The function's first argument is a `Progress`."""

    def __init__(
        self, function: Callable[Concatenate[Progress, P], Any], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self._call: tuple[Callable[..., Any], Any, Any] = function, args, kwargs

    def run(self, progress: Progress) -> Outcome:
        function, args, kwargs = self._call
        try:
            return Outcome(function(progress, *args, **kwargs))
        except (ProblemError, InputChangedError, DamagedObjectError) as failure:
            return Outcome(None, failure)
        except OSError as failure:
            # A library's subclass may not unpickle, and must not be imported by the supervisor.
            plain = OSError(failure.errno, failure.strerror or str(failure), failure.filename)
            return Outcome(None, plain)
        except Exception as failure:
            log_traceback()
            return Outcome(None, BuilderError(f"raised {failure!r:.300}", Report()))


def run(link: Link, progress: Progress) -> None:
    """Run the tasks that the supervisor sends, one at a time. This is the builder process's main loop."""
    while True:
        for task in link.wait():
            outcome = task.run(progress)
            progress.finish()
            link.send_now(outcome)
