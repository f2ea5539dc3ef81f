"""Running all the jobs of one state folder. `serve` calls `advance` for ever, and `build` until idle."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from shardfeed.daemon.build.health import Health
from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.build.runner import JobRunner
from shardfeed.daemon.clock import Clock
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.problems import ProblemError
from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.folder import StateFolder
from shardfeed.daemon.store.history import History
from shardfeed.daemon.store.inventory import Inventory
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.watching.listing import ListingUpdate, WatchSpec
from shardfeed.daemon.watching.scan import scan
from shardfeed.daemon.workers.heartbeat import Report
from shardfeed.daemon.workers.pool import Pool
from shardfeed.daemon.workers.slot import WorkerSlot

ShowProgress = Callable[[dict[str, Report]], None]
_SAVE_DELAY_SECONDS = 0.2
_POLL_SECONDS = 0.25
_OUTPUTS = " outputs"
"""The ending of the name under which a job's outputs are watched."""


class Scheduler:
    """Owns the catalog and the jobs, and starts each job when it is due."""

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
        forms = {kind.name: kind.as_list for job in jobs for kind in job.stores if kind.as_list}
        history = History(inventory, forms)
        self.context = context = JobContext(
            config, catalog, inventory, history, serving, clock, wall_clock
        )
        for kind in jobs:  # one by one, so that each finds those before it
            context.jobs.append(kind(context))
        self.runners = {job.name: JobRunner(job, new_slot) for job in context.jobs}
        for runner in self.runners.values():
            pool.add(runner.slot)
        self.specs = _watch_specs(context.jobs, config)
        """What the watcher must watch. A job's inputs are under its name, and its outputs under another."""
        self.health = Health()
        self._health_revision: object = None
        self._save_due = math.inf

    @property
    def due(self) -> float:
        """The time at which `advance` next has something to do."""
        if not self._folder.is_in_place():
            return math.inf
        return min([self._save_due, *(runner.due for runner in self._ready_runners())])

    def observe(self, update: ListingUpdate) -> None:
        """Pass a listing from the watcher to its job."""
        runner = self.runners[update.watch.removesuffix(_OUTPUTS)]
        job = runner.job
        if update.watch == job.name:
            job.observe(update.applied_to(job.listing))
        else:
            job.observe_outputs(update.applied_to(job.output_listing))
        if update.changed.hung:  # the builder most likely hangs too, and that is no input's fault
            runner.abandon()

    def reconfigure(self, config: Config) -> None:
        """Take on a new configuration. Only the jobs whose own settings have changed start over."""
        before, specs = self.context.config, _watch_specs(self.context.jobs, config)
        for name, runner in self.runners.items():
            job = runner.job
            if job.settings(config) != job.settings(before):
                runner.abandon()
                job.caught_up = False
                if _files_of(specs.get(name)) != _files_of(self.specs.get(name)):
                    job.listing = None
                if specs.get(name + _OUTPUTS) != self.specs.get(name + _OUTPUTS):
                    job.output_listing = None
            job.reloaded()
        self.context.config, self.specs = config, specs

    def advance(self) -> None:
        """Start whatever is due, then save and report whatever has changed."""
        if not self._folder.is_in_place():
            return  # whatever is at its path now is not ours to change
        for runner in self._ready_runners():
            if runner.due <= self.context.clock():
                self._start(runner)
        runners = self.runners.items()
        self._show({name: runner.report for name, runner in runners if runner.report.item})
        # A quick job takes milliseconds, so saving the catalog waits a little for it to finish.
        now = self.context.clock()
        self._save_due = min(self._save_due, now + _SAVE_DELAY_SECONDS)
        quick_job_is_busy = any(runner.busy and runner.job.is_quick for _, runner in runners)
        if not quick_job_is_busy or now >= self._save_due:
            self._save_due = math.inf
            self._catalog.save()
            if self.context.serving:
                self._update_health()

    def run_until_idle(self) -> None:
        """Bring everything up to date. A failure is retried only while it is expected to pass."""
        self.advance()
        while any(job.is_working for job in self.context.jobs):
            if not self._folder.is_in_place():
                cause = "it was removed, or became unreadable, during the build"
                raise ProblemError(self._folder.path, cause, "Check its volume, and build again")
            self._pool.poll(min(self.due - self.context.clock(), _POLL_SECONDS))
            self.advance()
        self._update_health()

    def close(self) -> None:
        for runner in self.runners.values():
            runner.abandon()
        if self._folder.is_in_place():
            self._catalog.save()
        self._catalog.close()

    def _ready_runners(self) -> list[JobRunner]:
        """Return the runners whose jobs have their listings. Under `build`, `_start` makes those."""
        return [
            runner
            for name, runner in self.runners.items()
            if not self.context.serving
            or (
                (runner.job.listing or name not in self.specs)
                and (runner.job.output_listing or name + _OUTPUTS not in self.specs)
            )
        ]

    def _start(self, runner: JobRunner) -> None:
        if not self.context.serving:  # there is no watcher
            for name in self.specs.keys() & {runner.job.name, runner.job.name + _OUTPUTS}:
                self.observe(ListingUpdate.between(name, None, scan(self.specs[name])))
        runner.start()

    def _update_health(self) -> None:
        revision = [runner.revision for runner in self.runners.values()], self._catalog.problem
        if revision == self._health_revision:
            return
        self._health_revision = revision
        before, self.health = self.health, Health.of(self.context)
        if self.context.serving:
            self.health.log_new_versions(before)
        self.health.log_new_problems(before)


def _files_of(spec: WatchSpec | None) -> WatchSpec | None:
    """Return the spec without the outputs that it ignores, since moving one leaves a listing usable."""
    return spec and replace(spec, ignored=())


def _watch_specs(jobs: list[Job], config: Config) -> dict[str, WatchSpec]:
    outputs = {job.name: tuple(output.path for output in job.outputs(config)) for job in jobs}
    every_output = tuple(path for paths in outputs.values() for path in paths)
    specs = {name + _OUTPUTS: WatchSpec(outputs=paths) for name, paths in outputs.items() if paths}
    for job in jobs:
        if inputs := job.inputs(config):
            specs[job.name] = replace(inputs, ignored=every_output, state_dir=config.state_dir)
    return specs
