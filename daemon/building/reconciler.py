"""All the jobs on one state folder. `build` runs them once, and `serve` for as long as it lives."""

import functools
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from shardfeed.daemon.bpe.job import BpeJob
from shardfeed.daemon.building.builder import Report
from shardfeed.daemon.building.job import Job, Version, Workshop
from shardfeed.daemon.building.lane import Lane
from shardfeed.daemon.calibration.job import CalibrationJob
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.problems import Problem
from shardfeed.daemon.processes.pool import Pool
from shardfeed.daemon.shards.job import ShardsJob
from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.folder import StateFolder
from shardfeed.daemon.store.inventory import Inventory
from shardfeed.daemon.store.job import StoreJob
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.watching.scan import Area, scan

log = logging.getLogger(__name__)
ShowProgress = Callable[[dict[str, Report]], None]
_BOOKS_DELAY_SECONDS = 0.2
_OUTPUTS_OF = {"val": ("val.bin", "val.json"), "bpe": ("tokenizer.bpe.bin",)}


@dataclass(frozen=True)
class Standing:
    """What is in service and what is wrong, at one moment."""

    versions: tuple[Version, ...] = ()
    problems: tuple[tuple[str, Problem], ...] = ()
    """Each with the name of its job."""


class Reconciler:
    def __init__(
        self, config: Config, folder: StateFolder, pool: Pool, show: ShowProgress, *, serving: bool
    ) -> None:
        self._folder = folder
        self._catalog = Catalog(config.state_dir)
        inventory = Inventory(self._catalog, Store(config.state_dir))
        self.shop = shop = Workshop(config, self._catalog, inventory, serving)
        self.shards, self.calibration = ShardsJob(shop), CalibrationJob(shop)
        self.bpe = BpeJob(shop, has_shards=lambda: self.shards.has_shards)
        self.store = StoreJob(shop, [self.shards, self.bpe, self.calibration])
        jobs: list[Job] = [self.store, self.shards, self.bpe, self.calibration]
        self.lanes = {
            job.name: Lane(job, pool, functools.partial(self._clear_up, job.name)) for job in jobs
        }
        self.standing = Standing()
        self._pool, self._show = pool, show
        self._summarised: object = None
        self._books_due = math.inf
        for name in self.lanes:
            self._clear_up(name, None)

    @property
    def due(self) -> float:
        if not self._folder.is_in_place():
            return math.inf
        return min(self._books_due, *(lane.due for lane in self.lanes.values()))

    def areas(self) -> list[Area]:
        return [area for lane in self.lanes.values() if (area := lane.job.area())]

    def reconfigure(self, config: Config) -> None:
        for lane in self.lanes.values():
            lane.abandon()
            lane.job.reconfigured()
            lane.job.wake()
        self.shop.config = config

    def advance(self) -> None:
        """Start whatever is due, then save and report whatever has changed."""
        if not self._folder.is_in_place():
            return  # whatever is at its path now is not ours to change
        if self.shop.audit_wanted:
            self.store.wake()
        for lane in self.lanes.values():
            lane.advance()
        self._show({name: lane.report for name, lane in self.lanes.items() if lane.report.item})
        # A landing takes milliseconds, and should not share them with the bookkeeping.
        now = time.monotonic()
        self._books_due = min(self._books_due, now + _BOOKS_DELAY_SECONDS)
        if not self.lanes["val"].busy or now >= self._books_due:
            self._books_due = math.inf
            self._catalog.save()
            self._summarise()

    def run_once(self) -> None:
        """Bring everything up to date. Only a crash or a file that moved is tried again."""
        jobs = [lane.job for lane in self.lanes.values()]
        # The store goes first, so that the jobs know what is missing, and last, to expire.
        for group in (jobs[:1], jobs[1:], jobs[:1]):
            waiting = group
            while waiting:
                for job in waiting:
                    job.wake()
                    if area := job.area():
                        job.deliver(scan(area))
                self._run_until_idle(waiting)
                waiting = [job for job in jobs if job.will_retry]
                if self.shop.audit_wanted:
                    waiting = [self.store, *(job for job in waiting if job is not self.store)]
                time.sleep(0.1 * bool(waiting))
        self._catalog.save()
        self._summarise()

    def close(self) -> None:
        for lane in self.lanes.values():
            lane.abandon()
        if self._folder.is_in_place():
            self._catalog.save()
        self._catalog.close()

    def _run_until_idle(self, jobs: list[Job]) -> None:
        lanes = [self.lanes[job.name] for job in jobs]
        running = lanes
        while running:
            for lane in running:
                lane.advance()
            self._show({lane.job.name: lane.report for lane in lanes if lane.report.item})
            self._catalog.save()
            if any(lane.busy for lane in lanes):
                self._pool.attend(0.25)
            running = [lane for lane in lanes if lane.busy]

    def _clear_up(self, job: str, builder: int | None) -> None:
        """Remove the temporary files of a job's builder that has ended, or of all earlier ones."""
        with suppress(OSError):
            self.shop.inventory.store.clear_scratch(builder)
        for name in _OUTPUTS_OF.get(job, ()):
            with suppress(OSError):
                self.shop.output(name).clear_temporary()

    def _summarise(self) -> None:
        revision = [lane.revision for lane in self.lanes.values()], self._catalog.problem
        if revision == self._summarised:
            return
        self._summarised = revision
        jobs = [lane.job for lane in self.lanes.values()]
        problems = [(job.name, problem) for job in jobs for problem in job.problems()]
        if self._catalog.problem:
            problems.append(("store", self._catalog.problem))
        before, self.standing = (
            self.standing,
            Standing(
                tuple(version for job in jobs for version in job.versions()),
                tuple(dict.fromkeys((job, self.shortened(problem)) for job, problem in problems)),
            ),
        )
        for version in self.standing.versions:
            if self.shop.serving and version not in before.versions:
                log.info("%s", version)
        known = set(before.problems)
        for job, problem in self.standing.problems:
            if (job, problem) not in known:
                log.log(
                    logging.ERROR if problem.level == "error" else logging.WARNING, "%s", problem
                )

    def shortened(self, problem: Problem) -> Problem:
        return problem._replace(file=problem.file.removeprefix(f"{self.shop.config.root}/"))
