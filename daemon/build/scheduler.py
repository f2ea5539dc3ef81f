"""All the jobs on one state folder. `serve` and `build` both call `advance`; `build` stops when idle."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from shardfeed.daemon.build.health import Health
from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.build.runner import JobRunner
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.problems import ProblemError
from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.folder import StateFolder
from shardfeed.daemon.store.inventory import Inventory
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.timing import Clock
from shardfeed.daemon.watching.listing import ListingUpdate, WatchSpec
from shardfeed.daemon.watching.scan import scan
from shardfeed.daemon.workers.heartbeat import Report
from shardfeed.daemon.workers.pool import Pool
from shardfeed.daemon.workers.slot import WorkerSlot

ShowProgress = Callable[[dict[str, Report]], None]
_SAVE_DELAY_SECONDS = 0.2
_POLL_SECONDS = 0.25


class Scheduler:
    def __init__(
        self,
        jobs: Sequence[type[Job]],
        config: Config,
        folder: StateFolder,
        pool: Pool,
        show: ShowProgress,
        *,
        serving: bool,
        new_slot: Callable[..., WorkerSlot] = WorkerSlot,
        clock: Clock = time.monotonic,
        wall_clock: Clock = time.time,
    ) -> None:
        self._folder, self._pool, self._show = folder, pool, show
        self._catalog = catalog = Catalog(config.state_dir)
        store = Store(config.state_dir)
        with suppress(OSError):
            store.clear_scratch()
        inventory = Inventory(catalog, store, wall_clock)
        self.context = context = JobContext(config, catalog, inventory, serving, clock, wall_clock)
        for kind in jobs:  # one by one, so that each finds those before it
            context.jobs.append(kind(context))
        self.runners = {
            group: JobRunner([job for job in context.jobs if job.group == group], context, new_slot)
            for group in dict.fromkeys(job.group for job in jobs)
        }
        for runner in self.runners.values():
            pool.add(runner.slot)
        self.specs = _watch_specs(context.jobs, config)
        """By the job's name."""
        self.health = Health()
        self._health_revision: object = None
        self._save_due = math.inf

    @property
    def due(self) -> float:
        if not self._folder.is_in_place():
            return math.inf
        return min([self._save_due, *(runner.due for runner in self._ready_runners())])

    def observe(self, update: ListingUpdate) -> None:
        job = next(job for job in self.context.jobs if job.name == update.job)
        job.observe(update.applied_to(job.listing))
        if job.is_hung:  # so is its builder, most likely, which must not count against an input
            self.runners[job.group].abandon(job)

    def reconfigure(self, config: Config) -> None:
        before, specs = self.context.config, _watch_specs(self.context.jobs, config)
        for job in self.context.jobs:
            runner = self.runners[job.group]
            if job.settings(config) != job.settings(before):
                runner.abandon(job)
                for member in runner.jobs:
                    member.caught_up = False
                if specs.get(job.name) != self.specs.get(job.name):
                    job.listing = None
            job.reloaded()
        self.context.config, self.specs = config, specs

    def advance(self) -> None:
        """Start whatever is due, then save and report whatever has changed."""
        if not self._folder.is_in_place():
            return  # whatever is at its path now is not ours to change
        for runner in self._ready_runners():
            if runner.due <= self.context.clock():
                self._start_pass(runner)
        runners = self.runners.items()
        self._show({name: runner.report for name, runner in runners if runner.report.item})
        # A landing takes milliseconds, and should not share them with the bookkeeping.
        now = self.context.clock()
        self._save_due = min(self._save_due, now + _SAVE_DELAY_SECONDS)
        landing = any(runner.busy and runner.is_quick for _, runner in runners)
        if not landing or now >= self._save_due:
            self._save_due = math.inf
            self._catalog.save()
            if self.context.serving:
                self._update_health()

    def run_until_idle(self) -> None:
        """Bring everything up to date. Only what is expected to pass is tried again."""
        self.advance()
        while any(job.is_working for job in self.context.jobs):
            if not self._folder.is_in_place():
                cause = "it was removed, or became unreadable, during the build"
                raise ProblemError(self._folder.path, cause, "Check its volume, and build again")
            self._pool.poll(min(self.due - self.context.clock(), _POLL_SECONDS))
            self.advance()
        self._update_health()

    def close(self) -> None:
        for job in self.context.jobs:
            self.runners[job.group].abandon(job)
        if self._folder.is_in_place():
            self._catalog.save()
        self._catalog.close()

    def _ready_runners(self) -> list[JobRunner]:
        """Those whose jobs all have their listings. Under `build` a pass makes its own."""
        return [
            runner
            for runner in self.runners.values()
            if not self.context.serving
            or all(job.listing is not None for job in runner.jobs if job.name in self.specs)
        ]

    def _start_pass(self, runner: JobRunner) -> None:
        if not self.context.serving:
            for job in runner.jobs:
                if spec := self.specs.get(job.name):
                    job.observe(scan(spec))
        runner.start_pass()

    def _update_health(self) -> None:
        revision = [runner.revision for runner in self.runners.values()], self._catalog.problem
        if revision == self._health_revision:
            return
        self._health_revision = revision
        before, self.health = self.health, Health.of(self.context)
        if self.context.serving:
            self.health.log_new_versions(before)
        self.health.log_new_problems(before)


def _watch_specs(jobs: list[Job], config: Config) -> dict[str, WatchSpec]:
    outputs = {job.name: tuple(output.path for output in job.outputs(config)) for job in jobs}
    every_output = tuple(path for paths in outputs.values() for path in paths)
    return {
        job.name: replace(
            job.inputs(config) or WatchSpec(),
            outputs=outputs[job.name],
            ignored=every_output,
            state_dir=config.state_dir,
        )
        for job in jobs
        if job.inputs(config) or outputs[job.name]
    }
