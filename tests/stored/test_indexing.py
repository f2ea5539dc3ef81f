"""A root of an earlier release is indexed after the upgrade, and its jobs go on meanwhile."""

import pytest

from shardfeed import NotReadyError
from shardfeed.daemon.jobs.shards.index import job
from shardfeed.protocol.streams.kinds import settings_from_plain
from shardfeed.protocol.streams.state import read_state
from tests.stored.archives import releases_with, unpack
from tests.support.in_process import Jobs
from tests.support.streaming import LocalJob, column


@pytest.mark.slow
@pytest.mark.parametrize("release", releases_with("plain_runs"))
def test_a_job_finishes_its_epoch_with_no_index_and_then_waits_for_it(
    tmp_path, monkeypatch, release
):
    root, expected = unpack(release, "plain_runs", tmp_path)
    saved = read_state(expected["streams"]["tokens, with no run, rank 0 of 1"]["state"])
    monkeypatch.setattr(job, "_QUICK_BYTES", 0)

    def resumed():
        stream = LocalJob(jobs, settings_from_plain(saved.settings))
        stream.cursor = saved.cursor
        return stream

    with Jobs(root) as jobs:
        jobs.run(until="index_shard")
        early = resumed()
        rest = early.take()
        assert (len(early.snapshots) > 2, early.warnings, root.stored("index")) == (True, [], [])
        with pytest.raises(NotReadyError, match="indexing"):
            early.take(epochs=2)
        jobs.run()
        assert early.take(epochs=2)
        (
            root / "tokenized/late.bin"
        ).unlink()  # a shard that the job has never had waits for its index
        jobs.refresh()
        assert column(resumed().take(), "tokens").tolist() == column(rest, "tokens").tolist()
