"""The daemon's jobs on real files, in the test's own process. The test is watcher, builder and clock."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace

from shardfeed.daemon.build.scheduler import Scheduler
from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.jobs.calibration.parts.job import PartsJob
from shardfeed.daemon.jobs.registry import JOBS
from shardfeed.daemon.jobs.shards.index.job import IndexJob
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.jobs.shards.val import assembly
from shardfeed.daemon.jobs.text.job import TextJob
from shardfeed.daemon.jobs.tokenizer.job import TokenizerJob
from shardfeed.daemon.store.folder import StateFolder
from shardfeed.daemon.supervisor.configuration import read_config
from shardfeed.daemon.supervisor.service import Service
from shardfeed.daemon.watching.listing import ListingUpdate
from shardfeed.daemon.watching.scan import scan
from shardfeed.daemon.workers.heartbeat import Progress, Report
from shardfeed.daemon.workers.pool import Pool
from shardfeed.daemon.workers.slot import Exit, WorkerSlot
from tests.support.clock import Clock
from tests.support.daemon import notable

_HELPERS = {ShardsJob: [TokenizerJob, TextJob, IndexJob], CalibrationJob: [TokenizerJob, PartsJob]}
"""The jobs that a job cannot do without."""


class _Crash(BaseException):
    """Ends a task as a signal would, since nothing in a task catches it."""


class Builder(WorkerSlot):
    """A builder's slot that is never polled, and so has no process. The test runs its tasks."""

    @property
    def task(self):
        """The task that the builder has been given, or None."""
        return next(iter(self._greeting()), None)

    @property
    def task_name(self):
        function, _, _ = self.task._call
        return function.__name__

    def run(self, hear=lambda report: None):
        return self.task.run(Progress(hear))

    def answer(self, outcome):
        self._on_message(self, outcome)

    def die_starting(self):
        self._on_exit(Exit(None, "did not start within 20 s", Report()))

    def die_reading(self, report=None):
        """Die after `report`, or by default as the task opens its first input."""
        if report is None:
            reports = []
            self.run(reports.append)
            report = next(one for one in reports if one.is_input)
        self._on_exit(Exit(None, "was killed by SIGBUS", report))


class Jobs:
    """The real scheduler with some of the jobs, by default all. Time moves only when the test waits."""

    def __init__(self, root, serving=True, seconds_ahead=0, *, kinds=JOBS, wall_clock=None):
        self.root, self._cleanup = root, ExitStack()
        self.clock, self.wall_clock = Clock(), wall_clock or Clock(time.time() + seconds_ahead)
        self.read = set()
        """The inputs that builders have begun to read."""
        self.crashes_on = set()
        """The inputs that kill the builder that reads them."""
        assembly._cached.clear()  # as in a new builder
        kinds = dict.fromkeys(one for kind in kinds for one in (*_HELPERS.get(kind, ()), kind))
        config = read_config(root.path)
        self.scheduler = Scheduler(
            kinds,
            config,
            self._cleanup.enter_context(closing(StateFolder(config.state_dir, "serve"))),
            Pool(config.server.hang_seconds),
            lambda _: None,
            serving=serving,
            new_slot=Builder,
            clock=self.clock,
            wall_clock=self.wall_clock,
        )
        self._cleanup.callback(self.scheduler.close)
        self.context = self.scheduler.context
        self.service = Service(self.context, rescan=lambda _: None, get_status=dict)
        self.scan()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def __getitem__(self, kind):
        return self.context.job(kind)

    def close(self):
        self._cleanup.close()

    def scan(self, *, unsettled=(), rewritten=()):
        """Do the watcher's work. Files are named from their job's folder."""
        for name, spec in self.scheduler.specs.items():
            listing = replace(
                scan(spec),
                scanned_at=self.clock(),
                unsettled=frozenset(filter(spec.wants, unsettled)),
                rewritten=frozenset(filter(spec.wants, rewritten)),
            )
            self.scheduler.observe(ListingUpdate.between(name, None, listing))
        return self

    def reload(self):
        self.scheduler.reconfigure(read_config(self.root.path))
        return self.scan()

    def wait(self, seconds):
        self.clock.advance(seconds)
        self.wall_clock.advance(seconds)
        return self

    def refresh(self, **files):
        """Scan the files, and do all that is then due."""
        self.scan(**files).run()

    def run(self, until=None):
        """Do all that is due, except for the task named `until`. Return the builder that has it, if any."""
        runners = self.scheduler.runners.values()
        for _ in range(20_000):
            self.scheduler.advance()
            busy = [runner.slot for runner in runners if runner.busy]
            if others := [builder for builder in busy if builder.task_name != until]:
                self._do_task(others[0])
            elif all(runner.due > self.clock() for runner in runners):
                self.clock.advance(0.25)  # past the delay of a save and its report
                self.scheduler.advance()
                if any(runner.busy and runner.slot not in busy for runner in runners):
                    continue
                if not (busy or self.context.serving):
                    self.scheduler.run_until_idle()
                return next(iter(busy), None)
        raise AssertionError("the jobs never come to rest")

    @property
    def versions(self):
        return {version.name: version.version for version in self.scheduler.health.versions}

    @property
    def problems(self):
        return "\n".join(notable(str(one.problem) for one in self.scheduler.health.problems))

    def _do_task(self, builder):
        def hear(report):
            if report.is_input:
                self.read.add(report.item)
                if report.item in self.crashes_on:
                    raise _Crash(report)

        try:
            outcome = builder.run(hear)
        except _Crash as crash:
            builder.die_reading(*crash.args)
        else:
            builder.answer(outcome)
