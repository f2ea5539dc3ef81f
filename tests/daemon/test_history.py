"""Earlier versions of the corpus and of val.bin take little room, and come back whole."""

import shutil

import pytest

from shardfeed import SnapshotGoneError
from shardfeed.daemon.jobs.retention import RetentionJob
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.protocol.streams.validation.settings import ValidationSettings
from tests.support.root import SEP
from tests.support.streaming import LocalJob, column, numbered, tokens


def land(root, jobs, number):
    """Land a shard in the midst of the others, and return the names of the snapshot and of val.bin."""
    root.shard(f"{number * 37 % 101:03}.bin", numbered(100 * number + 10, [20, 20, 20]))
    jobs.refresh()
    return jobs[ShardsJob].status_sections()["corpus"]["snapshot"], jobs.versions["val.bin"]


@pytest.fixture
def jobs(root, start_jobs):
    root.configure(shards={"separator": SEP}, val={"docs_per_source": 1})
    for number in range(1, 60):
        root.shard(f"{number * 37 % 101:03}.bin", numbered(100 * number + 10, [20, 20, 20]))
    return start_jobs(RetentionJob, ShardsJob)


def rows(jobs, snapshot, version):
    streams = (tokens(20), snapshot), (ValidationSettings(20, 2), version)
    return [
        column(LocalJob(jobs, one, snapshot=name).take(), "tokens").tolist()
        for one, name in streams
    ]


def whole_versions(root):
    return len(root.stored("corpus")), len(root.stored("val"))


def test_a_version_that_nobody_read_is_folded_at_once_and_outlasts_a_restart(
    root, jobs, start_jobs
):
    first, before = land(root, jobs, 60), jobs.context.inventory.size
    whole = whole_versions(root)
    for number in range(61, 71):
        land(root, jobs, number)
    assert whole_versions(root) == whole
    assert jobs.context.inventory.size - before < 10 * 1500
    jobs.close()
    (again := start_jobs(RetentionJob, ShardsJob)).refresh()
    trained, validated = rows(again, *first)
    assert (len(trained), len(validated)) == (120, 60)


def test_a_version_that_was_read_is_folded_once_it_is_idle_and_expires_in_its_time(root, jobs):
    first = land(root, jobs, 60)
    served = rows(jobs, *first)
    (root / "tokenized/037.bin").rename(root / "gone.bin")
    last = land(root, jobs, 61)
    assert whole_versions(root)[1] == 2
    jobs.wait(700).refresh()
    assert whole_versions(root)[1] == 1
    (root / "gone.bin").rename(root / "tokenized/037.bin")
    jobs.wait(13 * 86_400).refresh()
    assert rows(jobs, *first) == served
    jobs.wait(15 * 86_400).refresh()
    assert root.stored("delta") == []
    with pytest.raises(SnapshotGoneError):
        rows(jobs, *last)


def test_versions_that_take_turns_come_back(root, jobs):
    first, second = land(root, jobs, 60), land(root, jobs, 61)
    for _ in range(2):
        (root / f"tokenized/{61 * 37 % 101:03}.bin").unlink()
        jobs.refresh()
        assert land(root, jobs, 61) == second
    land(root, jobs, 62)
    assert [len(rows(jobs, *one)[1]) for one in (first, second)] == [60, 62]


def test_nothing_is_folded_while_no_version_is_in_service(root, jobs):
    served = {}
    for number in (60, 61):
        names = land(root, jobs, number)
        served[names] = rows(jobs, *names)
    (root / "tokenized").rename(root / "away")
    root.land("tokenized/odd.bin", b"odd")
    jobs.refresh()
    jobs.wait(700).refresh()
    shutil.rmtree(root / "tokenized")
    (root / "away").rename(root / "tokenized")
    land(root, jobs, 62)
    assert {names: rows(jobs, *names) for names in served} == served


def test_a_lost_delta_takes_no_later_version_with_it(root, jobs):
    land(root, jobs, 60)
    land(root, jobs, 61)
    later = land(root, jobs, 62)
    earlier = root.stored("delta")
    land(root, jobs, 63)
    assert earlier
    for path in earlier:
        path.unlink()
    assert len(rows(jobs, *later)[1]) == 62
