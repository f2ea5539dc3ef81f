"""The base class of jobs. The rest of the daemon knows a job only through this and `Product`.

A job's `reconcile` runs in the supervisor, as a generator: it yields tasks for a builder and gets each
outcome back, so it reads from top to bottom. It must never touch a user's file, because a volume that
hangs would then stop the whole daemon. The watcher lists those files, and builders read them.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from shardfeed.daemon.build.builds import Builds, Tasks
from shardfeed.daemon.build.product import Product, Version
from shardfeed.daemon.build.target import Record, Retrying, Targets
from shardfeed.daemon.clock import Clock
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.problems import Problem, error, hung_volume
from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.history import History
from shardfeed.daemon.store.inventory import Inventory
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.store.outputs import Output
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.daemon.workers.heartbeat import Report
from shardfeed.protocol.errors import NotReadyError

J = TypeVar("J", bound="Job")


@dataclass
class JobContext:
    """What all the jobs of one daemon share."""

    config: Config
    catalog: Catalog
    inventory: Inventory
    history: History
    serving: bool
    """False under `shardfeed build`, which waits for nothing."""
    clock: Clock = time.monotonic
    wall_clock: Clock = time.time
    streamed: Callable[[], Iterable[str]] = tuple
    """Gives the keys of the objects that trainers are reading."""
    shards_dir: Path = Path()
    """Where feeders read shards. It follows a change of `shards.dir` once that has given a corpus."""
    jobs: list["Job"] = field(default_factory=list)

    def job(self, kind: type[J]) -> J:
        return next(job for job in self.jobs if isinstance(job, kind))

    def shortened(self, problem: Problem) -> Problem:
        """Return the problem with its file named from the root."""
        return problem.named_from(self.config.root)


class Job(ABC):
    name: ClassVar[str]
    """The job's name in `status` and in the metrics."""
    in_status: ClassVar[bool] = True
    is_quick: ClassVar[bool] = False
    """Whether the job's tasks take milliseconds. Its builder is then kept running between them."""
    has_many_tasks: ClassVar[bool] = False
    """Whether one `reconcile` may have so many tasks that the daemon's health is not renewed after each."""
    stores: ClassVar[tuple[ObjectKind, ...]] = ()
    """The kinds of object that the job puts in the store."""

    def __init__(self, context: JobContext) -> None:
        self.context = context
        self.listing: Listing | None = None
        """The inputs, as the watcher last saw them."""
        self.output_listing: Listing | None = None
        """The outputs, which are watched apart from the inputs because they may be on another volume."""
        self.is_running = False
        self.caught_up = False
        """Whether the job, and any that it follows, has reconciled under the current settings."""
        self.reconciled_since = -math.inf
        """The time at which the last finished `reconcile` began."""
        self.report: Callable[[], Report] = Report
        """Gives what the job's builder is working on."""
        self._due = 0.0
        self._all_builds: list[Builds] = []
        self.builds = self.add_builds()

    # A subclass overrides the methods of this first group.

    @classmethod
    def inputs(cls, config: Config) -> WatchSpec | None:
        return None

    @classmethod
    def outputs(cls, config: Config) -> list[Output]:
        return []

    @classmethod
    def settings(cls, config: Config) -> object:
        """Return all the settings that the builds depend on. A reload that changes them ends a build."""
        return None

    @abstractmethod
    def reconcile(self) -> Tasks:
        """Bring every target up to date, through `self.builds`."""

    def products(self) -> dict[str, Product]:
        """Return what the job serves, by the kind of object.

        If the job has outputs, they must hold the first product. A job that serves only the first
        kind in `stores` can be its own `Product`.
        """
        return {self.stores[0].name: self} if isinstance(self, Product) else {}

    def follows(self, other: "Job") -> bool:
        """Return whether this job uses the other's results, and so must reconcile after it has."""
        return False

    def suppliers(self) -> list["Job"]:
        """Return the jobs that a new stream waits for, in this order, before it waits for this one."""
        return []

    def explain_progress(self) -> NotReadyError | None:
        """Return the error that tells a waiting trainer how far the job's work is, if that takes long."""
        return None

    def is_paused(self, builds: Builds) -> bool:
        """Return whether these builds must wait for a volume that hangs.

        Their retries and problems stay as they are meanwhile. `reconcile` is skipped if all are paused.
        """
        return self.is_hung

    @property
    def is_off(self) -> bool:
        """Whether the job has nothing to make. `status` then leaves out its row."""
        return False

    @property
    def has_results(self) -> bool:
        return bool(list(self.versions()))

    def may_build(self, name: str | None) -> bool:
        """Return whether a new object of this name may be on its way."""
        return self.is_working

    def versions(self) -> Iterable[Version]:
        return ()

    def own_problems(self) -> Iterable[Problem]:
        """Yield the problems of the job's results. `problems` adds failed builds and unreadable inputs."""
        return ()

    def summary(self) -> dict[str, Any]:
        """Return fields for the job's row in `status`."""
        return {}

    def status_sections(self) -> dict[str, Any]:
        """Return fields for the top level of `status`."""
        return {}

    # The daemon tells a job of changes through these methods, which a subclass may extend.

    def observe(self, listing: Listing) -> None:
        """Take a listing of the inputs. It may come in the middle of `reconcile`."""
        if listing != self.listing or listing.rewritten:
            self.wake()
        self.listing = listing

    def observe_outputs(self, listing: Listing) -> None:
        if listing != self.output_listing:
            self.wake()
        self.output_listing = listing

    def reloaded(self) -> None:
        for targets in self._all_targets():
            targets.retry_now()
        self.wake()

    def notice_losses(self) -> None:
        """Rebuild whatever needs an object that has left the store."""
        for targets in self._all_targets():
            targets.mark_lost(self.context.inventory.__contains__)
        self.wake()

    # The rest is the same for every job.

    def add_builds(self) -> Builds:
        """Return a new set of targets, for a stage whose failures are told apart from the others'."""
        context = self.context
        builds = Builds(
            context.catalog,
            context.inventory,
            self.notice_losses,
            keeps_trying=context.serving,
            clock=context.clock,
            wall_clock=context.wall_clock,
        )
        self._all_builds.append(builds)
        return builds

    def wake(self, at: float = 0.0) -> None:
        """Have the job reconcile at this time on the context's clock, or by default at once."""
        self._due = min(self._due, at)

    def waiting_error(self, doing: str, done: int, total: int) -> NotReadyError:
        """Return an error for `explain_progress`, from what the job is `doing`, and its bytes.

        Time counts as progress, since one step may take seconds, and a builder that stalls is ended.
        """
        size = f" of {total / 1e6:,.0f} MB" if total >= 1e6 else ""
        how_far = f", and has read {done / (total or 1):.0%}{size}" if done else ""
        progress = int(10 * self.context.clock())
        return NotReadyError(f"{doing}{how_far}.", progress=progress, share=done / (total or 1))

    def run(self) -> Tasks:
        self._due, self.is_running, began = math.inf, True, self.context.clock()
        try:
            if active := self._active_builds():
                try:
                    yield from self.reconcile()
                except OSError as failure:  # `reconcile` touches nothing but the state folder
                    self.builds.record_failure("reconcile", failure, self.context.config.state_dir)
                for builds in active:
                    builds.forget_unwanted_retries()
            self.reconciled_since = began
            self.caught_up = all(job.caught_up for job in self.context.jobs if self.follows(job))
        finally:
            self.is_running = False
            for targets in self._all_targets():
                targets.abandon_attempts()

    @property
    def due(self) -> float:
        """The time at which the job must next reconcile."""
        return min([self._due, *(retry.at for retry in self._active_retries())])

    @property
    def is_hung(self) -> bool:
        """Whether the volume of an input or an output does not answer."""
        return any(listing and listing.hung for listing in (self.listing, self.output_listing))

    @property
    def will_retry(self) -> bool:
        """Whether something has failed in a way that is not yet worth reporting."""
        return any(retry.problem is None for retry in self._active_retries())

    @property
    def builders_fail(self) -> bool:
        """Whether the job has reported that its builders fail with no input to blame."""
        retries = (retry for builds in self._all_builds for retry in builds.retries())
        return any(retry.is_builders_fault and retry.problem for retry in retries)

    @property
    def settling(self) -> int:
        """The number of input files that are still being written."""
        return len(self.listing.unsettled) if self.listing else 0

    @property
    def is_working(self) -> bool:
        is_due = self.due <= self.context.clock()
        waits = self.will_retry or self.settling > 0 or self.is_hung
        return self.is_running or not self.caught_up or is_due or waits

    @property
    def failures(self) -> int:
        return sum(targets.failures for targets in self._all_targets())

    def objects(self) -> Iterator[str]:
        """Yield the keys of the stored objects that the job needs."""
        for builds in self._all_builds:
            yield from builds.objects()

    def records_with_results(self) -> Iterator[Record[Any]]:
        records = (record for targets in self._all_targets() for record in targets.records.values())
        return (record for record in records if record.result is not None)

    def problems(self) -> Iterator[Problem]:
        yield from problems_of_listing(self.listing, self.inputs(self.context.config))
        yield from problems_of_listing(self.output_listing)
        for builds in self._all_builds:
            yield from builds.problems()
        yield from self.own_problems()

    def _active_builds(self) -> list[Builds]:
        return [builds for builds in self._all_builds if not self.is_paused(builds)]

    def _all_targets(self) -> Iterator[Targets[Any]]:
        return (targets for builds in self._all_builds for targets in builds.all_targets)

    def _active_retries(self) -> Iterator[Retrying]:
        return (
            retry
            for builds in self._all_builds
            for retry in builds.retries()
            if not self.is_paused(builds)
        )


def problems_of_listing(
    listing: Listing | None, spec: WatchSpec | None = None
) -> Iterator[Problem]:
    """Yield a problem for a volume that hangs, and for each file that the watcher cannot examine."""
    if listing and listing.hung:
        yield hung_volume(listing.hung)
    if listing and spec and spec.folder:
        for name, cause in listing.unreadable.items():
            remedy = "Make it readable; what was built from it stays in service"
            yield error(spec.folder / name, cause, remedy)
