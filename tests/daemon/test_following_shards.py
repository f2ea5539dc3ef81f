"""Following a shard that grows under a new name, among many that come and go."""

import numpy as np
import pytest

from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.protocol.streams.tokens import shard as shard_module
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from tests.support.subscribing import Subscriptions

MANY = 300


@pytest.fixture
def jobs(root, start_jobs):
    root.configure(shards={"dtype": "uint32"}, val={"sources": []})
    return start_jobs(ShardsJob)


def rows_of(one):
    return {tuple(row) for step in one.steps for row in step.arrays["tokens"].tolist()}


@pytest.mark.slow
@pytest.mark.parametrize("daemon_remembers", [True, False])
def test_it_keeps_its_count_however_many_others_come_and_go(
    root, jobs, monkeypatch, daemon_remembers
):
    for number in range(MANY):  # each has a size of its own, and no whole window
        root.numbered_shard(f"old{number}.bin", number, 100 + number)
    root.numbered_shard("writing.bin", 2 * MANY, 40_000)
    jobs.refresh()
    settings, feeder = TokenSettings(1000, 1, 0, 20), Subscriptions(jobs)
    first = feeder.read_round(settings)
    for path in (root / "tokenized").iterdir():
        path.unlink()
    for number in range(MANY):
        root.numbered_shard(f"new{number}.bin", MANY + number, 500 + number)
    root.numbered_shard("zz.bin", 2 * MANY, 50_000)
    jobs.refresh()
    if not daemon_remembers:
        monkeypatch.setattr(jobs[ShardsJob].surveys.prefixes, "of", lambda _: {})
    digests, digest = [], shard_module.sampled_digest
    monkeypatch.setattr(
        shard_module, "sampled_digest", lambda *at: digests.append(at) or digest(*at)
    )
    second = feeder.read_round(settings, first.following)
    assert (len(digests) < 10 * MANY) == daemon_remembers
    rounds = first, second, feeder.read_round(settings, second.following)
    assert (second.shards, rounds[-1].following.epoch) == ({"zz.bin"}, 1)
    assert len(set().union(*map(rows_of, rounds))) == sum(len(one.steps) for one in rounds) == 49


def test_a_pinned_round_does_not_need_the_shards_that_it_does_not_read(root, jobs):
    root.numbered_shard("web.bin", 0, 9000)
    root.numbered_shard("other.bin", 1, 900)
    jobs.refresh()
    settings = TokenSettings(100, 1, 0, 20, {"web*": 1})
    start = Subscriptions(jobs).read_round(settings, run="job").following
    root.land("tokenized/other.bin", np.arange(7000, dtype="<u4").tobytes())
    root.numbered_shard("another.bin", 2, 5000)
    jobs.refresh()
    trained = Subscriptions(jobs).read_round(settings, start, "job")
    for name in ("other.bin", "another.bin"):
        (root / "tokenized" / name).unlink()
    jobs.refresh()
    shard_module.folder_at.cache_clear()  # as after a restart
    again = Subscriptions(jobs).read_round(settings, start, "job")
    assert (rows_of(again), again.warnings) == (rows_of(trained), "")


def test_a_snapshot_that_cannot_serve_a_later_epoch_is_not_pinned(root, jobs):
    root.numbered_shard("a.bin", 0, 901)
    jobs.refresh()
    settings = TokenSettings(100, 4, 0, 20, {"*": 1}, "drop")
    second_epoch = Subscriptions(jobs).read_round(settings, run="job").following
    root.numbered_shard("a.bin", 1, 201)
    jobs.refresh()
    with pytest.raises(ValueError, match="Add shards"):
        Subscriptions(jobs).read_round(settings, second_epoch, "job")
    root.numbered_shard("b.bin", 2, 901)
    jobs.refresh()
    assert "b.bin" in Subscriptions(jobs).read_round(settings, second_epoch, "job").shards
