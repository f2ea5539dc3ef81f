"""A job and its builder, with no process and a clock that the test moves."""

from functools import partial

import pytest

from shardfeed.daemon.build.job import Job
from shardfeed.daemon.build.runner import JobRunner
from shardfeed.daemon.build.task import BuilderError, Outcome, Task
from shardfeed.daemon.workers.heartbeat import Progress, Report
from shardfeed.daemon.workers.slot import WorkerSlot
from tests.support.workers import HANG_SECONDS, Process


def echo(progress, value):
    return value


class Slow(Job):
    """It has two tasks each time that it reconciles."""

    name = "slow"

    def __init__(self, context):
        super().__init__(context)
        self.outcomes = []

    def reconcile(self):
        for number in (1, 2):
            self.outcomes.append((yield Task(echo, number)))


class Quick(Slow):
    name, is_quick = "quick", True


class Follower(Slow):
    name = "follower"

    def follows(self, other):
        return other.name == "quick"


@pytest.fixture
def begin(start_jobs):
    """Gives a runner of this kind of job, with the first task in its builder's hands."""

    def begun(kind):
        jobs = start_jobs(kind)
        runner = JobRunner(jobs[kind], partial(WorkerSlot, spawn=Process, clock=jobs.clock))
        runner.start()
        runner.slot.poll(HANG_SECONDS)
        return runner

    return begun


def finish(runner):
    slot = runner.slot
    while runner.busy:
        if slot.process is None:
            clock = runner.job.context.clock
            clock.now = max(clock.now, slot.due)
            slot.poll(HANG_SECONDS)
        (task,) = slot.process.inbox
        slot.process.inbox.clear()
        slot.heard([task.run(Progress())])


def test_a_job_runs_only_when_it_is_due_or_follows_one_that_ran(start_jobs):
    jobs = start_jobs(Slow, Quick, Follower)
    jobs.run()
    before = [len(job.outcomes) for job in jobs.context.jobs]
    jobs[Quick].wake(jobs.clock() + 5)
    jobs.wait(4).run()
    assert [len(job.outcomes) for job in jobs.context.jobs] == before
    jobs.wait(1).run()
    assert [len(job.outcomes) for job in jobs.context.jobs] == [2, 4, before[2] + 2]


def test_a_builder_that_dies_fails_its_own_task_and_no_other(begin):
    runner = begin(Slow)
    runner.slot.heard([Report("a.bin", is_input=True)])
    runner.slot.exited()
    finish(runner)
    (_, failure), second = runner.job.outcomes
    assert isinstance(failure, BuilderError)
    assert (failure.input, second) == ("a.bin", Outcome(2))


def test_a_builder_that_never_starts_fails_its_task_and_blames_no_input(begin):
    runner = begin(Slow)
    runner.job.context.clock.advance(HANG_SECONDS + 1)
    runner.slot.poll(HANG_SECONDS)
    ((_, failure),) = runner.job.outcomes
    assert (failure.reason, failure.input) == ("did not start within 10 s", None)


def test_a_builder_that_dies_between_tasks_fails_none(begin):
    runner = begin(Quick)
    finish(runner)
    runner.slot.exited()
    runner.start()
    finish(runner)
    assert runner.job.outcomes == [Outcome(1), Outcome(2)] * 2


def test_a_builder_of_long_work_ends_with_its_last_task(begin):
    runner = begin(Slow)
    builder = runner.slot.process
    finish(runner)
    assert builder.has_ended


def test_an_abandoned_job_gets_no_outcome_and_starts_over(begin):
    runner = begin(Slow)
    builder, job = runner.slot.process, runner.job
    runner.abandon()
    assert (builder.has_ended, job.is_running, job.outcomes) == (True, False, [])
    assert runner.due <= job.context.clock()
    runner.start()
    finish(runner)
    assert job.outcomes == [Outcome(1), Outcome(2)]


def test_a_dead_builder_leaves_no_scratch_file(begin, root):
    runner = begin(Slow)
    own = root.land(f".shardfeed/tmp/shardfeed-{runner.slot.process.pid}-0", b"half")
    anothers = root.land(".shardfeed/tmp/shardfeed-1-0", b"half")
    runner.slot.exited()
    assert (own.exists(), anothers.exists()) == (False, True)
