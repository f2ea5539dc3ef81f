"""Workers with no process, and the real jobs on top of them."""

import functools
import itertools
import time
from types import SimpleNamespace

from shardfeed.daemon.build.health import Health
from shardfeed.daemon.build.job import JobContext
from shardfeed.daemon.build.runner import JobRunner
from shardfeed.daemon.config.load import load_config
from shardfeed.daemon.store.catalog import Catalog
from shardfeed.daemon.store.inventory import Inventory
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.watching.scan import scan
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.daemon.workers.slot import WorkerSlot
from tests.support.clock import Clock
from tests.support.daemon import notable

HANG_SECONDS = 10
_pids = itertools.count(1 << 23)  # past any real pid, since scratch files are named by theirs


class Process:
    """What a slot needs of a worker. The test plays the worker's part."""

    def __init__(self, role):
        self.pid, self.inbox, self.has_ended = next(_pids), [], False
        self.link = SimpleNamespace(send=self.inbox.append)

    def end(self):
        self.has_ended = True
        return "was killed by SIGKILL"


class _Crash(BaseException):
    """Ends a task as a signal would: nothing in the task catches it."""


class Runners:
    """Some jobs on a real root, with no scheduler, so that a test decides each step and all of time.

    Their tasks run in this process. For all jobs under the real scheduler, see `in_process`.
    """

    def __init__(self, root, kinds, *, serving=True, wall_clock=None):
        self.clock, self.wall_clock = Clock(), wall_clock or Clock(time.time())
        config = load_config(root.path)
        config.state_dir.mkdir(exist_ok=True)
        catalog = Catalog(config.state_dir)
        inventory = Inventory(catalog, Store(config.state_dir), self.wall_clock)
        self.context = context = JobContext(
            config, catalog, inventory, serving, self.clock, self.wall_clock
        )
        for kind in kinds:
            context.jobs.append(kind(context))
        new_slot = functools.partial(WorkerSlot, spawn=Process, clock=self.clock)
        groups = {job.group: context.group_of(job) for job in context.jobs}
        self.runners = {name: JobRunner(jobs, context, new_slot) for name, jobs in groups.items()}
        self.read = set()
        """The inputs that builders have begun to read."""
        self.crashes_on = set()
        """The inputs that kill the builder that reads them."""

    def __getitem__(self, kind):
        return self.context.job(kind)

    def close(self):
        self.context.catalog.save()
        self.context.catalog.close()

    def scan(self, unsettled=(), rewritten=()):
        for job in self.context.jobs:
            if spec := job.inputs(self.context.config):
                listing = scan(spec)
                listing.unsettled = frozenset(filter(spec.wants, unsettled))
                listing.rewritten = frozenset(filter(spec.wants, rewritten))
                job.observe(listing)

    def refresh(self, **marks):
        self.scan(**marks)
        self.run()

    def wait(self, seconds):
        self.clock.advance(seconds)
        self.wall_clock.advance(seconds)
        self.run()

    def run(self, *groups):
        """Do all that is due, in these groups or in all."""
        runners = [self.runners[group] for group in groups or self.runners]
        for _ in range(100):
            due = [one for one in runners if one.busy or one.due <= self.clock()]
            if not due:
                return
            for runner in due:
                if runner.busy:
                    self.do_task(runner)
                else:
                    runner.start_pass()
        raise AssertionError("the jobs never come to rest")

    def do_task(self, runner, before_answer=lambda: None):
        slot = runner.slot
        if slot.process is None:
            self.clock.now = max(self.clock.now, slot.due)
            slot.poll(HANG_SECONDS)

        def hear(report):
            slot.heard([report])
            if report.is_input:
                self.read.add(report.item)
                if report.item in self.crashes_on:
                    raise _Crash

        try:
            outcome = slot.process.inbox.pop(0).run(Progress(hear))
        except _Crash:
            slot.exited()
        else:
            before_answer()
            slot.heard([outcome])

    def problems(self):
        return "\n".join(notable(str(one.problem) for one in Health.of(self.context).problems))
