"""Token streams while shards land, grow, change and go."""

import json
import os
import random
import resource
from itertools import islice

import numpy as np
import pytest

from shardfeed import Client, RejectedInputError, ShardChangedError
from tests.support.batches import digests, window_starts
from tests.support.daemon import until

pytestmark = pytest.mark.slow

SEQ_LEN, HELD_OUT = 8, 100


@pytest.fixture
def daemon(shared):
    root = shared.root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 2})
    root.configure(server={"feeders": 2})  # so that ranks must agree across feeders
    for number in range(2):
        root.numbered_shard(f"{number}.bin", number, 900)
    return shared.serve()


def windows(number, tokens=900):
    return [(number, at) for at in range(HELD_OUT, tokens - SEQ_LEN, SEQ_LEN)]


def tokens(daemon, **more):
    return Client(daemon.root, shortcut=more.pop("shortcut", True)).tokens(
        SEQ_LEN, 1, **{"refresh_windows": 20, **more}
    )


def land(daemon, name, number, size=900):
    before = daemon.corpus()
    daemon.root.numbered_shard(name, number, size)
    until(lambda: (now := daemon.corpus()) != before and now["shards"] >= before["shards"])


@pytest.mark.parametrize("seed", range(3))
def test_no_window_repeats_or_meets_validation_across_landings_and_resumes(daemon, seed, run):
    chance, seen, expected = random.Random(seed), [], windows(0) + windows(1)
    state = tokens(daemon).state_dict()
    for number in range(2, 7):
        world = chance.randint(1, 3)
        ranks = [
            tokens(daemon, rank=r, world_size=world, run=run, shortcut=r % 2) for r in range(world)
        ]
        for stream in ranks:
            stream.load_state_dict(state)
        steps = chance.randint(1, 25)
        seen += window_starts(islice(ranks[0], steps))
        land(daemon, f"{number}.bin", number, size := chance.randint(300, 900))
        expected += windows(number, size)
        seen += window_starts(batch for stream in ranks[1:] for batch in islice(stream, steps))
        state = json.loads(json.dumps(ranks[-1].state_dict()))
    (last := tokens(daemon, run=run)).load_state_dict(state)
    assert sorted(seen + window_starts(last)) == expected


def test_what_is_added_to_a_shard_joins_the_running_epoch(daemon):
    stream = tokens(daemon, epochs=2)
    batches = list(islice(stream, 5))
    land(daemon, "1.bin", 1, 2000)
    batches += stream
    for epoch in range(2):
        own = [batch for batch in batches if batch.info.epoch == epoch]
        assert sorted(window_starts(own)) == windows(0) + windows(1, 2000)


def test_a_shard_changed_between_rounds_rejoins_in_the_next_epoch(daemon, caplog):
    stream = tokens(daemon, epochs=2)
    list(islice(stream, 20))
    land(daemon, "1.bin", 7)
    rest = list(stream)
    by_epoch = [
        {number for number, _ in window_starts(b for b in rest if b.info.epoch == e)}
        for e in (0, 1)
    ]
    assert by_epoch == [{0}, {0, 7}]
    assert "1.bin" in caplog.text


@pytest.mark.parametrize("shortcut", [True, False])
@pytest.mark.parametrize("loss", ["deleted", "truncated", "replaced"])
def test_a_round_that_loses_a_shard(daemon, caplog, loss, shortcut, run):
    stream = tokens(daemon, run=run, shortcut=shortcut)
    seen = window_starts(islice(stream, 5))
    stream.close()
    path = daemon.root / "tokenized" / "1.bin"
    if loss == "replaced":
        daemon.root.numbered_shard("1.bin", 7, 900)
    else:
        path.unlink() if loss == "deleted" else os.truncate(path, 2000)
    (same_run := tokens(daemon, run=run, shortcut=shortcut)).load_state_dict(stream.state_dict())
    for stuck in (stream, same_run):
        with pytest.raises(ShardChangedError, match=r"1\.bin"):
            next(stuck)
    for new_run in (f"{run}-another", None):
        caplog.clear()
        (resumed := tokens(daemon, run=new_run, shortcut=shortcut)).load_state_dict(
            stream.state_dict()
        )
        assert sorted(window_starts(resumed)) == sorted(set(windows(0)) - set(seen))
        assert "That round ends here" in caplog.text


def test_asking_val_for_more_warns_the_stream(daemon, caplog):
    stream = tokens(daemon)
    seen, before = window_starts(islice(stream, 5)), daemon.corpus()
    daemon.root.configure(val={"docs_per_source": 3})
    daemon.reload()
    until(lambda: daemon.corpus() != before)
    assert sorted(seen + window_starts(stream)) == windows(0) + windows(1)
    assert caplog.text.count("may train on") == 1


def test_what_is_held_out(daemon):
    """A head that its group leaves unused is held out too. A shard outside `[val]` is not."""
    daemon.root.configure(val={"group_by": r"(\.bin)", "exclude": "2.bin"})
    daemon.reload()
    daemon.root.numbered_shard("2.bin", 2, 81, every=999)
    until(lambda: daemon.corpus()["shards"] == 3)
    assert sorted(window_starts(tokens(daemon))) == windows(0) + windows(1) + [
        (2, at) for at in range(0, 80, 8)
    ]


def test_an_id_past_int32_is_never_wrapped(daemon):
    ids = daemon.root.numbered_shard(".staged", 2, 900)
    ids[500] = 2**31
    daemon.root.land("tokenized/2.bin", ids.tobytes())
    until(lambda: daemon.corpus()["shards"] == 3)
    with pytest.raises(RejectedInputError, match=r"2\.bin holds 2147483648"):
        list(tokens(daemon))


def test_many_huge_shards_within_the_usual_limit_on_files(root, serve):
    root.configure(shards={"separator": 4, "index": False})
    root.configure(val={"sources": "0.bin", "docs_per_source": 1})
    ends = np.array([300, 301, 4, *range(400, 500)], "<u2").tobytes()
    for number in range(1500):
        with open(root / "tokenized" / f"{number}.bin", "wb") as file:
            file.write(ends)
            file.seek(1_400_000_000)
            file.write(ends)
    daemon = serve(root, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))
    assert daemon.corpus()["tokens"] > 10**12
    local, remote = (Client(root, shortcut=way).tokens(1024, 64) for way in (True, False))
    assert digests(islice(local, 60)) == digests(islice(remote, 60))
