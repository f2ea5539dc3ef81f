"""A job keeps one kind of output in step with its inputs.

Its `reconcile` runs in the supervisor, as a generator: it yields tasks for a builder and gets each
outcome back, so it reads from top to bottom and never blocks the loop.
"""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from shardfeed.daemon.building.builder import BuilderBugError, Outcome, Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.problems import (
    InputError,
    InputMovedError,
    PathLike,
    Problem,
    SetbackError,
    error,
    problem_of,
    warning,
)
from shardfeed.daemon.processes.pool import back_off
from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.inventory import Inventory
from shardfeed.daemon.store.outputs import Output, Published
from shardfeed.daemon.watching.scan import Area, Listing
from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.stamp import Stamp
from shardfeed.protocol.text import printable

log = logging.getLogger(__name__)
Steps = Generator[Task, Outcome, None]
MAX_CRASHES = 3
_LONGEST_RETRY_SECONDS = 30


class BuilderCrashError(Exception):
    def __init__(self, item: str, reason: str) -> None:
        self.item, self.reason = item, reason


class Version(NamedTuple):
    """Something in service, as events and metrics name it."""

    kind: str
    name: str
    version: str
    built: float

    def __str__(self) -> str:
        name = f"Set {self.name}" if self.kind == "calibration" else self.name
        return printable(f"{name} is at version {self.version}.")


@dataclass
class Workshop:
    """What the jobs share."""

    config: Config
    catalog: Catalog
    inventory: Inventory
    serving: bool
    """False under `build`, which waits for nothing."""
    audit_wanted: bool = False

    def output(self, name: str) -> Output:
        return Output(name, self.config.outputs[name], self.config.state_dir)


class _Setback(NamedTuple):
    look: object
    failures: int
    crashes: int
    retry_at: float
    problem: Problem | None
    """None while a retry is expected to succeed."""


class Job(ABC):
    name: ClassVar[str]
    keeps_builder: ClassVar[bool] = False
    """Whether its builder stays between tasks, which spares each landing a start-up."""

    def __init__(self, shop: Workshop) -> None:
        self.shop = shop
        self.listing: Listing | None = None
        self.due = math.inf
        """When to reconcile next, on the monotonic clock."""
        self.failures = 0
        self._setbacks: dict[str, _Setback] = {}
        self._attempted: set[str] = set()

    @abstractmethod
    def area(self) -> Area | None:
        """The files to watch."""

    @abstractmethod
    def reconcile(self) -> Steps: ...

    def run(self) -> Steps:
        """Reconcile, then forget the setbacks of whatever there was no more reason to try."""
        self.due, self._attempted = math.inf, set()
        yield from self.reconcile()
        for key in self._setbacks.keys() - self._attempted:
            del self._setbacks[key]

    def standing_problems(self) -> Iterable[Problem]:
        return ()

    def versions(self) -> Iterable[Version]:
        return ()

    def objects(self) -> Iterable[str]:
        """The keys in the store that this job needs."""
        return ()

    def summary(self) -> dict[str, Any]:
        """What `status` shows beside the job's state."""
        return {}

    def deliver(self, listing: Listing) -> None:
        self.listing = listing
        self.wake()

    def reconfigured(self) -> None:
        """Wait for a listing of the new area, and give whatever was set back another chance."""
        self.listing = None
        self._setbacks.clear()

    def wake(self, at: float = 0.0) -> None:
        self.due = min(self.due, at)

    def problems(self) -> Iterator[Problem]:
        area = self.area()
        if self.listing and area and area.folder:
            for name, cause in self.listing.unreadable.items():
                remedy = "Make it readable; what was built from it stays in service"
                yield error(area.folder / name, cause, remedy)
        yield from (setback.problem for setback in self._setbacks.values() if setback.problem)
        yield from self.standing_problems()

    @property
    def will_retry(self) -> bool:
        """Whether something failed in a way that is not yet worth reporting."""
        return any(setback.problem is None for setback in self._setbacks.values())

    def setback_of(self, key: str) -> Problem | None:
        return self._setbacks[key].problem if key in self._setbacks else None

    def may_try(self, key: str, look: object) -> bool:
        """False while `key` is backing off. A changed input starts afresh."""
        self._attempted.add(key)
        setback = self._setbacks.get(key)
        if setback is None or setback.look != look or setback.retry_at <= time.monotonic():
            return True
        self.wake(setback.retry_at)
        return False

    def judge(
        self, key: str, look: object, file: PathLike, failure: Exception | None
    ) -> Problem | None:
        """Record how an attempt went. Return a problem only if it stands until the input changes."""
        self._attempted.add(key)
        before = self._setbacks.pop(key, None)
        if failure is None:
            return None
        moved = isinstance(failure, InputMovedError)
        self.failures += not moved
        if isinstance(failure, InputError):
            return failure.problem
        if before is None or (before.look != look and not moved):
            before = _Setback(look, 0, 0, 0.0, None)
        crashes = before.crashes + isinstance(failure, BuilderCrashError | BuilderBugError)
        problem = _passing_problem(failure, file, before.failures + 1, crashes)
        if crashes >= MAX_CRASHES and self.shop.serving:
            retry_at = math.inf
        else:
            retry_at = time.monotonic() + back_off(before.failures + 1, _LONGEST_RETRY_SECONDS)
        self.shop.audit_wanted |= isinstance(failure, DamagedObjectError)
        self._setbacks[key] = _Setback(look, before.failures + 1, crashes, retry_at, problem)
        self.wake(retry_at)
        return None


def _passing_problem(
    failure: Exception, file: PathLike, failures: int, crashes: int
) -> Problem | None:
    if isinstance(failure, InputMovedError):
        cause = "it keeps changing while it is read"
        return error(file, cause, "Let its writer finish") if failures > 5 else None
    if isinstance(failure, DamagedObjectError):
        cause = "it needs a file that is damaged in the store"
        return error(file, cause, "Check the disk of server.state_dir") if failures > 5 else None
    if isinstance(failure, SetbackError | OSError):
        return problem_of(failure, file)
    if crashes < MAX_CRASHES:
        return None
    what = failure.reason if isinstance(failure, BuilderCrashError) else f"raised {failure}"
    return error(
        file,
        f"it failed its builder {MAX_CRASHES} times in a row (the last one {what})",
        "It is set aside until it changes or the daemon reloads; check the file and the free memory",
    )


def stamp_after(published: Published, path: Path) -> Stamp:
    if published.backup:
        cause = "shardfeed did not write the file that was here"
        log.warning("%s", warning(path, cause, f"It is kept as {published.backup.name}"))
    return published.stamp
