"""When a set's three files belong together. The job runs in this process, on the test's clock."""

import os

import pytest

from shardfeed.daemon.jobs.calibration.compile import Compiled
from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.jobs.calibration.landing import built_set
from shardfeed.daemon.jobs.calibration.names import set_files
from shardfeed.protocol.stamp import Stamp
from tests.support.building import mentions
from tests.support.root import SampleSet

TEXT, QUERIES, DOCS = set_files("v6")
DAY = 86_400


@pytest.mark.parametrize(
    ("history", "behind"),
    [
        pytest.param(["000 a"], (), id="the first build"),
        pytest.param(["000 a", "111 b"], (), id="all three change"),
        pytest.param(["000 a", "100 b"], (QUERIES, DOCS), id="only the tokens change"),
        pytest.param(["000 a", "100 b", "110 c"], (DOCS,), id="one file comes late"),
        pytest.param(["000 a", "100 b", "110 c", "111 d"], (), id="both come late"),
        pytest.param(["000 a", "100 b", "200 c"], (QUERIES, DOCS), id="the tokens change again"),
        pytest.param(["000 a", "100 b", "100 c"], (QUERIES, DOCS), id="a setting changes"),
        pytest.param(["000 a", "010 a"], (), id="a file is only touched"),
        pytest.param(["000 a", "100 b", "110 b"], (DOCS,), id="a touch vouches for one file"),
        pytest.param(["000 a", "100 b", "200 b"], (QUERIES, DOCS), id="the wrong file is touched"),
    ],
)
def test_which_files_are_left_behind(history, behind):
    """Each build is the versions of the three files, and the snapshot that they give."""
    built = None
    for versions, key in map(str.split, history):
        stamps = tuple(Stamp(1, int(version), 0, 0) for version in versions)
        built = built_set("v6", built, stamps, Compiled(key, 1, 1, ()))
    assert built.left_behind == behind


@pytest.fixture
def jobs(root, start_jobs):
    root.configure(server={"retention_days": 7}).calibration(seed=1)
    jobs = start_jobs(CalibrationJob)
    jobs.refresh()
    assert snapshot(jobs)
    return jobs


def snapshot(jobs):
    return jobs[CalibrationJob].current("v6")


def waiting_for(jobs):
    (row,) = jobs[CalibrationJob].status_sections()["sets"]
    return row["waiting_for"]


def land_new_tokens(root):
    root.land(TEXT, SampleSet.make(seed=2).text.encode())


def test_new_tokens_are_never_published_with_old_embeddings_that_follow_in_time(root, jobs):
    old = snapshot(jobs)
    land_new_tokens(root)
    jobs.refresh()
    jobs.wait(59)
    assert (snapshot(jobs), waiting_for(jobs)) == (old, [QUERIES, DOCS])
    root.calibration(seed=2)
    jobs.refresh()
    assert snapshot(jobs) != old
    assert (len(root.stored("calibration")), jobs.problems()) == (2, "")


def test_after_the_wait_a_warning_stands_until_the_rest_is_vouched_for(root, jobs, start_jobs):
    old = snapshot(jobs)
    land_new_tokens(root)
    jobs.refresh()
    jobs.wait(61)
    assert snapshot(jobs) != old
    jobs.close()
    restarted = start_jobs(CalibrationJob)
    restarted.refresh()
    assert mentions(restarted.problems(), f"{QUERIES} and {DOCS} did not change")
    for name in (QUERIES, DOCS):
        os.utime(root / name, (1, 1))
    restarted.refresh()
    assert restarted.problems() == ""


def test_a_restart_does_not_begin_the_wait_again(root, jobs, start_jobs):
    old = snapshot(jobs)
    land_new_tokens(root)
    jobs.refresh()
    jobs.wait(40)
    jobs.close()
    restarted = start_jobs(CalibrationJob, wall_clock=jobs.wall_clock)
    restarted.refresh()
    assert snapshot(restarted) == old
    restarted.wait(21)
    assert snapshot(restarted) != old


def test_a_set_is_not_read_while_one_of_its_files_is_being_written(root, jobs):
    old = snapshot(jobs)
    root.calibration(seed=2)
    jobs.refresh(unsettled=[DOCS])
    assert snapshot(jobs) == old
    jobs.refresh()
    assert snapshot(jobs) != old


def test_a_set_that_is_rewritten_with_no_new_stamp_during_its_build_is_read_again(root, jobs):
    old, runner = snapshot(jobs), jobs.runners["calibration"]
    root.calibration(seed=2)
    jobs.scan()
    runner.start_pass()
    jobs.do_task(runner, before_answer=lambda: jobs.scan(rewritten=[TEXT, QUERIES, DOCS]))
    assert snapshot(jobs) == old
    jobs.wait(1)
    assert snapshot(jobs) != old


def test_a_new_timestamp_makes_no_new_snapshot(root, jobs):
    before = [path.stat().st_ino for path in root.stored("calibration")]
    os.utime(root / QUERIES, (1, 1))
    jobs.refresh()
    jobs.wait(61)
    assert [path.stat().st_ino for path in root.stored("calibration")] == before
    assert (waiting_for(jobs), jobs.problems()) == ([], "")


def test_a_set_whose_files_vanish_stays_in_service_for_the_retention_time(root, jobs):
    old = snapshot(jobs)
    for name in (TEXT, QUERIES, DOCS):
        (root / name).unlink()
    jobs.refresh()
    jobs.wait(6 * DAY)
    assert snapshot(jobs) == old
    assert "stays in service" in jobs.problems()
    jobs.wait(2 * DAY)
    assert (snapshot(jobs), jobs.problems()) == (None, "")
