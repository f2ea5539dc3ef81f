"""A group of jobs and its builder, with no process and a clock that the test moves."""

from shardfeed.daemon.build.job import Job
from shardfeed.daemon.build.task import BuilderError, Outcome, Task
from shardfeed.daemon.workers.heartbeat import Report
from tests.support.workers import HANG_SECONDS


def echo(progress, value):
    return value


class First(Job):
    """It has two tasks in each pass."""

    name, group = "first", "both"

    def __init__(self, context):
        super().__init__(context)
        self.outcomes = []

    def reconcile(self):
        for number in (1, 2):
            self.outcomes.append((yield Task(echo, f"{self.name} {number}")))


class Second(First):
    name = "second"


class Restless(First):
    def reconcile(self):
        self.wake()
        yield from super().reconcile()


class Follower(First):
    name, group = "follower", "apart"

    def follows(self, other):
        return isinstance(other, Second)


class Quick(First):
    is_quick = True


def begun(jobs):
    """The runner, with the first task in its builder's hands."""
    runner = jobs.runners["both"]
    runner.start_pass()
    runner.slot.poll(HANG_SECONDS)
    return runner


def test_a_job_that_is_always_due_does_not_starve_the_next(start_jobs):
    jobs = start_jobs(Restless, Second)
    runner, counts = begun(jobs), []
    while runner.busy and len(counts) < 10:
        assert len(runner.slot.process.inbox) == 1
        jobs.do_task(runner)
        counts.append((len(jobs[Restless].outcomes), len(jobs[Second].outcomes)))
    assert counts == [(1, 0), (2, 0), (2, 1), (2, 2)]
    assert runner.due <= jobs.clock()


def test_a_job_runs_only_when_it_is_due_or_follows_one_that_ran(start_jobs):
    jobs = start_jobs(First, Second, Follower)
    jobs.run()
    before = [len(job.outcomes) for job in jobs.context.jobs]
    jobs[Second].wake(jobs.clock() + 5)
    jobs.wait(4)
    assert [len(job.outcomes) for job in jobs.context.jobs] == before
    jobs.wait(1)
    assert [len(job.outcomes) for job in jobs.context.jobs] == [2, 4, before[2] + 2]


def test_a_builder_that_dies_fails_its_own_task_and_no_other(start_jobs):
    jobs = start_jobs(First)
    runner = begun(jobs)
    runner.slot.heard([Report("a.bin", is_input=True)])
    runner.slot.exited()
    jobs.run()
    (_, failure), second = jobs[First].outcomes
    assert isinstance(failure, BuilderError)
    assert (failure.input, second) == ("a.bin", Outcome("first 2"))


def test_a_builder_that_never_starts_fails_its_task_and_blames_no_input(start_jobs):
    jobs = start_jobs(First)
    runner = begun(jobs)
    jobs.clock.advance(HANG_SECONDS + 1)
    runner.slot.poll(HANG_SECONDS)
    ((_, failure),) = jobs[First].outcomes
    assert (failure.reason, failure.input) == ("did not start within 10 s", None)


def test_a_builder_that_dies_between_tasks_fails_none(start_jobs):
    jobs = start_jobs(Quick)
    jobs.run()
    jobs.runners["both"].slot.exited()
    jobs[Quick].wake()
    jobs.run()
    assert jobs[Quick].outcomes == [Outcome("first 1"), Outcome("first 2")] * 2


def test_a_builder_of_long_work_does_not_outstay_its_pass(start_jobs):
    jobs = start_jobs(First)
    builder = begun(jobs).slot.process
    jobs.run()
    assert builder.has_ended


def test_an_abandoned_job_gets_no_outcome_and_starts_over(start_jobs):
    jobs = start_jobs(First, Second)
    runner = begun(jobs)
    builder = runner.slot.process
    runner.abandon(jobs[Second])
    assert not builder.has_ended
    runner.abandon(jobs[First])
    assert (builder.has_ended, jobs[First].is_running, jobs[First].outcomes) == (True, False, [])
    jobs.run()
    assert jobs[First].outcomes == [Outcome("first 1"), Outcome("first 2")]
    assert len(jobs[Second].outcomes) == 2


def test_a_dead_builder_leaves_no_scratch_file(start_jobs, root):
    runner = begun(start_jobs(First))
    own = root.land(f".shardfeed/tmp/shardfeed-{runner.slot.process.pid}-0", b"half")
    anothers = root.land(".shardfeed/tmp/shardfeed-1-0", b"half")
    runner.slot.exited()
    assert (own.exists(), anothers.exists()) == (False, True)
