"""When a set's three files belong together. The job runs in this process, on the test's clock."""

import os
import shutil

import pytest

from shardfeed import NotReadyError, RejectedInputError
from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.jobs.calibration.names import set_files
from shardfeed.daemon.watching.listing import Listing
from tests.support.building import mentions
from tests.support.in_process import Jobs
from tests.support.root import Root, SampleSet

TEXT, QUERIES, DOCS = set_files("v6")
DAY = 86_400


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


def told(jobs, name="v6"):
    """Return what the trainers of a set are warned of."""
    return "\n".join(map(str, jobs[CalibrationJob].problems_for(name)))


def act(root, action):
    """`t2` lands version 2 of the text, and `q`, `d` stand for the archives. `t+` touches a file."""
    file, what = dict(zip("tqd", set_files("v6"), strict=True))[action[0]], action[1:]
    if what == "+":
        os.utime(root / file, ns=(1, (root / file).stat().st_mtime_ns + 1))
    elif what == "m":
        (root / file).chmod((root / file).stat().st_mode ^ 0o040)
    elif what == "!":
        root.land(file, b"odd")
    else:
        (source := Root(root.path.parent / "source")).calibration(seed=int(what))
        root.land(file, (source / file).read_bytes())


@pytest.mark.parametrize(
    ("history", "is_new", "behind"),
    [
        pytest.param("t2,q2,d2", True, [], id="all at once"),
        pytest.param("t2 q2 d2", True, [], id="one at a time"),
        pytest.param("t2 99 q2 99 d2", True, [], id="each after the wait"),
        pytest.param("t2 99 q2", False, [DOCS], id="one never comes"),
        pytest.param("q2,d2 99", False, [TEXT], id="only the archives"),
        pytest.param("t2 t3 t+", False, [QUERIES, DOCS], id="the text again"),
        pytest.param("t2 99 q+ d+", True, [], id="the rest is touched"),
        pytest.param("t2 qm,dm", False, [QUERIES, DOCS], id="a chmod vouches for nothing"),
        pytest.param("qm 99", False, [], id="a chmod alone"),
        pytest.param("q1 99", False, [], id="the same bytes alone"),
        pytest.param("t1 q2 d2", True, [], id="the same text with a new teacher"),
        pytest.param("q2 d2 99 t1", True, [], id="the same text comes last"),
        pytest.param("q1,d1 99 t2", False, [QUERIES, DOCS], id="an old rewrite is forgotten"),
        pytest.param("t+,q+,d+ t2", False, [QUERIES, DOCS], id="so is a touch of all three"),
        pytest.param("t2 99 t1 99", False, [], id="the old text is put back"),
        pytest.param("t2,q2,d! d2", True, [], id="the bad file of a new version is mended"),
        pytest.param("t! 99 t2", False, [QUERIES, DOCS], id="a bad file that came alone is mended"),
        pytest.param("t2,q2,d2 t3", True, [QUERIES, DOCS], id="the next version begins"),
    ],
)
def test_which_files_are_left_behind(root, jobs, history, is_new, behind):
    """The job looks after each word. A number is a wait, and `m` is a chmod."""
    old = snapshot(jobs)
    for step in history.split():
        if step.isdigit():
            jobs.wait(int(step)).run()
        else:
            for action in step.split(","):
                act(root, action)
            jobs.refresh()
    jobs.wait(61).run()
    assert (snapshot(jobs) != old, waiting_for(jobs)) == (is_new, behind)
    assert len(root.stored("calibration")) == 1 + is_new
    assert mentions(jobs.problems, "half replaced", *behind) if behind else not jobs.problems
    assert not jobs[CalibrationJob].may_build("v6")


def test_new_tokens_are_never_published_with_old_embeddings_that_follow_in_time(root, jobs):
    old = snapshot(jobs)
    land_new_tokens(root)
    jobs.refresh()
    jobs.wait(59).run()
    assert (snapshot(jobs), waiting_for(jobs)) == (old, [QUERIES, DOCS])
    root.calibration(seed=2)
    jobs.refresh()
    assert snapshot(jobs) != old
    assert (len(root.stored("calibration")), jobs.problems) == (2, "")


def test_after_the_wait_it_is_an_error_and_trainers_are_warned(root, jobs):
    root.calibration("other")
    land_new_tokens(root)
    jobs.scan()
    assert jobs[CalibrationJob].may_build("v6")
    jobs.run()
    jobs.wait(59).run()
    assert (jobs.problems, told(jobs), jobs[CalibrationJob].may_build("v6")) == ("", "", False)
    jobs.wait(2).run()
    assert [problem.level for problem in jobs[CalibrationJob].problems()] == ["error"]
    assert mentions(told(jobs), f"{QUERIES} and {DOCS} did not change", "last good set", "touch")
    assert told(jobs, "other") == ""
    act(root, "q+")
    act(root, "d+")
    jobs.scan(unsettled=[DOCS])
    assert jobs[CalibrationJob].may_build("v6")


def test_a_restart_neither_ends_the_wait_nor_begins_it_again(root, jobs, start_jobs):
    old = snapshot(jobs)
    land_new_tokens(root)
    jobs.refresh()
    jobs.wait(40).run()
    jobs.close()
    restarted = start_jobs(CalibrationJob, wall_clock=jobs.wall_clock)
    restarted.refresh()
    assert restarted.problems == ""
    restarted.wait(21).run()
    assert (snapshot(restarted), "half replaced" in restarted.problems) == (old, True)


def test_the_wait_runs_while_no_daemon_does(root, jobs, start_jobs):
    jobs.close()
    land_new_tokens(root)
    jobs.wall_clock.advance(DAY)
    restarted = start_jobs(CalibrationJob, wall_clock=jobs.wall_clock)
    restarted.refresh()
    assert "half replaced" in told(restarted)


def test_build_reports_it_at_once_and_forgets_an_earlier_touch(root, jobs, start_jobs):
    old = snapshot(jobs)
    for actions in (["q+", "d+"], ["t2"]):
        jobs.close()
        for action in actions:
            act(root, action)
        jobs = start_jobs(CalibrationJob, serving=False)
        jobs.refresh()
    assert (snapshot(jobs), "half replaced" in jobs.problems) == (old, True)


def test_new_settings_do_not_end_the_wait(root, jobs, start_jobs):
    old = snapshot(jobs)
    land_new_tokens(root)
    jobs.refresh()
    jobs.close()
    root.configure(calibration={"dim": 4})
    jobs = start_jobs(CalibrationJob)
    jobs.refresh()
    assert isinstance(jobs[CalibrationJob].explain_lag("v6"), NotReadyError)
    jobs.wait(61).run()
    assert isinstance(jobs[CalibrationJob].explain_lag("v6"), RejectedInputError)
    assert snapshot(jobs) == old


def test_a_lost_snapshot_is_not_rebuilt_from_half_of_a_new_set(root, jobs):
    land_new_tokens(root)
    jobs.refresh()
    jobs.context.inventory.remove(snapshot(jobs))
    jobs[CalibrationJob].notice_losses()
    jobs.wait(61).run()
    refusal = jobs[CalibrationJob].explain_absence("v6")
    assert (snapshot(jobs), type(refusal)) == (None, RejectedInputError)
    assert "half replaced" in str(refusal)
    assert "stays in service" not in jobs.problems


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2], ids=["cp -r", "cp -a"])
@pytest.mark.parametrize("is_half_replaced", [False, True])
def test_a_copy_of_the_root_changes_nothing(root, jobs, tmp_path, copy, is_half_replaced):
    old = snapshot(jobs)
    if is_half_replaced:
        land_new_tokens(root)
    jobs.refresh()
    jobs.close()
    shutil.copytree(root, tmp_path / "copy", copy_function=copy)
    copied = Jobs(Root(tmp_path / "copy"), kinds=[CalibrationJob], serving=False)
    copied.refresh()
    copied.close()
    assert (snapshot(copied), "half replaced" in copied.problems) == (old, is_half_replaced)


def test_a_text_that_is_replaced_in_a_copy_of_the_root_waits_for_its_embeddings(
    root, jobs, tmp_path
):
    old = snapshot(jobs)
    jobs.close()
    shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    land_new_tokens(copy := Root(tmp_path / "copy"))
    copied = Jobs(copy, kinds=[CalibrationJob], serving=False)
    copied.refresh()
    copied.close()
    assert (snapshot(copied), "half replaced" in copied.problems) == (old, True)


def test_a_text_that_lands_during_the_last_version_s_build_waits_too(root, jobs):
    old = snapshot(jobs)
    root.calibration(seed=2)
    assert jobs.scan().run(until="compile_set")
    act(root, "t3")
    jobs.refresh()
    jobs.wait(5).run()
    assert (snapshot(jobs), waiting_for(jobs)) == (old, [QUERIES, DOCS])


def test_a_writer_that_paused_may_finish_the_last_file(root, jobs):
    old = snapshot(jobs)
    text = root.calibration(seed=2).text
    (root / TEXT).write_text(text[:100])
    assert jobs.scan().run(until="compile_set")
    (root / TEXT).write_text(text)
    jobs.refresh()
    jobs.wait(5).run()
    assert (snapshot(jobs) != old, jobs.problems) == (True, "")


def test_trainers_hear_of_all_that_bears_on_their_set(root, jobs):
    data = SampleSet.make(seed=2)
    data.docs[5], data.lines[3] = 0, [9, 9]
    root.calibration(data=data)
    jobs.refresh()
    assert mentions(told(jobs), DOCS, "row 5", "left out")
    assert mentions(told(jobs), TEXT, "line 4", "calibration.bos")
    data.docs[:50] = 0
    root.calibration(data=data)
    jobs.refresh()
    assert mentions(told(jobs), DOCS, "50 of 200", "last good set")
    assert not jobs[CalibrationJob].may_build("v6")
    (root / DOCS).unlink()
    (root / DOCS).symlink_to("nowhere")
    jobs.refresh()
    jobs.wait(61).run()
    assert mentions(told(jobs), f"lacks {DOCS}")
    assert mentions(told(jobs), DOCS, "target is missing")
    jobs[CalibrationJob].observe(Listing(hung=str(root)))
    assert mentions(told(jobs), "does not answer")
    assert not jobs[CalibrationJob].may_build("v6")


def test_a_folder_that_was_set_and_does_not_exist_is_named(root, start_jobs):
    root.configure(calibration={"dir": "stes"})
    jobs = start_jobs(CalibrationJob)
    jobs.refresh()
    assert mentions(jobs.problems, "calibration.dir", "stes", "does not exist")
    assert "calibration.dir" in str(jobs[CalibrationJob].explain_absence("v6"))
    Root(root / "stes").calibration()
    jobs.refresh()
    assert (bool(snapshot(jobs)), jobs.problems) == (True, "")


def test_a_set_is_not_read_while_one_of_its_files_is_being_written(root, jobs):
    old = snapshot(jobs)
    root.calibration(seed=2)
    jobs.refresh(unsettled=[DOCS])
    assert snapshot(jobs) == old
    jobs.refresh()
    assert snapshot(jobs) != old


def test_a_set_that_is_rewritten_with_no_new_stamp_during_its_build_is_read_again(root, jobs):
    old = snapshot(jobs)
    root.calibration(seed=2)
    builder = jobs.scan().run(until="compile_set")
    outcome = builder.run()
    jobs.scan(rewritten=[TEXT, QUERIES, DOCS])
    builder.answer(outcome)
    assert snapshot(jobs) == old
    jobs.wait(1).run()
    assert snapshot(jobs) != old


def test_a_new_timestamp_makes_no_new_snapshot(root, jobs):
    before = [path.stat().st_ino for path in root.stored("calibration")]
    os.utime(root / QUERIES, (1, 1))
    jobs.refresh()
    jobs.wait(61).run()
    assert [path.stat().st_ino for path in root.stored("calibration")] == before
    assert (waiting_for(jobs), jobs.problems) == ([], "")


def test_a_set_whose_files_vanish_stays_in_service_for_the_retention_time(root, jobs):
    old = snapshot(jobs)
    for name in (TEXT, QUERIES, DOCS):
        (root / name).unlink()
    jobs.refresh()
    jobs.wait(6 * DAY).run()
    assert snapshot(jobs) == old
    assert "stays in service" in jobs.problems
    jobs.wait(2 * DAY).run()
    assert (snapshot(jobs), jobs.problems) == (None, "")
