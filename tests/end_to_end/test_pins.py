"""Ranks agree on when new data joins, and what they read is kept."""

from itertools import islice

import pytest

from shardfeed import Client, SnapshotGoneError
from tests.support.batches import digests
from tests.support.building import build
from tests.support.daemon import until
from tests.support.root import documents

pytestmark = pytest.mark.slow


def replace_set(daemon, seed):
    before = daemon.snapshot()
    daemon.root.calibration(seed=seed)
    until(lambda: daemon.snapshot() != before)
    return daemon.snapshot()


def snapshots(batches):
    return sorted({(batch.info.epoch, batch.info.snapshot) for batch in batches})


def test_an_epoch_reads_one_snapshot_and_the_next_takes_the_newest(shared, run):
    shared.root.calibration()
    daemon = shared.serve()
    old = daemon.snapshot()
    streams = [
        Client(shared.endpoint).calibration("v6", 2000, epochs=2, run=run),
        daemon.client.calibration("v6", 2000, epochs=2),
        daemon.client.calibration("v6", 2000, epochs=2, snapshot=old),
    ]
    for stream in streams:
        next(stream)
    while streams[0].epoch == 0:
        next(streams[0])
    assert streams[0].state_dict()["cursor"]["snapshot"] is None
    new = replace_set(daemon, 1)
    assert list(map(snapshots, streams)) == [[(1, new)], [(0, old), (1, new)], [(0, old), (1, old)]]


def test_a_pin_outlives_the_daemon_and_its_catalog(shared, run):
    shared.root.calibration()
    daemon = shared.serve()

    def rank(number, **changes):
        return daemon.client.calibration(
            "v6", 2000, rank=number, world_size=2, **{"run": run, **changes}
        )

    leader = rank(0)
    old = next(leader).info.snapshot
    new = replace_set(daemon, 1)
    daemon.kill()
    (shared.root / ".shardfeed" / "catalog.sqlite").write_bytes(b"junk" * 2000)
    daemon.start()
    assert snapshots(rank(1, epochs=2)) == [(0, old), (1, new)]
    assert snapshots(rank(1, run=f"{run}-other")) == snapshots(rank(1, seed=1)) == [(0, new)]
    overriding = rank(1, run=f"{run}-other")
    overriding.load_state_dict(leader.state_dict())
    assert snapshots(overriding) == [(0, old)]


def test_a_run_keeps_its_yardstick(shared, run):
    shared.root.shard("a.bin", documents(1))
    daemon = shared.serve()
    first = next(daemon.client.validation(8, run=run)).info.snapshot
    shared.root.shard("b.bin", documents(2))
    until(lambda: next(daemon.client.validation(8)).info.snapshot != first)
    assert next(daemon.client.validation(16, run=run)).info.snapshot == first
    assert next(daemon.client.validation(8, version=first)).info.sources == ("a.bin",)


def test_retention_spares_only_what_is_in_use(root, serve):
    root.configure(server={"retention_days": 0}).calibration()
    daemon = serve(root)
    expected = digests(daemon.client.calibration("v6", 500))
    reading = daemon.client.calibration("v6", 500)
    held = next(reading).info.snapshot
    unused = replace_set(daemon, 1)
    abandoned = daemon.client.calibration("v6", 500, run="abandoned")
    next(abandoned)
    abandoned.close()
    current = replace_set(daemon, 2)
    until(lambda: {path.name for path in root.stored("calibration")} == {held, current})
    assert digests(islice(reading, 999)) == expected[1:]
    for stream in (abandoned, daemon.client.calibration("v6", 500, run="abandoned")):
        with pytest.raises(SnapshotGoneError, match=unused):
            next(stream)


def test_without_retention_a_set_still_outlasts_its_replacement(root, serve):
    root.configure(server={"retention_days": 0}).calibration()
    daemon = serve(root)
    old = daemon.snapshot()
    for path in root.path.glob("*v6*"):
        path.unlink()
    until(lambda: [len(one["waiting_for"]) for one in daemon.status()["sets"]] == [3])
    assert snapshots(daemon.client.calibration("v6")) == [(0, old)]


def test_old_versions_of_val_expire_with_their_own_pieces(root):
    root.shard("a.bin", documents(1))
    for seed in (2, 3):
        root.shard("b.bin", documents(seed))
        build(root)
    assert (len(root.stored("val")), len(root.stored("piece"))) == (2, 3)
    build(root.configure(server={"retention_days": 0}))
    assert [len(root.stored(kind)) for kind in ("val", "piece", "corpus")] == [1, 2, 1]
