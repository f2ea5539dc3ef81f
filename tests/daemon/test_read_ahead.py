"""Readers tell the kernel of their reads on cold files, and only there."""

import math
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.protocol.streams import read_ahead
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.validation.settings import ValidationSettings
from tests.support.subscribing import Subscriptions, batches_of

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="it has no such hint")


@pytest.fixture
def feeder(root, start_jobs, monkeypatch):
    monkeypatch.setattr(read_ahead, "_SLOW_READ_SECONDS", math.inf)
    root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 4})
    root.calibration(samples=300, width=64)
    for number in range(3):
        root.numbered_shard(f"{number}.bin", number, 30_000)
    jobs = start_jobs(CalibrationJob, ShardsJob)
    jobs.refresh()
    return Subscriptions(jobs)


@pytest.fixture
def hints(monkeypatch):
    """By path, the ranges of bytes that were announced."""
    given = {}

    def record(descriptor, offset, length, _):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        given.setdefault(path, []).append(range(offset, offset + length))

    monkeypatch.setattr(os, "posix_fadvise", record)
    return given


def seem_cold(monkeypatch):
    counts = iter(range(10**9))
    monkeypatch.setattr(read_ahead, "_blocks_read", lambda: next(counts))


def content(feeder, settings):
    batches = batches_of(feeder.open(settings, credit=100, compact=False))
    return [bytes(frame) for batch in batches for frame in batch.frames[1:]]


@pytest.mark.parametrize(
    "settings",
    [
        TokenSettings(64, 8, 0, 10**6),
        CalibrationSettings(("v6",), 500, 0, 100, 1),
        ValidationSettings(16, 2),
    ],
    ids=lambda settings: settings.kind,
)
def test_each_batch_is_announced_if_cold_and_none_if_warm(feeder, hints, monkeypatch, settings):
    monkeypatch.setattr(read_ahead, "_blocks_read", lambda: 0)
    warm = content(feeder, settings)
    assert not hints
    seem_cold(monkeypatch)
    assert content(feeder, settings) == warm
    announced = b""
    for path, ranges in hints.items():
        with open(path, "rb") as file:
            data = file.read()
        announced += b"".join(data[one.start : one.stop] for one in ranges)
    # Each batch's embeddings are its last array, and its tokens its first.
    arrays = {"tokens": warm, "calibration": warm[4::5], "validation": warm[::3]}[settings.kind]
    assert all(array[:8] in announced for array in arrays)


def test_a_file_counts_as_cold_until_it_has_been_read(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "_SLOW_READ_SECONDS", math.inf)
    with open(tmp_path / "file", "w+b", buffering=0) as file:

        def read(offset):
            os.pread(file.fileno(), 1, offset)

        def evict():
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        file.write(bytes(1 << 20))
        evict()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        read(0)
        if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == before:
            pytest.skip("this file system keeps its files in memory, or counts no blocks")
        evict()
        assert [read_ahead.is_cold(read, [1 << 19]) for _ in range(2)] == [True, False]


def test_a_thread_goes_by_its_own_reads_since_the_last_group(monkeypatch):
    blocks, tried, probe = [0], [], read_ahead.ColdProbe()
    monkeypatch.setattr(read_ahead, "_SLOW_READ_SECONDS", math.inf)
    monkeypatch.setattr(read_ahead, "_blocks_read", lambda: blocks[0])

    def ask():
        tried.clear()
        return probe.is_cold(tried.append, "abc"), "".join(tried)

    assert [ask(), ask()] == [(False, "abc"), (False, "a")]
    blocks[0] += 8
    assert [ask(), ask()] == [(True, ""), (False, "a")]
    blocks[0] += 8
    with ThreadPoolExecutor() as another:
        assert another.submit(ask).result() == (False, "abc")


def test_each_group_is_announced_before_the_one_ahead_of_it_is_read():
    events = []
    for group in read_ahead.one_ahead("abc", lambda group: events.append(group.upper())):
        events.append(group)
    assert "".join(events) == "ABaCbc"
