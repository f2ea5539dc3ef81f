"""Rebuilding and retrying, with no builder and a clock that the test moves."""

import errno
import math

import pytest

from shardfeed.daemon.build.target import Built, Fingerprint, Rejected, Targets
from shardfeed.daemon.build.task import BuilderError, Outcome
from shardfeed.daemon.problems import InputChangedError, InputError, TransientError
from shardfeed.daemon.workers.heartbeat import Report
from shardfeed.protocol.objects import DamagedObjectError

OLD, NEW = Fingerprint(settings="old"), Fingerprint(settings="new")
BAD = InputError("a.bin", "it is cut short", "Write it again")
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")
CRASH = BuilderError("was killed by SIGBUS", Report("a.bin", is_input=True))
SLOW_START = BuilderError("did not start within 10 s", Report())


def new_targets(clock, **options):
    return Targets({}, lambda key: (key,), clock=clock, wall_clock=clock, **options)


@pytest.fixture
def targets(clock):
    return new_targets(clock)


def attempt(targets, fingerprint, end):
    """One that is due, and ends with a result or a failure."""
    assert targets.needs_build("a", fingerprint)
    targets.begin_attempt("a")
    outcome = Outcome(None, end) if isinstance(end, Exception) else Outcome(end)
    return targets.record_attempt("a", fingerprint, outcome, "a.bin")


def fail(targets, clock, failures):
    """Each failure comes as soon as the retry of the one before is due."""
    retries = []
    for failure in failures:
        if retries:
            clock.now = retries[-1].at
        retries.append(attempt(targets, OLD, failure))
    return retries


def test_only_a_changed_input_is_built_again(targets):
    assert attempt(targets, OLD, "first") == Built("first", None)
    assert not targets.needs_build("a", OLD)
    assert attempt(targets, NEW, "second") == Built("second", "first")
    assert targets.needs_build("a", OLD)


@pytest.mark.parametrize("failure", [BAD, FULL_DISK, CRASH, SLOW_START, InputChangedError()])
def test_no_failure_costs_the_last_good_result(targets, failure):
    attempt(targets, OLD, "good")
    attempt(targets, NEW, failure)
    assert (targets.last_good("a"), list(targets.objects())) == ("good", ["good"])


def test_a_bad_input_is_not_read_again_until_it_changes(targets, clock):
    assert attempt(targets, OLD, BAD) == Rejected(BAD.problem)
    clock.advance(1e6)
    targets.retry_now()
    assert not targets.needs_build("a", OLD)
    assert targets.needs_build("a", NEW)


def test_a_rejection_outlasts_a_passing_failure_but_not_a_build(targets, clock):
    attempt(targets, OLD, BAD)
    clock.now = attempt(targets, NEW, FULL_DISK).at
    assert targets.records["a"].rejection == BAD.problem
    attempt(targets, NEW, "good")
    assert targets.records["a"].rejection is None


def test_a_rejected_input_that_goes_and_comes_back_is_read_again(targets):
    attempt(targets, OLD, BAD)
    targets.withdraw_rejection("a")
    assert targets.records["a"].rejection is None
    assert targets.needs_build("a", OLD)


@pytest.mark.parametrize("outcome", [Outcome("stale"), Outcome(None, BAD)])
def test_an_input_that_is_rewritten_during_its_build_is_built_again(targets, clock, outcome):
    attempt(targets, OLD, "good")
    targets.begin_attempt("a")
    targets.invalidate("a")
    clock.now = targets.record_attempt("a", NEW, outcome, "a.bin").at
    assert (targets.last_good("a"), targets.records["a"].rejection) == ("good", None)
    assert attempt(targets, NEW, "fresh") == Built("fresh", "good")


def test_a_full_disk_is_reported_at_once_and_tried_less_and_less_often(targets, clock):
    waits = []
    for _ in range(40):
        retry = attempt(targets, OLD, FULL_DISK)
        assert "No space left" in retry.problem.cause
        assert not targets.needs_build("a", OLD)
        waits.append(retry.at - clock())
        clock.now = retry.at
    assert waits[:3] == pytest.approx([0.1, 0.2, 0.4])
    assert waits[9:] == pytest.approx([30] * 31)


def test_a_new_input_does_not_pay_for_the_failures_of_the_old_one(targets, clock):
    fail(targets, clock, [CRASH] * 2)
    retry = attempt(targets, NEW, CRASH)
    assert (retry.crashes, retry.problem) == (1, None)


def test_a_retry_lasts_only_while_the_job_asks_for_the_target(targets):
    attempt(targets, OLD, FULL_DISK)
    targets.forget_unwanted_retries()
    targets.needs_build("a", OLD)
    targets.forget_unwanted_retries()
    assert "a" in targets.retries
    targets.forget_unwanted_retries()
    assert targets.retries == {}


@pytest.mark.parametrize("way_out", ["a new stamp", "a rewrite", "a reload"])
def test_an_input_that_kills_three_builders_is_set_aside(targets, clock, way_out):
    first, second, third = fail(targets, clock, [CRASH] * 3)
    assert (first.problem, second.problem) == (None, None)
    assert "SIGBUS" in third.problem.cause
    assert "set aside" in third.problem.remedy
    clock.advance(1e9)
    assert not targets.needs_build("a", OLD)
    if way_out == "a rewrite":
        targets.invalidate("a")
    elif way_out == "a reload":
        targets.retry_now()
    assert targets.needs_build("a", NEW if way_out == "a new stamp" else OLD)


def test_crashes_that_are_not_in_a_row_set_nothing_aside(targets, clock):
    assert fail(targets, clock, [CRASH, CRASH, SLOW_START] * 3)[-2].at < math.inf


def test_builders_that_never_start_are_not_the_inputs_fault(targets, clock):
    last = fail(targets, clock, [SLOW_START] * 10)[-1]
    assert last.is_builders_fault
    assert "builders keep failing" in last.problem.cause
    assert last.at < math.inf


@pytest.mark.parametrize("failure", [InputChangedError(), DamagedObjectError(), CRASH, SLOW_START])
def test_a_failure_that_should_pass_is_quiet_at_first_but_not_for_ever(clock, failure):
    targets = new_targets(clock, keeps_trying=False)
    retries = [attempt(targets, OLD, failure)]
    while retries[-1].problem is None and len(retries) < 10:
        clock.now = retries[-1].at
        retries.append(attempt(targets, OLD, failure))
    assert 1 < len(retries) < 10
    assert retries[-1].at == math.inf


def test_a_file_that_is_appended_to_for_ever_is_reported(targets):
    stamps = [Fingerprint(settings=str(size)) for size in range(6)]
    retries = [attempt(targets, stamp, InputChangedError()) for stamp in stamps]
    assert "keeps changing" in retries[-1].problem.cause
    assert targets.failures == 0


@pytest.mark.parametrize("failure", [FULL_DISK, TransientError("hub", "it is down", "Wait")])
def test_a_single_build_gives_up_on_what_it_has_reported(clock, failure):
    assert attempt(new_targets(clock, keeps_trying=False), OLD, failure).at == math.inf


def test_a_result_that_is_lost_from_the_store_is_out_of_service_until_rebuilt(targets):
    attempt(targets, OLD, "key")
    assert not targets.mark_lost({"key"}.__contains__)
    assert targets.mark_lost(set().__contains__)
    assert (targets.last_good("a"), list(targets.objects())) == (None, [])
    attempt(targets, OLD, "key")
    assert targets.last_good("a") == "key"


def test_a_rebuild_with_the_same_result_keeps_its_date(targets, clock):
    attempt(targets, OLD, "same")
    first = clock()
    clock.advance(60)
    attempt(targets, NEW, "same")
    assert targets.records["a"].built == first
    attempt(targets, OLD, "other")
    assert targets.records["a"].built == first + 60
