"""Calibration streams, through a daemon."""

from itertools import islice

import pytest

from shardfeed import Client, UsageError
from tests.support.batches import assert_rows, digests, indices
from tests.support.daemon import until

pytestmark = pytest.mark.slow


def test_two_sets_in_the_order_given(served, client):
    batches = list(client.calibration(["v7", "v6"], 400))
    assert indices(batches) == list(range(153))
    assert [batch.info.step for batch in batches] == list(range(len(batches)))
    for batch in batches:
        dtypes = {name: array.dtype.name for name, array in batch.items()}
        assert dtypes == {
            "tokenized": "int32",
            "embedding": "float32",
            "eos_pos": "int64",
            "idx": "int32",
            "is_query": "bool",
        }
        assert batch["tokenized"].size <= 400
        assert_rows(batch, served.sets["v7"])
        assert_rows(batch, served.sets["v6"], first_idx=3)


def test_epochs_and_seeds_differ(served):
    client = Client(served.root)
    orders = {}
    for seed in (0, 1):
        for batch in client.calibration("v6", 400, seed=seed, epochs=2):
            orders.setdefault((seed, batch.info.epoch), []).extend(batch["idx"].tolist())
    assert len(set(map(tuple, orders.values()))) == 4
    assert all(sorted(order) == list(range(150)) for order in orders.values())


def test_resuming_in_another_world(client):
    def ranks(world):
        return [
            client.calibration("v6", 300, rank=r, world_size=world, run="w") for r in range(world)
        ]

    first, second = ranks(2), ranks(5)
    seen = [batch for stream in first for batch in islice(stream, 3)]
    for stream in second:
        stream.load_state_dict(first[1].state_dict())
    assert indices(seen + [batch for stream in second for batch in stream]) == list(range(150))


def test_more_ranks_than_samples(served, client):
    step = [
        batch
        for rank in range(5)
        for batch in client.calibration("v7", rank=rank, world_size=5, run="few")
    ]
    assert [batch.info.weight for batch in step] == pytest.approx([5 / 3] * 3 + [0, 0])
    assert indices(step) == [0, 1, 2]
    for batch in step:
        assert_rows(batch, served.sets["v7"])


def test_sets_of_different_widths_cannot_share_a_stream(client):
    with pytest.raises(UsageError, match="'v6' is 12 wide, 'wide' is 640 wide"):
        next(client.calibration(["v6", "wide"]))


def test_another_sets_snapshot_is_refused(served, client):
    with pytest.raises(UsageError, match="v7"):
        next(client.calibration("v6", snapshot=served.daemon.snapshot("v7")))


def test_status_shows_the_trainer(served, client):
    stream = client.calibration("v6", 300, rank=1, world_size=2, run="watched")
    snapshot = next(stream).info.snapshot

    def rows():
        return [row for row in client.status()["subscribers"] if row["run"] == "watched"]

    (row,) = until(lambda: [row for row in rows() if row["step"] == 1])
    assert (row["kind"], row["rank"], row["world_size"], row["snapshot"]) == (
        "calibration",
        1,
        2,
        snapshot,
    )
    stream.close()
    until(lambda: not rows())


def test_the_default_target(served, monkeypatch):
    monkeypatch.setenv("SHARDFEED_ENDPOINT", served.tcp)
    assert digests(Client().calibration("v7")) == digests(Client(served.root).calibration("v7"))
