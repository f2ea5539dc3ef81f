"""What a job calls to have its targets built, and to record each result in the catalog and the store."""

from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar

from shardfeed.daemon.build.target import Built, Fingerprint, Record, Retrying, Targets
from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.clock import Clock
from shardfeed.daemon.problems import PathLike, Problem, warning
from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.inventory import Inventory
from shardfeed.protocol.objects import DamagedObjectError

T = TypeVar("T")
Tasks = Generator[Task, Outcome, None]
"""Work that yields tasks for a builder, and is sent each task's outcome."""
SOLE = "current"
"""The name of a target that is the only one of its kind."""


class Builds:
    """The targets of one job, or of one stage of a job.

    Without `keeps_trying`, a failure is retried only while it is expected to pass. `on_loss` is called
    if a new result turns out to lack an object in the store.
    """

    def __init__(
        self,
        catalog: Catalog,
        inventory: Inventory,
        on_loss: Callable[[], None],
        *,
        keeps_trying: bool,
        clock: Clock,
        wall_clock: Clock,
    ) -> None:
        self._catalog, self._inventory, self._on_loss = catalog, inventory, on_loss
        self._keeps_trying, self._clock, self._wall_clock = keeps_trying, clock, wall_clock
        self.all_targets: list[Targets[Any]] = []
        self._one_offs: Targets[Any] = self._add_targets({}, lambda _: ())

    def targets(
        self, table: str, result: type[T], objects_of: Callable[[T], tuple[str, ...]]
    ) -> Targets[T]:
        """Declare targets that are saved in a table of the catalog.

        `objects_of` gives the keys of the stored objects that a result needs.
        """
        records = self._catalog.table(table, Record[result])  # type: ignore[valid-type]
        targets = self._add_targets(records, objects_of)
        targets.mark_lost(self._inventory.__contains__)
        return targets

    def run(
        self,
        targets: Targets[T],
        name: str,
        fingerprint: Fingerprint,
        task: Task,
        file: PathLike,
        to_result: Callable[[Any], T] = lambda value: value,
    ) -> Tasks:
        """Have a builder run `task` if the target is out of date, and record the outcome.

        A failure that names no file of its own is reported as a problem of `file`.
        """
        if targets.needs_build(name, fingerprint):
            targets.begin_attempt(name)
            value, failure = yield task
            outcome = Outcome(None, failure) if failure else Outcome(to_result(value))
            self.record(targets, name, fingerprint, outcome, file)

    def run_once(self, name: str, task: Task, file: PathLike) -> Generator[Task, Outcome, Any]:
        """Run a task whose value is not saved. Return that value, or None if it failed or must wait."""
        yield from self.run(self._one_offs, name, Fingerprint(), task, file)
        value = self._one_offs.last_good(name)
        self._one_offs.forget(name)
        return value

    def record(
        self,
        targets: Targets[T],
        name: str,
        fingerprint: Fingerprint,
        outcome: Outcome,
        file: PathLike,
    ) -> None:
        """Record an attempt, and register its objects with the store."""
        inventory = self._inventory
        attempt = targets.record_attempt(name, fingerprint, outcome, file)
        if isinstance(attempt, Built):
            if attempt.replaced is not None:  # the old result's time in retention starts now
                inventory.touch(targets.objects_of(attempt.replaced))
            registered = [inventory.register(key) for key in targets.objects_of(attempt.result)]
            if not all(registered):
                self._on_loss()
        elif isinstance(outcome.failure, DamagedObjectError):
            inventory.damage_reported = True

    def record_failure(self, name: str, failure: Exception, file: PathLike) -> None:
        """Record a failure that belongs to no target, so that it is reported and tried again."""
        self.record(self._one_offs, name, Fingerprint(), Outcome(None, failure), file)

    def forget_unwanted_retries(self) -> None:
        for targets in self.all_targets:
            targets.forget_unwanted_retries()

    def objects(self) -> Iterator[str]:
        """Yield the keys of the stored objects that the last good results need."""
        for targets in self.all_targets:
            yield from targets.objects()

    def retries(self) -> Iterator[Retrying]:
        return (retry for targets in self.all_targets for retry in targets.retries.values())

    def problems(self) -> Iterator[Problem]:
        """Yield the problems of the builds that keep failing."""
        return (retry.problem for retry in self.retries() if retry.problem)

    def _add_targets(
        self, records: dict[str, Record[T]], objects_of: Callable[[T], tuple[str, ...]]
    ) -> Targets[T]:
        targets = Targets(
            records,
            objects_of,
            keeps_trying=self._keeps_trying,
            clock=self._clock,
            wall_clock=self._wall_clock,
        )
        self.all_targets.append(targets)
        return targets


def lost_build(file: Path) -> Problem:
    cause = "its last good build is lost from the store, and out of service"
    return warning(file, cause, "It is built again when its input is there and sound")
