"""A run's data never changes under it, its ranks never part, and each error's remedy works."""

import shutil
from itertools import islice

import pytest

from shardfeed import (
    Client,
    NotReadyError,
    RejectedInputError,
    ShardChangedError,
    SnapshotGoneError,
    StateError,
    UnreachableError,
    UsageError,
)
from tests.support.batches import digests, indices, window_starts
from tests.support.building import mentions
from tests.support.daemon import until

pytestmark = pytest.mark.slow
SHARDS = {"shards": {"dtype": "uint32"}, "val": {"docs_per_source": 2}}


@pytest.fixture
def lagging(root):
    """The root of a replica, which the test gives older data than the first endpoint has."""
    return root


def with_shards(root, count=2):
    for number in range(count):
        root.numbered_shard(f"{number}.bin", number, 900)
    return root.configure(**SHARDS)


def serve_shards(shared):
    with_shards(shared.root)
    return shared.serve()


def windows(*numbers):
    return [(number, at) for number in numbers for at in range(100, 890, 10)]


def ranks(client, run, state=None):
    streams = [
        client.tokens(10, 1, refresh_windows=20, rank=r, world_size=2, run=run) for r in (0, 1)
    ]
    for stream in streams if state else ():
        stream.load_state_dict(state)
    return streams


def take(streams, steps=None):
    return [batch for stream in streams for batch in islice(stream, steps)]


def reload(daemon, **sections):
    daemon.root.configure(**sections)
    daemon.reload()
    daemon.settle()


def wipe(daemon):
    daemon.stop()
    shutil.rmtree(daemon.root / ".shardfeed")
    daemon.start()


@pytest.mark.parametrize("resumed", [False, True])
def test_ranks_stop_when_their_pins_are_lost_and_go_on_from_a_checkpoint(shared, run, resumed):
    daemon = serve_shards(shared)
    job = ranks(daemon.client, run)
    seen, checkpoint = take(job, 5), job[0].state_dict()
    if resumed:  # such ranks have made no pin of their own
        job = ranks(daemon.client, run, checkpoint)
    take(job, 5)
    next(job[0])
    shared.root.numbered_shard("2.bin", 2, 900)
    wipe(daemon)
    for stream in reversed(job):
        with pytest.raises(StateError, match="load the last checkpoint"):
            list(stream)
    seen += take(ranks(daemon.client, run, checkpoint))
    assert len(seen) == len(set(window_starts(seen))) == len(windows(0, 1, 2)) - 1


def test_a_rank_learns_that_another_has_pinned_its_round_anew(shared, run):
    shared.root.configure(server={"feeders": 2})
    daemon = serve_shards(shared)
    early, late = ranks(daemon.client, run)
    next(early)
    early.close()
    shared.root.numbered_shard("2.bin", 2, 900)
    wipe(daemon)
    next(late)
    with pytest.raises(StateError, match="load the last checkpoint"):
        next(early)


def test_a_lone_rank_outlives_its_pins_with_a_warning(shared, caplog, run):
    daemon = serve_shards(shared)
    stream = daemon.client.tokens(10, 1, refresh_windows=20, run=run)
    seen = take([stream], 5)
    wipe(daemon)
    assert sorted(window_starts(seen + take([stream]))) == windows(0, 1)
    assert caplog.text.count("has lost the pins") == 1


def test_a_rounds_early_end_is_decided_once_for_all_ranks(shared, run):
    root = shared.root.configure(server={"feeders": 2})
    daemon = serve_shards(shared)
    job = ranks(daemon.client, run)
    seen, checkpoint = take(job, 3), job[0].state_dict()
    (root / "tokenized/1.bin").rename(root / "aside")
    until(lambda: daemon.corpus()["shards"] == 1)
    first, second = ranks(daemon.client, f"{run}-after-the-loss", checkpoint)
    seen += take([first], 1)
    (root / "aside").rename(root / "tokenized/1.bin")
    until(lambda: daemon.corpus()["shards"] == 2)
    seen += take([second], 1)
    assert first.state_dict() == second.state_dict()
    assert sorted(window_starts(seen + take([first, second]))) == windows(0, 1)


def test_only_the_first_endpoint_ends_a_round_early(shared, serve, run, lagging):
    daemon = serve_shards(shared)
    serve(with_shards(lagging, 1))
    job = ranks(daemon.client, run)
    take(job, 3)
    daemon.stop()
    stream, _ = ranks(
        Client([shared.root, lagging], timeout=1), f"{run}-resumed", job[0].state_dict()
    )
    loaded = stream.state_dict()
    with pytest.raises(UnreachableError, match="first endpoint"):
        next(stream)
    assert stream.state_dict() == loaded


def test_a_stream_with_no_run_goes_back_to_the_first_endpoint(shared, serve, lagging):
    shared.root.calibration(seed=1)
    lagging.calibration(seed=0)
    daemon, replica = shared.serve(), serve(lagging)
    stream = Client([shared.root, lagging]).calibration("v6", 10**6, epochs=None)
    daemon.stop()
    assert next(stream).info.snapshot == replica.snapshot()
    stream.skip_to_epoch(1)
    daemon.launch().status()
    assert next(stream).info.snapshot == daemon.snapshot()


def test_a_restart_of_the_first_endpoint_sends_no_stream_to_a_replica(shared, serve, lagging):
    shared.root.calibration(seed=1)
    lagging.calibration(seed=0)
    daemon, _ = shared.serve(), serve(lagging)
    stream = Client([shared.root, lagging]).calibration("v6", 10**6, epochs=None)
    next(stream)
    daemon.kill()
    daemon.start()
    stream.skip_to_epoch(1)
    assert next(stream).info.snapshot == daemon.snapshot()


def test_a_shard_renamed_within_a_round_is_followed_after_the_remedy(shared, run):
    root = shared.root
    daemon = serve_shards(shared)
    stream = daemon.client.tokens(10, 1, refresh_windows=20, run=run)
    seen = take([stream], 25)
    stream.close()
    (root / "tokenized/1.bin").rename(root / "tokenized/moved.bin")
    with pytest.raises(ShardChangedError, match="another run"):
        next(stream)
    until(lambda: "moved.bin" in str(root.manifest) and daemon.corpus()["shards"] == 2)
    resumed = daemon.client.tokens(10, 1, refresh_windows=20, run=f"{run}-another")
    resumed.load_state_dict(stream.state_dict())
    assert sorted(window_starts(seen + take([resumed]))) == windows(0, 1)


@pytest.mark.parametrize("wrong", [{"separator": 5}, {"dtype": "uint16"}, {"dir": "typo"}])
def test_wrong_shard_settings_leave_the_corpus_in_service(shared, wrong, run):
    root = shared.root
    daemon = serve_shards(shared)
    stream = Client(root, shortcut=False).tokens(10, 1, refresh_windows=20, run=run)
    seen, corpus, val = take([stream], 5), daemon.corpus(), root.val
    reload(daemon, shards=wrong)
    assert f"shards.{next(iter(wrong))}" in daemon.problems()
    daemon.stop()
    assert (daemon.start().corpus(), root.val) == (corpus, val)
    assert sorted(window_starts(seen + take([stream]))) == windows(0, 1)


def test_a_running_stream_follows_its_shards_to_another_folder(shared):
    root = shared.root
    daemon = serve_shards(shared)
    stream = Client(root, shortcut=False).tokens(10, 1, prefetch=1)
    seen, feeders = take([stream], 5), daemon.workers("feeder")
    shutil.copytree(root / "tokenized", root / "moved")
    reload(daemon, shards={"dir": "moved"})
    until(lambda: not set(feeders) & set(daemon.workers("feeder")))
    shutil.rmtree(root / "tokenized")
    assert sorted(window_starts(seen + take([stream]))) == windows(0, 1)


def test_a_request_that_fails_pins_nothing(shared, run):
    root = shared.root
    with_shards(root, 1).calibration("narrow", width=4)
    root.calibration("wide", width=8)
    daemon = shared.serve()
    pins = root.pin_files()
    too_large = daemon.client.tokens(10, 50, rank=0, world_size=2, run=run)
    unequal = daemon.client.calibration(["narrow", "wide"], run=run)
    for stream, remedy in ((too_large, "Add shards"), (unequal, "lower calibration.dim")):
        with pytest.raises(UsageError, match=remedy):
            next(stream)
    assert root.pin_files() == pins
    root.numbered_shard("1.bin", 1, 900)
    reload(daemon, calibration={"dim": 4})
    until(lambda: daemon.corpus()["shards"] == 2)
    assert (len(next(too_large)["tokens"]), next(unequal)["embedding"].shape[1]) == (50, 4)


@pytest.mark.parametrize("change", [{"dim": 4}, {"doc_prefix": [9]}, {"eos": 3}, {"pad": 3}])
def test_a_calibration_stream_keeps_its_shape(shared, caplog, change, run):
    shared.root.calibration()
    daemon = shared.serve()

    def epochs(**more):
        return daemon.client.calibration("v6", 2000, epochs=2, **more)

    expected, stream = digests(epochs()), epochs()
    seen = []
    while stream.epoch == 0:
        seen += digests([next(stream)])
    (resumed := epochs(run=f"{run}-resumed")).load_state_dict(stream.state_dict())
    reload(daemon, calibration=change)
    for kept in (stream, resumed):
        caplog.clear()
        assert seen + digests(kept) == expected
        assert mentions(caplog.text, f"calibration.{next(iter(change))}", "skip_to_epoch")
    (taking := epochs(run=f"{run}-taking")).skip_to_epoch(1)
    assert next(taking).info[:3] == (1, 0, daemon.snapshot())


def test_a_first_epoch_names_the_set_that_cannot_agree(shared, run):
    root = shared.root
    root.calibration("good")
    root.calibration("stuck")
    daemon = shared.serve()
    root.land("stuck_tokenize.txt", b"word\n")
    reload(daemon, calibration={"doc_prefix": [9], "partial_wait_seconds": 0})
    stream = daemon.client.calibration(["good", "stuck"], run=run)
    with pytest.raises(RejectedInputError, match=r"'stuck'.*'word'"):
        next(stream)
    root.calibration("stuck")
    assert {row[0] for batch in stream for row in batch["tokenized"].tolist()} == {2, 9}


def test_the_remedies_for_a_snapshot_that_is_gone(shared, run):
    root = shared.root
    root.calibration(seed=1)
    daemon = shared.serve()
    stream = daemon.client.calibration("v6", 2000, epochs=2, run=run)
    next(stream)
    within = stream.state_dict()
    while stream.epoch == 0:
        next(stream)
    between, old = stream.state_dict(), next(stream).info.snapshot
    daemon.stop()
    (root / ".shardfeed/store/calibration" / old).unlink()
    root.calibration(seed=2)
    daemon.start()

    def reopened(name, state=None):
        stream = daemon.client.calibration("v6", 2000, epochs=2, run=name)
        if state:
            stream.load_state_dict(state)
        return stream

    with pytest.raises(SnapshotGoneError, match="load the stream's state under a new run"):
        next(reopened(run, between))
    assert indices(reopened(f"{run}-new", between)) == list(range(200))
    with pytest.raises(SnapshotGoneError, match=r"skip_to_epoch\(0\) in place of loading"):
        next(reopened(run, within))
    assert len(indices(reopened(f"{run}-newer"))) == 400
    root.calibration(seed=1)
    assert next(reopened(run, within)).info.snapshot == old


@pytest.mark.parametrize("gone", ["kept", "dropped"])
def test_the_remedy_if_a_snapshot_is_gone_and_the_sets_change_in_mid_epoch(shared, gone):
    root = shared.root
    for seed, name in enumerate(["kept", "dropped"]):
        root.calibration(name, seed=seed)
    daemon = shared.serve()
    stream = daemon.client.calibration(["kept", "dropped"], 2000)
    next(stream)
    state, old = stream.state_dict(), daemon.snapshot(gone)
    daemon.stop()
    (root / ".shardfeed/store/calibration" / old).unlink()
    root.calibration(gone, seed=2)
    daemon.start()

    resumed, again = (daemon.client.calibration("kept", 2000) for _ in range(2))
    resumed.load_state_dict(state, allow=["mix"])
    with pytest.raises(SnapshotGoneError, match=r"skip_to_epoch\(0\) in place of loading"):
        next(resumed)
    again.skip_to_epoch(0)
    assert indices(again) == list(range(200))


def test_a_reload_that_holds_everything_out_can_be_taken_back(shared, run):
    daemon = serve_shards(shared)
    stream = Client(shared.root, timeout=1).tokens(10, 1, refresh_windows=20, run=run)
    seen = take([stream], 20)
    reload(daemon, val={"docs_per_source": 1000})
    with pytest.raises(NotReadyError, match="nothing to train on"):
        next(stream)
    reload(daemon, val={"docs_per_source": 2})
    assert sorted(window_starts(seen + take([stream]))) == windows(0, 1)


def test_a_later_validation_pass_notices_that_the_runs_version_was_lost(shared, run):
    daemon = serve_shards(shared)

    def version():
        return next(daemon.client.validation(10, rank=0, world_size=2, run=run)).info.snapshot

    first = version()
    shared.root.numbered_shard("2.bin", 2, 900)
    wipe(daemon)
    with pytest.raises(StateError, match="lost the pins"):
        version()
    assert version() == shared.root.manifest["version"] != first
