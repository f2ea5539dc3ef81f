"""A new stream begins on the root as it is at that moment, and its trainer hears what is wrong."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from shardfeed import Client, NotReadyError, RejectedInputError, StateError
from shardfeed.daemon.feeder.lane import THREADS
from tests.support.batches import window_starts
from tests.support.building import build, mentions
from tests.support.daemon import until

pytestmark = pytest.mark.slow


def stocked(root):
    root.configure(shards={"dtype": "uint32", "separator": 4}, val={"docs_per_source": 2})
    root.numbered_shard("web.bin", 0, 900)
    return root


@pytest.fixture
def root(root):
    return stocked(root)


@pytest.fixture
def shared(shared):
    stocked(shared.root)
    return shared


def shards_in(batches):
    return {number for number, _ in window_starts(batches)}


def test_what_has_just_landed_is_in_the_first_batch(shared):
    root = shared.root
    root.configure(watch={"settle_seconds": 1, "rescan_seconds": 600}).calibration(samples=10)
    client = shared.serve().client
    root.numbered_shard("code.bin", 1, 900)
    assert shards_in(client.tokens(10, 1)) == {0, 1}
    root.numbered_shard("math.bin", 2, 900)
    assert next(client.validation(10)).info.sources == ("code.bin", "math.bin", "web.bin")
    root.calibration(samples=30)
    assert client.calibration("v6", 1).steps_left() == 30


def test_a_long_wait_for_files_ends_and_holds_up_no_stream_that_is_under_way(root, serve):
    daemon = serve(root)
    next(running := Client(root, shortcut=False).tokens(10, 1, refresh_windows=1, epochs=None))
    root.configure(watch={"settle_seconds": 12})
    daemon.reload()
    root.numbered_shard("code.bin", 1, 900)
    ranks = [
        Client(root).tokens(1, 1, rank=r, world_size=THREADS + 1, run="job")
        for r in range(THREADS + 1)
    ]
    with ThreadPoolExecutor(len(ranks)) as pool:
        firsts = [pool.submit(next, rank) for rank in ranks]
        until(lambda: len(daemon.status()["subscribers"]) > len(ranks))
        assert shards_in(islice(running, 3)) == {0}
        assert not any(first.done() for first in firsts)
    assert shards_in(first.result() for first in firsts) == {0, 1}


def test_a_snapshot_with_a_validation_name_needs_val_reserved_too(shared):
    shared.root.numbered_shard("val.bin", 1, 900)
    daemon = shared.serve()
    with pytest.raises(RejectedInputError, match=r"val\.bin may be meant for validation"):
        next(daemon.client.tokens(10, 1, snapshot=daemon.corpus()["snapshot"]))


def test_a_file_that_keeps_changing_is_not_waited_for(shared):
    root = shared.root
    root.configure(watch={"settle_seconds": 2})
    client, done = shared.serve().client, threading.Event()

    def copy_slowly():
        with open(root / "tokenized/code.bin", "wb", buffering=0) as file:
            while file.write(b"\7") and not done.wait(0.01):
                pass

    (writer := threading.Thread(target=copy_slowly)).start()
    try:
        until((root / "tokenized/code.bin").exists)
        assert shards_in(client.tokens(10, 1)) == {0}
    finally:
        done.set()
        writer.join()


def test_an_autostarted_daemon_follows_its_files_and_its_configuration(root, autostarts, caplog):
    root.calibration(samples=10)
    root.numbered_shard("bench.bin", 1, 900)
    build(root)
    root.calibration(samples=30)
    client = Client(root, autostart=True)
    assert sum(len(batch["idx"]) for batch in client.calibration("v6")) == 30
    root.configure(val={"reserved": "bench.bin"})
    assert shards_in(client.tokens(10, 1)) == {0}
    next(running := client.tokens(10, 1, refresh_windows=5, run="job"))
    root.land("shardfeed.toml", b"[val]\nreservd = []\n")
    with pytest.raises(RejectedInputError, match=r"val\.reservd"):
        next(client.tokens(10, 1))
    assert len(list(islice(running, 20))) == 20
    assert next(client.tokens(10, 1, refresh_windows=5, run="job")).info.step == 0
    assert list(client.validation(10))
    assert mentions(caplog.text, "val.reservd", "old configuration stays")
    root.configure(val={"reserved": []})
    assert shards_in(client.tokens(10, 1)) == {0, 1}


def test_a_snapshot_with_a_reserved_shard_can_be_replayed_and_not_trained_on(shared, run):
    shared.root.numbered_shard("bench.bin", 1, 900)
    daemon = shared.serve()
    job = daemon.client.tokens(10, 1, run=run)
    start, snapshot = job.state_dict(), next(job).info.snapshot
    shared.root.configure(val={"reserved": "bench.bin"})
    daemon.reload()
    (skipping := daemon.client.tokens(10, 1, snapshot=snapshot, epochs=2)).skip_to_epoch(1)
    (loading := daemon.client.tokens(10, 1, run=run)).load_state_dict(start)
    for stream in (daemon.client.tokens(10, 1, snapshot=snapshot), skipping, loading):
        with pytest.raises(RejectedInputError, match=r"bench\.bin"):
            next(stream)
    assert shards_in(islice(daemon.client.replay(start), 50)) == {0, 1}


def test_a_stage_whose_source_is_late_goes_on_when_it_lands(shared, caplog, run):
    shared.serve()
    stages = [(0, {"web*": 1}), (50, {"web*": 1, "math*": 1})]
    stream = Client(shared.root, timeout=3).tokens(10, 1, mix=stages, run=run)
    next(stream)
    assert mentions(caplog.text, "later stage", "'math*'")
    with pytest.raises(NotReadyError, match="never had a shard"):
        list(stream)
    shared.root.numbered_shard("math.bin", 1, 900)
    assert shards_in(islice(stream, 4)) == {0, 1}


def test_a_token_stream_keeps_its_runs_validation_version(root, serve):
    daemon = serve(root.configure(server={"retention_days": 0}))
    stream = daemon.client.tokens(10, 1, run="job")
    next(stream)
    versions = [root.manifest["version"]]
    for number in (1, 2):
        root.numbered_shard(f"{number}.bin", number, 900)
        versions.append(next(daemon.client.validation(10)).info.snapshot)
    until(lambda: versions[1] not in {path.name for path in root.stored("val")})
    assert next(daemon.client.validation(10, run="job")).info.snapshot == versions[0]


def test_validation_is_warned_of_a_source_that_it_lacks(shared, caplog):
    shared.root.land("tokenized/books.bin", bytes(range(1, 200)))
    next(shared.serve().client.validation(10))
    assert mentions(caplog.text, "books.bin", "cut short")


@pytest.mark.parametrize(
    ("kind", "shortcut"), [("tokens", True), ("tokens", False), ("validation", True)]
)
def test_ranks_that_part_in_their_last_segment_raise(shared, kind, shortcut, run):
    root = shared.root
    daemon = shared.serve()

    def rank(number):
        opening = getattr(Client(root, shortcut=shortcut), kind)
        return opening(10, 1, rank=number, world_size=2, run=run, prefetch=128)

    early = rank(0)
    next(early)
    next(early)
    daemon.stop()
    shutil.rmtree(root / ".shardfeed/pins")
    root.numbered_shard("code.bin", 1, 900)
    daemon.start()
    next(rank(1))
    with pytest.raises(StateError, match="load the last checkpoint"):
        list(early)


def test_ranks_that_part_raise_long_before_an_endless_streams_round_is_over(shared, run):
    root = shared.root
    root.numbered_shard("web.bin", 0, 99_000)
    daemon = shared.serve()
    early, late = (
        Client(root).tokens(1, 1, epochs=None, rank=r, world_size=2, run=run) for r in (0, 1)
    )
    next(early)
    daemon.stop()
    shutil.rmtree(root / ".shardfeed/pins")
    root.numbered_shard("code.bin", 1, 900)
    daemon.start()
    next(early)
    next(late)
    with pytest.raises(StateError, match="load the last checkpoint"):
        until(lambda: next(early) is None)
