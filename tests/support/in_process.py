"""The daemon's jobs on real files, in the test's own process. The test is watcher, builder and clock."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace

from shardfeed.daemon.build.scheduler import Scheduler
from shardfeed.daemon.jobs.registry import JOBS
from shardfeed.daemon.jobs.val import assemble
from shardfeed.daemon.store.folder import StateFolder
from shardfeed.daemon.supervisor.configuration import read_config
from shardfeed.daemon.supervisor.resolver import Resolver
from shardfeed.daemon.watching.listing import ListingUpdate
from shardfeed.daemon.watching.scan import scan
from shardfeed.daemon.workers.heartbeat import Progress, Report
from shardfeed.daemon.workers.pool import Pool
from shardfeed.daemon.workers.slot import Exit, WorkerSlot
from tests.support.daemon import notable


class Builder(WorkerSlot):
    """A slot that is never polled, and so has no process."""

    @property
    def task(self):
        return next(iter(self._greeting()), None)

    @property
    def task_name(self):
        function, _, _ = self.task._call
        return function.__name__

    def run(self):
        return self.task.run(Progress())

    def answer(self, outcome):
        self._on_message(self, outcome)

    def die_starting(self):
        self._on_exit(Exit(None, "did not start within 20 s", Report()))

    def die_reading(self):
        """Die with the report that the task makes as it opens its first input."""
        reports = []
        self.task.run(Progress(reports.append))
        self._on_exit(Exit(None, "was killed by SIGBUS", next(r for r in reports if r.is_input)))


class Jobs:
    def __init__(self, root, serving=True, seconds_ahead=0):
        self.root, self._ahead, self._cleanup = root, seconds_ahead, ExitStack()
        assemble._cached.clear()  # as in a new builder
        config = read_config(root.path)
        self.scheduler = Scheduler(
            JOBS,
            config,
            self._cleanup.enter_context(closing(StateFolder(config.state_dir, "serve"))),
            Pool(config.server.hang_seconds),
            lambda _: None,
            serving=serving,
            new_slot=Builder,
            clock=self._clock,
            wall_clock=lambda: time.time() + self._ahead,
        )
        self._cleanup.callback(self.scheduler.close)
        self.resolver = Resolver(self.scheduler.context)
        self.scan()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def scan(self, rewritten=None):
        """`rewritten` is a file that a writer has closed."""
        for job, spec in self.scheduler.specs.items():
            listing = replace(scan(spec), scanned_at=self._clock())
            names = frozenset(name for name in listing.files if spec.folder / name == rewritten)
            listing = replace(listing, rewritten=names)
            self.scheduler.observe(ListingUpdate.between(job, None, listing))
        return self

    def reload(self):
        self.scheduler.reconfigure(read_config(self.root.path))
        return self.scan()

    def wait(self, seconds):
        self._ahead += seconds
        return self

    def run(self, until=None):
        """Do all that is due but the task named `until`. Returns the builder that has it, if any."""
        for _ in range(200):
            self.scheduler.advance()
            busy = [runner.slot for runner in self.scheduler.runners.values() if runner.busy]
            if others := [builder for builder in busy if builder.task_name != until]:
                others[0].answer(others[0].run())
            elif all(runner.due > self._clock() for runner in self.scheduler.runners.values()):
                self.wait(0.25).scheduler.advance()  # past the delay of a save and its report
                if not (busy or self.scheduler.context.serving):
                    self.scheduler.run_until_idle()
                return next(iter(busy), None)
        raise AssertionError("the jobs never come to rest")

    @property
    def versions(self):
        return {version.name: version.version for version in self.scheduler.health.versions}

    @property
    def problems(self):
        return "\n".join(notable(str(one.problem) for one in self.scheduler.health.problems))

    def _clock(self):
        return time.monotonic() + self._ahead
