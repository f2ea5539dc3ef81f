"""Rows that are copied out of maps are those that `pread` gives, and a cut file is only an error."""

import os

import numpy as np
import pytest

from shardfeed import ShardChangedError
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.protocol.maps import can_copy_ranges
from shardfeed.protocol.streams.tokens import shard_maps
from shardfeed.protocol.streams.tokens.shard import ShardFolder
from tests.support import shards
from tests.support.root import SEP, documents
from tests.support.streaming import LocalJob, column, tokens

pytestmark = pytest.mark.skipif(not can_copy_ranges(), reason="this system cannot copy out of maps")


@pytest.fixture
def jobs(root, start_jobs):
    root.configure(shards={"separator": SEP}, val={"docs_per_source": 1})
    shards.put(root, shards.npy(documents(0, 3000)) | shards.raw(documents(1, 3000)))
    (jobs := start_jobs(ShardsJob)).refresh()
    return jobs


@pytest.mark.parametrize("pack", [False, True])
def test_the_maps_give_the_rows_that_pread_gives(jobs, monkeypatch, pack):
    def read():
        return column(LocalJob(jobs, tokens(60, 7, pack=pack), 3).take(), "tokens")

    with monkeypatch.context() as patch:
        patch.delattr(ShardFolder, "read")
        from_maps = read()
    monkeypatch.setattr(shard_maps, "can_copy_ranges", lambda: False)
    assert np.array_equal(from_maps, read())


@pytest.mark.parametrize("lost_bytes", [50_000, 2])
def test_a_mapped_shard_that_is_cut_is_an_error(root, jobs, lost_bytes):
    (stream := LocalJob(jobs, tokens(8, refresh=10**6))).take(1)
    path = root / "tokenized/a.bin"
    os.truncate(path, path.stat().st_size - lost_bytes)
    with pytest.raises(ShardChangedError, match=r"a\.bin is shorter"):
        stream.take()


def test_a_mapped_shard_that_is_replaced_by_its_copy_is_mapped_anew(root, jobs):
    streams = [LocalJob(jobs, tokens(8, refresh=10**6)) for _ in range(2)]
    expected = column(streams[0].take(), "tokens")
    steps, path = streams[1].take(1), root / "tokenized/a.bin"
    with open(path, "r+b") as old:
        root.land("tokenized/a.bin", path.read_bytes())
        old.write(bytes(path.stat().st_size))
    assert np.array_equal(column(steps + streams[1].take(), "tokens"), expected)
