"""Many ranks on a long table of shards: what crosses the wire, and that all are served."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from shardfeed import Client
from tests.support.batches import digests
from tests.support.daemon import until
from tests.support.relay import Relay

pytestmark = pytest.mark.slow

FOLDER = "/".join(["d" * 200] * 4)
SHARDS = 1500
TABLE_BYTES = SHARDS * len(FOLDER)


@pytest.fixture
def daemon(root, tcp, serve):
    root.configure(shards={"dtype": "uint32"}, val={"sources": []}, watch={"rescan_seconds": 60})
    root.configure(server={"feeders": 2})
    for number in range(SHARDS):
        root.numbered_shard(f"{FOLDER}/{number}.bin", number, 100)
    return serve(root)


def tokens(target, **more):
    return Client(target).tokens(8, 2, refresh_windows=512, run="job", **more)


def test_the_table_of_shards_crosses_once(daemon, tcp):
    with Relay(tcp) as relay, tokens(relay.endpoint, rank=3, world_size=64) as stream:
        steps_a_round = 512 // (2 * 64)
        seen = digests(islice(stream, 1))
        first = relay.carried["down"]
        assert TABLE_BYTES < first < 1.2 * TABLE_BYTES
        seen += digests(islice(stream, 5 * steps_a_round))
        assert sum(relay.carried.values()) - first < 5 * (2 * SHARDS + 8000)

        daemon.root.numbered_shard("last.bin", SHARDS, 100)
        until(lambda: daemon.corpus()["shards"] == SHARDS + 1)
        before = sum(relay.carried.values())
        seen += digests(islice(stream, 2 * steps_a_round))
        assert sum(relay.carried.values()) - before < TABLE_BYTES / 4
    assert seen == digests(islice(tokens(daemon.root, rank=3, world_size=64), len(seen)))


def test_a_burst_of_ranks_resumes_at_a_daemon_that_has_never_seen_their_table(daemon, tcp):
    with tokens(daemon.root) as alone:
        next(alone)
        state = alone.state_dict()
        expected = [batch["tokens"].tolist() for batch in islice(alone, 8 * 64)]
    daemon.kill()
    daemon.start()

    def read(rank):
        with tokens(tcp, rank=rank, world_size=64) as stream:
            stream.load_state_dict(state)
            return [batch["tokens"].tolist() for batch in islice(stream, 8)]

    with ThreadPoolExecutor(64) as threads:
        ranks = list(threads.map(read, range(64)))
    assert [batch for step in zip(*ranks, strict=True) for batch in step] == expected


def test_a_rank_hears_of_a_change_that_came_just_after_another_asked(root, serve, caplog):
    root.configure(shards={"dtype": "uint32"}, val={"sources": []}, server={"feeders": 1})
    root.numbered_shard("a.bin", 0, 1000)
    daemon = serve(root)
    # Answers are shared for a second at most, so a single try may miss a stale one.
    for number in range(1, 6):
        first, second = (
            Client(root).tokens(8, 2, rank=rank, world_size=2, run=f"job-{number}")
            for rank in (0, 1)
        )
        with first, second:
            next(first)
            root.numbered_shard("val.bin", number, 1000)
            until(lambda: daemon.corpus()["shards"] == 2)
            caplog.clear()
            next(second)
        assert "val.bin may be meant for validation" in caplog.text
        (root / "tokenized/val.bin").unlink()
        until(lambda: daemon.corpus()["shards"] == 1)
