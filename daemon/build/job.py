"""A job keeps one kind of thing in step with its inputs.

It declares its inputs, its settings and the objects that it stores, and says what is current. The
rest of the daemon knows it only through this class.

Its `reconcile` runs in the supervisor, as a generator: it yields tasks for a builder and gets each
outcome back, so it reads from top to bottom. It never touches a user's file, since a volume that
hangs would stop the whole daemon: the watcher lists those files, and builders read them.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from shardfeed.daemon.build.target import Built, Fingerprint, Record, Rejected, Retrying, Targets
from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.problems import PathLike, Problem, error, hung_volume, warning
from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.inventory import Inventory
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.store.outputs import Output
from shardfeed.daemon.timing import Clock
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.protocol.errors import ShardfeedError
from shardfeed.protocol.objects import DamagedObjectError

T = TypeVar("T")
J = TypeVar("J", bound="Job")
Steps = Generator[Task, Outcome, None]
SOLE = "current"
"""The name of a target that is the only one of its kind."""


class Version(NamedTuple):
    """Something in service, as events and metrics name it."""

    kind: str
    name: str
    version: str
    built: float
    title: str
    """Its name at the start of a sentence."""
    summary: str = ""
    """Sentences on what it holds."""

    def __str__(self) -> str:
        return f"{self.title} is at version {self.version}. {self.summary}".rstrip()


@dataclass
class JobContext:
    """What the jobs share."""

    config: Config
    catalog: Catalog
    inventory: Inventory
    serving: bool
    """False under `build`, which waits for nothing."""
    clock: Clock = time.monotonic
    wall_clock: Clock = time.time
    streamed: Callable[[], Iterable[str]] = tuple
    """The keys of the objects that trainers are reading."""
    shards_dir: Path = Path()
    """Where feeders read shards. It follows `shards.dir` once that has given a corpus."""
    jobs: list["Job"] = field(default_factory=list)

    def job(self, kind: type[J]) -> J:
        return next(job for job in self.jobs if isinstance(job, kind))

    def group_of(self, job: "Job") -> list["Job"]:
        return [member for member in self.jobs if member.group == job.group]

    def shortened(self, problem: Problem) -> Problem:
        return problem._replace(file=problem.file.removeprefix(f"{self.config.root}/"))


class Job(ABC):
    name: ClassVar[str]
    group: ClassVar[str]
    """Jobs of one group take turns on one builder, and are one row in `status` and the metrics."""
    in_status: ClassVar[bool] = True
    is_quick: ClassVar[bool] = False
    """Whether its work takes milliseconds. Its builder then stays, and the catalog's save waits."""
    stores: ClassVar[tuple[ObjectKind, ...]] = ()
    """The first is the kind that `current` gives."""
    serves_while_starting: ClassVar[bool] = True
    """Whether clients get its last good result before it has looked at its inputs."""

    def __init__(self, context: JobContext) -> None:
        self.context = context
        self.listing: Listing | None = None
        self.is_running = False
        self.caught_up = False
        """Whether it has reconciled since the start and since its group's settings last changed,
        after the jobs that it follows."""
        self.reconciled_since = -math.inf
        """When the last `reconcile` began that has also ended."""
        self._due = 0.0
        self._one_offs: Targets[Any] = self._new_targets({}, lambda _: ())
        self._all_targets = [self._one_offs]

    # What a job declares

    @classmethod
    def inputs(cls, config: Config) -> WatchSpec | None:
        return None

    @classmethod
    def outputs(cls, config: Config) -> list[Output]:
        return []

    @classmethod
    def settings(cls, config: Config) -> object:
        """All that its builds depend on. A reload ends a build only if this changes."""
        return None

    @property
    def is_off(self) -> bool:
        """Whether it is to make nothing. `status` then has no row for it, which would never be ready."""
        return False

    def follows(self, other: "Job") -> bool:
        """Whether it reconciles each time that `other` has."""
        return False

    @abstractmethod
    def reconcile(self) -> Steps: ...

    def current(self, name: str | None) -> str | None:
        """The key of the newest object for clients. `name` is one of a stream's inputs."""
        return None

    def explain_absence(self, name: str | None) -> ShardfeedError | None:
        """Why there is no `current(name)`, if the group's problems do not say."""
        return None

    def explain_lag(self, name: str | None) -> ShardfeedError | None:
        """Why `current(name)` is not of today's files and settings, if it is not."""
        return None

    def problems_for(self, name: str | None) -> Iterable[Problem]:
        """The problems that bear on what a stream of `name` reads. Its trainer is warned of them."""
        return ()

    def facts(self) -> object:
        """What streams need to know beside its objects, whose layouts are frozen."""
        return None

    def look_up(self, keys: Iterable[str]) -> dict[str, str]:
        """Facts that are too many to send whole, by their keys."""
        return {}

    def may_build(self, name: str | None) -> bool:
        """Whether a new object of this name may be on its way."""
        return any(job.is_working for job in self.context.group_of(self))

    def versions(self) -> Iterable[Version]:
        return ()

    def own_problems(self) -> Iterable[Problem]:
        """Those of its results. Unreadable inputs and retries are reported for it."""
        return ()

    def summary(self) -> dict[str, Any]:
        """Fields for its group's row in `status`."""
        return {}

    def status_sections(self) -> dict[str, Any]:
        """Fields for the top level of `status`."""
        return {}

    # What a job calls

    def targets(
        self, table: str, result: type[T], objects_of: Callable[[T], tuple[str, ...]]
    ) -> Targets[T]:
        """Targets whose records are saved. `objects_of` gives the keys that a result needs."""
        records = self.context.catalog.table(table, Record[result])  # type: ignore[valid-type]
        targets = self._new_targets(records, objects_of)
        targets.mark_lost(self.context.inventory.__contains__)
        self._all_targets.append(targets)
        return targets

    def build(
        self,
        targets: Targets[T],
        name: str,
        fingerprint: Fingerprint,
        task: Task,
        file: PathLike,
        to_result: Callable[[Any], T] = lambda value: value,
    ) -> Steps:
        """Have a builder run `task`, if the target needs it."""
        if targets.needs_build(name, fingerprint):
            targets.begin_attempt(name)
            value, failure = yield task
            outcome = Outcome(None, failure) if failure else Outcome(to_result(value))
            self.record(targets, name, fingerprint, outcome, file)

    def run_once(self, name: str, task: Task, file: PathLike) -> Generator[Task, Outcome, Any]:
        """Run a task whose value is not kept. None if it failed, or is backing off."""
        yield from self.build(self._one_offs, name, Fingerprint(), task, file)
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
    ) -> Built[T] | Rejected | Retrying:
        """Record an attempt, and what it means for the store."""
        inventory = self.context.inventory
        attempt = targets.record_attempt(name, fingerprint, outcome, file)
        if isinstance(attempt, Built):
            if attempt.replaced is not None:  # its time in retention starts now
                inventory.touch(targets.objects_of(attempt.replaced))
            registered = [inventory.register(key) for key in targets.objects_of(attempt.result)]
            if not all(registered):
                self.notice_losses()
        elif isinstance(outcome.failure, DamagedObjectError):
            inventory.damage_reported = True
        return attempt

    def lost_build(self, file: Path) -> Problem:
        cause = "its last good build is lost from the store, and out of service"
        return warning(file, cause, "It is built again when its input is there and sound")

    def wake(self, at: float = 0.0) -> None:
        self._due = min(self._due, at)

    # What the daemon calls

    @property
    def due(self) -> float:
        """When to reconcile next."""
        if self.is_hung:
            return self._due
        return min([self._due, *(retry.at for retry in self._retries())])

    @property
    def is_hung(self) -> bool:
        return self.listing is not None and self.listing.hung is not None

    @property
    def will_retry(self) -> bool:
        """Whether something failed in a way that is not yet worth reporting."""
        return not self.is_hung and any(retry.problem is None for retry in self._retries())

    @property
    def builders_fail(self) -> bool:
        """Whether it has reported that its builders fail with no input to blame."""
        return any(retry.is_builders_fault and retry.problem for retry in self._retries())

    @property
    def settling(self) -> int:
        return len(self.listing.unsettled) if self.listing else 0

    @property
    def is_working(self) -> bool:
        is_due = self.due <= self.context.clock()
        waits = self.will_retry or self.settling > 0 or self.is_hung
        return self.is_running or not self.caught_up or is_due or waits

    @property
    def failures(self) -> int:
        return sum(targets.failures for targets in self._all_targets)

    def observe(self, listing: Listing) -> None:
        """Take a listing from the watcher. It may come in the middle of `reconcile`."""
        if listing != self.listing or listing.rewritten:
            self.wake()
        self.listing = listing

    def reloaded(self) -> None:
        for targets in self._all_targets:
            targets.retry_now()
        self.wake()

    def notice_losses(self) -> None:
        """Objects have left the store."""
        for targets in self._all_targets:
            targets.mark_lost(self.context.inventory.__contains__)
        self.wake()

    def run(self) -> Steps:
        self._due, self.is_running, began = math.inf, True, self.context.clock()
        try:
            if not self.is_hung:
                yield from self._reconcile_once()
            self.reconciled_since = began
            self.caught_up = all(job.caught_up for job in self.context.jobs if self.follows(job))
        finally:
            self.is_running = False
            for targets in self._all_targets:
                targets.abandon_attempts()

    def objects(self) -> Iterator[str]:
        """The keys in the store that it needs."""
        for targets in self._all_targets:
            yield from targets.objects()

    def records_with_results(self) -> Iterator[Record[Any]]:
        records = (record for targets in self._all_targets for record in targets.records.values())
        return (record for record in records if record.result is not None)

    def problems(self) -> Iterator[Problem]:
        spec = self.inputs(self.context.config)
        if self.listing and self.listing.hung:
            yield hung_volume(self.listing.hung)
        if self.listing and spec and spec.folder:
            for name, cause in self.listing.unreadable.items():
                remedy = "Make it readable; what was built from it stays in service"
                yield error(spec.folder / name, cause, remedy)
        yield from (retry.problem for retry in self._retries() if retry.problem)
        yield from self.own_problems()

    def _reconcile_once(self) -> Steps:
        try:
            yield from self.reconcile()
        except OSError as failure:  # from the state folder
            state_dir = self.context.config.state_dir
            self.record(
                self._one_offs, "reconcile", Fingerprint(), Outcome(None, failure), state_dir
            )
        for targets in self._all_targets:
            targets.end_pass()

    def _retries(self) -> Iterator[Retrying]:
        return (retry for targets in self._all_targets for retry in targets.retries.values())

    def _new_targets(
        self, records: dict[str, Record[T]], objects_of: Callable[[T], tuple[str, ...]]
    ) -> Targets[T]:
        context = self.context
        return Targets(
            records,
            objects_of,
            keeps_trying=context.serving,
            clock=context.clock,
            wall_clock=context.wall_clock,
        )
