"""The job that turns shards into val.bin and the corpus, run in this process."""

from dataclasses import replace

import numpy as np
import pytest

from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.watching.listing import ListingUpdate
from shardfeed.daemon.watching.scan import scan
from tests.support.building import mentions
from tests.support.root import documents, flat, val_of


@pytest.fixture
def jobs(start_jobs):
    return start_jobs(ShardsJob)


def readable(jobs):
    return sorted(shard.name for shard, _ in jobs[ShardsJob].surveys.readable())


def test_a_shard_is_not_read_while_it_is_being_written(root, jobs):
    first, second = root.shard("a.bin", documents(1)), root.shard("b.bin", documents(2))
    jobs.refresh(unsettled=["b.bin"])
    assert (root.val, jobs.read) == (val_of(first), {"a.bin"})
    jobs.refresh()
    assert root.val == val_of(first, second)


def test_a_shard_that_is_being_rewritten_leaves_the_corpus_before_it_settles(root, jobs):
    first, second = root.shard("a.bin", documents(1)), root.shard("b.bin", documents(2))
    jobs.refresh()
    root.shard("b.bin", documents(3))
    jobs.refresh(unsettled=["b.bin"])
    assert (readable(jobs), root.val) == (["a.bin"], val_of(first, second))


def test_a_shard_that_is_deleted_stays_in_val_until_that_has_settled(root, jobs):
    first, second = root.shard("a.bin", documents(1)), root.shard("b.bin", documents(2))
    jobs.refresh()
    (root / "tokenized" / "b.bin").unlink()
    jobs.refresh(unsettled=["b.bin"])
    assert root.val == val_of(first, second)
    jobs.refresh()
    assert root.val == val_of(first)


def test_a_volume_that_comes_back_is_not_read_again(root, jobs):
    root.shard("a.bin", documents(1))
    jobs.refresh()
    (root / "tokenized").rename(root / "unmounted")
    jobs.refresh()
    assert (root.val, readable(jobs)) == (val_of(documents(1)), ["a.bin"])
    (root / "unmounted").rename(root / "tokenized")
    jobs.read.clear()
    jobs.refresh()
    assert (jobs.read, jobs.problems) == (set(), "")


def test_a_shard_that_kills_builders_holds_up_no_other_in_its_task(root, jobs):
    docs = [root.shard(f"{name}.bin", documents(seed)) for seed, name in enumerate("abc")]
    jobs.crashes_on = {"b.bin"}
    jobs.refresh()
    assert root.val == val_of(docs[0], docs[2])
    for _ in range(2):
        jobs.wait(1).run()
    assert mentions(jobs.problems, "b.bin", "set aside")
    jobs.crashes_on = set()
    jobs.wait(3600).run()
    assert readable(jobs) == ["a.bin", "c.bin"]
    jobs[ShardsJob].reloaded()
    jobs.run()
    assert (root.val, jobs.problems) == (val_of(*docs), "")


def test_a_shard_that_cannot_be_examined_is_not_taken_for_deleted(root, jobs):
    first, second = root.shard("a.bin", documents(1)), documents(2)
    target = root.land("volume/b.bin", val_of(second))
    (root / "tokenized" / "b.bin").symlink_to(target)
    jobs.refresh()
    target.unlink()
    jobs.refresh()
    assert mentions(jobs.problems, "b.bin", "target is missing")
    assert root.val == val_of(first, second)


def test_a_head_that_was_cut_by_the_old_separator_stays_out_of_the_new_val(root, jobs, start_jobs):
    root.shard("a.bin", documents(1))
    jobs.refresh()
    jobs.close()
    new = np.array(flat(documents(2), separator=9), "<u2").tobytes()
    root.configure(shards={"separator": 9}).land("tokenized/b.bin", new)
    start_jobs(ShardsJob).refresh()
    assert root.val == new


def scan_with_one_hanging(jobs, watch):
    """Scan, with the watcher reporting that the volume behind one of its watches does not answer."""
    for name, spec in jobs.scheduler.specs.items():
        listing = replace(scan(spec), scanned_at=jobs.clock())
        if name == watch:
            last = jobs[ShardsJob].listing if name == "val" else jobs[ShardsJob].output_listing
            listing = replace(last, hung="/the/volume")
        jobs.scheduler.observe(ListingUpdate.between(name, None, listing))
    jobs.run()


def test_val_is_put_back_while_the_shards_volume_hangs(root, jobs):
    docs = root.shard("a.bin", documents(1))
    jobs.refresh()
    jobs.read.clear()
    (root / "val.bin").unlink()
    scan_with_one_hanging(jobs, "val")
    assert (root.val, jobs.read) == (val_of(docs), set())
    assert "/the/volume" in jobs.problems


def test_shards_join_the_corpus_while_the_outputs_volume_hangs(root, jobs):
    docs = root.shard("a.bin", documents(1))
    jobs.refresh()
    root.shard("b.bin", documents(2))
    scan_with_one_hanging(jobs, "val outputs")
    assert (jobs[ShardsJob].status_sections()["corpus"]["shards"], root.val) == (2, val_of(docs))


def test_a_shard_stays_set_aside_through_a_hang(root, jobs):
    root.shard("a.bin", documents(1))
    jobs.crashes_on = {"a.bin"}
    jobs.refresh()
    for _ in range(2):
        jobs.wait(1).run()
    jobs.read.clear()
    scan_with_one_hanging(jobs, "val")
    assert mentions(jobs.problems, "a.bin", "set aside")
    jobs.refresh()
    assert (mentions(jobs.problems, "a.bin", "set aside"), jobs.read) == (True, set())


def test_an_output_that_cannot_be_written_stays_a_problem_while_its_volume_hangs(root, start_jobs):
    root.land("blocked", b"a file in place of the folder")
    root.configure(val={"path": "blocked/val.bin"}).shard("a.bin", documents(1))
    jobs = start_jobs(ShardsJob)
    jobs.run()
    before = jobs.problems
    scan_with_one_hanging(jobs.wait(60), "val outputs")
    assert before in jobs.problems
    assert "val.bin" in before


def test_a_builder_that_may_be_stuck_on_a_hung_volume_is_given_up(root, jobs):
    root.shard("a.bin", documents(1))
    assert jobs.scan().run(until="survey_shards")
    scan_with_one_hanging(jobs, "val")
    assert jobs.read == set()
