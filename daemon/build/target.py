"""Rebuild when the input changes, keep the last good result, and retry what may pass. No I/O.

A **target** is one thing that a job builds: a shard's survey, a set's snapshot, val.bin. Its
**fingerprint** stands for all that it is built from. An attempt ends in one of three ways:

    Built      the result replaces the last good one
    Rejected   the input is bad; the last good result stays
    Retrying   something else went wrong; nothing is stored

Invariants:
- A target needs a build exactly when its fingerprint is not that of its last Built or Rejected
  attempt, and it is not backing off under that same fingerprint.
- Only a Built attempt replaces the last good result. A rejection stands until the next Built or
  Rejected attempt, or until the job withdraws it.
- A target that is invalidated during an attempt needs another, and that attempt's result is dropped.
- Retries back off, and go on for as long as the job asks for the target. They stop only for an
  input that three builders in a row died of while they read it, which is **set aside** until it
  changes or `retry_now`; and, without `keeps_trying`, once there is a problem to show.
- A failure that is expected to pass has no problem at first. Every failure that goes on has one.
"""

import functools
import json
import math
import time
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import astuple, dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from shardfeed.daemon.build.task import BuilderError, Outcome
from shardfeed.daemon.clock import Clock, back_off
from shardfeed.daemon.problems import (
    InputChangedError,
    InputError,
    PathLike,
    Problem,
    ProblemError,
    error,
    problem_of,
)
from shardfeed.protocol.files import Stamp
from shardfeed.protocol.objects import DamagedObjectError

T = TypeVar("T")
MAX_CRASHES = 3
_QUIET_RETRIES = 5
_LONGEST_RETRY_SECONDS = 30


class Fingerprint(NamedTuple):
    files: tuple[tuple[str, Stamp], ...] = ()
    settings: str = ""


@functools.lru_cache
def settings_text(settings: Any) -> str:
    """Return a dataclass of settings as the text that a fingerprint holds."""
    return json.dumps(astuple(settings))


@dataclass(frozen=True)
class Record(Generic[T]):
    """What the catalog holds of a target."""

    fingerprint: Fingerprint | None = None
    """The fingerprint of the last Built or Rejected attempt. None forces another attempt."""
    result: T | None = None
    """The last good result."""
    built: float = 0.0
    """When the result's objects last changed, on the wall clock."""
    rejection: Problem | None = None
    lost: bool = False
    """Whether an object of the result is gone from the store."""


@dataclass(frozen=True)
class Built(Generic[T]):
    result: T
    replaced: T | None


@dataclass(frozen=True)
class Rejected:
    problem: Problem


@dataclass(frozen=True)
class Retrying:
    fingerprint: Fingerprint
    at: float
    """The time of the next attempt. It is infinite if the retries have stopped."""
    failures: int
    crashes: int
    """How many of the last failures in a row were of a builder that was reading the input."""
    problem: Problem | None
    """What users are told, or None while the next attempt is expected to succeed."""
    is_builders_fault: bool
    """Whether the builder failed with no input to blame."""


class Targets(Generic[T]):
    """The targets of one kind, by name."""

    def __init__(
        self,
        records: MutableMapping[str, Record[T]],
        objects_of: Callable[[T], tuple[str, ...]] = lambda _: (),
        *,
        keeps_trying: bool = True,
        clock: Clock = time.monotonic,
        wall_clock: Clock = time.time,
    ) -> None:
        self.records, self.objects_of = records, objects_of
        self._keeps_trying, self._clock, self._wall_clock = keeps_trying, clock, wall_clock
        self.retries: dict[str, Retrying] = {}
        self.failures = 0
        self._building: dict[str, bool] = {}
        """For each attempt in progress, whether its input has changed since it began."""
        self._wanted: set[str] = set()
        """The out-of-date targets that the job has asked for since `forget_unwanted_retries`."""

    def last_good(self, name: str) -> T | None:
        record = self.records.get(name)
        return record.result if record and not record.lost else None

    def is_current(self, name: str, fingerprint: Fingerprint) -> bool:
        record = self.records.get(name)
        return record is not None and record.fingerprint == fingerprint

    def is_building(self, name: str) -> bool:
        return name in self._building

    def needs_build(self, name: str, fingerprint: Fingerprint) -> bool:
        """Return whether the target is out of date, and not backing off.

        Ask only about a target that would be built now, because asking keeps its retries going.
        """
        if self.is_current(name, fingerprint):
            return False
        self._wanted.add(name)
        retry = self.retries.get(name)
        return retry is None or retry.fingerprint != fingerprint or retry.at <= self._clock()

    def begin_attempt(self, name: str) -> None:
        self._building[name] = False

    def record_attempt(
        self, name: str, fingerprint: Fingerprint, outcome: Outcome, file: PathLike
    ) -> Built[T] | Rejected | Retrying:
        """Record how an attempt ended. A failure that names no file is reported as a problem of `file`."""
        failure = InputChangedError() if self._building.pop(name, False) else outcome.failure
        record, last_retry = self.records.get(name, Record()), self.retries.pop(name, None)
        if failure is None:
            self.records[name] = Record(
                fingerprint, outcome.value, self._build_time(record, outcome.value)
            )
            return Built(outcome.value, record.result)
        if not isinstance(failure, InputChangedError):
            # An input that is turned down with a warning is sound, and only of no use to the job.
            is_sound = isinstance(failure, InputError) and failure.problem.level == "warning"
            self.failures += not is_sound
            if last_retry and last_retry.fingerprint != fingerprint:
                last_retry = None
        if isinstance(failure, InputError):
            self.records[name] = replace(record, fingerprint=fingerprint, rejection=failure.problem)
            return Rejected(failure.problem)
        self._wanted.add(name)
        retry = self.retries[name] = self._next_retry(last_retry, fingerprint, failure, file)
        return retry

    def forget_unwanted_retries(self) -> None:
        """Forget the retries of whatever the job has not asked for since the last call."""
        self.retries = {name: one for name, one in self.retries.items() if name in self._wanted}
        self._wanted = set()

    def abandon_attempts(self) -> None:
        self._building.clear()

    def invalidate(self, name: str) -> None:
        """Force a new build, because the input has changed in a way that its fingerprint does not show."""
        self._change(name, fingerprint=None)
        self.retries.pop(name, None)
        if name in self._building:
            self._building[name] = True

    def amend(self, name: str, result: T) -> None:
        """Correct the last good result, and force a new build. The correction serves until then."""
        self._change(name, fingerprint=None, result=result)

    def mark_lost(self, is_stored: Callable[[str], bool]) -> bool:
        """Force a new build of each result that lacks a stored object. Return whether there is any."""
        lost = [name for name, keys in self._objects() if not all(map(is_stored, keys))]
        for name in lost:
            self._change(name, fingerprint=None, lost=True)
        return bool(lost)

    def withdraw_rejection(self, name: str) -> None:
        """Clear the target's rejection, because the input that was rejected is gone."""
        if (record := self.records.get(name)) and record.rejection:
            self._change(name, fingerprint=None, rejection=None)

    def forget(self, name: str) -> None:
        if name in self.records:
            del self.records[name]

    def retry_now(self) -> None:
        """Give whatever is backing off or set aside a fresh start."""
        self.retries.clear()

    def objects(self) -> Iterator[str]:
        """Return the keys of the stored objects that the last good results need."""
        return (key for _, keys in self._objects() for key in keys)

    def _objects(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        for name, record in self.records.items():
            if record.result is not None and not record.lost:
                yield name, self.objects_of(record.result)

    def _change(self, name: str, **changes: Any) -> None:
        if record := self.records.get(name):
            self.records[name] = replace(record, **changes)

    def _build_time(self, before: Record[T], result: T) -> float:
        """Return the time for `Record.built`. It stays as it was if the objects are the same."""
        if before.result is not None and self.objects_of(before.result) == self.objects_of(result):
            return before.built
        return self._wall_clock()

    def _next_retry(
        self, last: Retrying | None, fingerprint: Fingerprint, failure: Exception, file: PathLike
    ) -> Retrying:
        failures = last.failures + 1 if last else 1
        crashed_on_input = isinstance(failure, BuilderError) and failure.input is not None
        crashes = (last.crashes + 1 if last else 1) if crashed_on_input else 0
        problem = _problem_of_retry(failure, file, failures, crashes)
        if crashes >= MAX_CRASHES or (problem and not self._keeps_trying):
            at = math.inf
        else:
            at = self._clock() + back_off(failures, _LONGEST_RETRY_SECONDS)
        is_builders_fault = isinstance(failure, BuilderError) and not crashed_on_input
        return Retrying(fingerprint, at, failures, crashes, problem, is_builders_fault)


def _problem_of_retry(
    failure: Exception, file: PathLike, failures: int, crashes: int
) -> Problem | None:
    """Return the problem to show for a failure, or None while the next attempt is expected to succeed."""
    match failure:
        case InputChangedError() if failures > _QUIET_RETRIES:
            return error(file, "it keeps changing while it is read", "Let its writer finish")
        case DamagedObjectError() if failures > _QUIET_RETRIES:
            cause = "it needs a file that is damaged in the store"
            return error(file, cause, "Check the disk of server.state_dir")
        case BuilderError() if crashes >= MAX_CRASHES:
            return error(
                file,
                f"it failed its builder {MAX_CRASHES} times in a row (the last one {failure.reason})",
                "It is set aside until it changes or the daemon reloads; check the file and the free "
                "memory",
            )
        case BuilderError() if failures >= MAX_CRASHES + crashes:
            return error(
                file,
                f"its builders keep failing (the last one {failure.reason})",
                "It is tried again; check the host's load and free memory, and the daemon's log",
            )
        case DamagedObjectError():  # it is an OSError too
            return None
        case ProblemError() | OSError():
            return problem_of(failure, file)
    return None
