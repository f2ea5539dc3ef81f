"""Upgrading a daemon that has trainers, or inputs which have turned bad."""

import shutil
from contextlib import ExitStack

import pytest

from tests.compatibility.comparing import lost_in_upgrade
from tests.compatibility.roots import ALONE, RANKS, STREAMS, fill, outputs
from tests.compatibility.running import answer, batches, launched, serving, train
from tests.support.daemon import until
from tests.support.root import documents

pytestmark = pytest.mark.slow


def test_old_trainers_ride_out_the_upgrade(sides, root):
    old = sides["old"]
    # With so little sent ahead, the rest of each open segment must come from the new daemon.
    streams = {name: {**stream, "prefetch": 1} for name, stream in RANKS.items()}
    request = {"target": fill(root, tokenizer=False), "streams": streams, "pause": True}
    with ExitStack() as stack:
        with serving(old, root):
            by_shortcut = stack.enter_context(launched(old, "trainer", **request, shortcut=True))
            by_socket = stack.enter_context(launched(old, "trainer", **request, shortcut=False))
            expected = batches(train(old, root, streams))
            assert (answer(by_shortcut), answer(by_socket)) == ("paused", "paused")
        root.calibration("v6", seed=16, samples=45)
        root.shard("late.bin", documents(20, 14))
        with serving(sides["new"], root) as daemon:
            assert daemon.corpus()["shards"] == 6
            for trainer in (by_shortcut, by_socket):
                print(file=trainer.stdin, flush=True)
            assert batches(answer(by_shortcut)) == expected
            assert batches(answer(by_socket)) == expected


def jobs_with(level, daemon):
    return {one["job"] for one in daemon.status()["problems"] if one["level"] == level}


def test_last_good_builds_outlive_inputs_that_turned_bad_or_went(sides, root):
    old = sides["old"]
    fill(root).configure(calibration={"partial_wait_seconds": 0})
    with serving(old, root) as daemon:
        good = outputs(root)
        root.land("v6_tokenize.txt", b"2 30\n")
        root.land("tokenized/raw/a.bin", b"odd")
        root.land("tokenizer/tokenizer.json", b"{")
        for file in ("v7_tokenize.txt", "cal_v7_q.npz", "cal_v7_d.npz"):
            (root / file).unlink()
        until(lambda: jobs_with("error", daemon) == {"val", "bpe", "calibration"})
        until(lambda: jobs_with("warning", daemon) == {"calibration"})
        daemon.settle()
        before, read = daemon.status(), batches(train(old, root, STREAMS))
    assert outputs(root) == good

    # With the outputs gone too, only the state folder can tell what they were.
    for name in good:
        (root / name).unlink()
    other_run = {name: {**stream, "run": "another"} for name, stream in RANKS.items()}
    with serving(sides["new"], root) as daemon:
        assert lost_in_upgrade(before, daemon.status()) == []
        assert outputs(root) == good
        assert batches(train(sides["new"], root, other_run | ALONE)) == read

        # The rejected shard's head is still known, and not just a part of the last val.bin.
        root.shard("late.bin", documents(20, 14))
        until(lambda: root.val != good["val.bin"], what="a val.bin with the late shard")
        sources = {source["name"] for source in before["sources"]} | {"late.bin"}
        assert {source["name"] for source in daemon.status()["sources"]} == sources


def test_val_bin_outlives_an_unmounted_volume(sides, root):
    with serving(sides["old"], fill(root, tokenizer=False)) as daemon:
        good = outputs(root, ["val.bin", "val.json"])
    shutil.rmtree(root / "tokenized")
    with serving(sides["old"], root) as daemon:
        before = daemon.status()
        assert jobs_with("warning", daemon) == {"val"}
    (root / "val.bin").unlink()
    with serving(sides["new"], root) as daemon:
        assert lost_in_upgrade(before, daemon.status()) == []
        assert outputs(root, good) == good
