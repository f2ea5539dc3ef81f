"""Resuming under other settings."""

import json
from collections import Counter
from itertools import islice

import pytest

from shardfeed import Client, StateError, UsageError
from tests.support.batches import digests, indices, window_starts
from tests.support.daemon import until

pytestmark = pytest.mark.slow


def resumed(stream, earlier, *allow):
    stream.load_state_dict(json.loads(json.dumps(earlier.state_dict())), allow=allow)
    return stream


@pytest.mark.parametrize("mix", [None, {"0.bin": 1, "1.bin": 1}])
def test_half_the_ranks_keep_the_global_batch_and_the_order(client, mix):
    def ranks(batch_size, world_size):
        options = {"refresh_windows": 20, "mix": mix, "run": "halved", "world_size": world_size}
        return [client.tokens(8, batch_size, rank=rank, **options) for rank in range(world_size)]

    def rows(streams, steps=None):
        return window_starts(
            one for step in islice(zip(*streams, strict=True), steps) for one in step
        )

    before = ranks(2, 4)
    first = rows(before, 3)
    after = [resumed(rank, before[0], "batch_size") for rank in ranks(4, 2)]
    assert first + rows(after) == rows(ranks(2, 4))


def test_a_validation_pass_goes_on_with_another_batch_size(client):
    def targets(batches):
        return [id_ for one in batches for id_ in one["tokens"][:, 1:][one["mask"]].tolist()]

    first = client.validation(8, 3)
    begun = targets(islice(first, 2))
    assert begun + targets(resumed(client.validation(8, 5), first, "batch_size")) == targets(
        client.validation(8, 3)
    )


def test_calibration_goes_on_with_another_budget_and_other_sets(client):
    def open_with(sets, budget):
        return client.calibration(sets, budget, sort_window=60, dim=12, run="changed", epochs=2)

    stream, seen = open_with("v6", 200), Counter()
    for sets, budget in [("v6", 90), (["wide", "v6"], 90), ({"v6": 1, "wide": 9}, 300), ("v6", 50)]:
        seen.update(row for batch in islice(stream, 3) for row in stream.origins(batch))
        stream = resumed(open_with(sets, budget), stream, "batch_tokens", "mix")
        stream = resumed(open_with(sets, budget), stream)
    while stream.epoch == 0:
        seen.update(stream.origins(next(stream)))
    assert set(seen.values()) == {1}
    assert sorted(row for name, row in seen if name == "v6") == list(range(150))
    assert indices(stream) == list(range(150))
    assert stream.progress() == {"v6": {"samples": 300, "passes": 2.0}}


def test_an_epoch_that_has_nothing_left_under_its_new_weights_ends(client):
    first = client.calibration({"v6": 1, "v7": 1}, 200, sort_window=30, epochs=2)
    first.skip(15)
    rest = list(
        resumed(client.calibration({"v6": 0, "v7": 1}, 200, sort_window=30, epochs=2), first, "mix")
    )
    assert ({batch.info.epoch for batch in rest}, indices(rest)) == ({1}, [150, 151, 152])


def test_a_change_has_new_pins_that_its_replay_follows_and_the_epochs_sets_stay(root, serve):
    root.configure(shards={"dtype": "uint32"}, val={"sources": []})
    root.numbered_shard("a.bin", 0, 8 * 60 + 1)
    root.calibration("v6"), root.calibration("v7")
    daemon = serve(root)
    sets = daemon.client.calibration("v6", 200, run="job")
    old_v6 = next(sets).info.snapshot

    def tokens(batch_size):
        return daemon.client.tokens(8, batch_size, refresh_windows=8, run="job")

    first = tokens(2)
    first.skip(3)
    for earlier in (tokens(2), tokens(4)):
        list(earlier)
    root.numbered_shard("b.bin", 1, 8 * 20 + 1)
    root.calibration("v6", seed=5)
    until(lambda: daemon.corpus()["shards"] == 2 and daemon.snapshot() != old_v6)
    there = resumed(tokens(4), first, "batch_size")
    back = list(resumed(tokens(2), there, "batch_size"))
    assert len(set(window_starts(back))) == 80 - 6
    root.numbered_shard("c.bin", 2, 8 * 20 + 1)
    until(lambda: daemon.corpus()["shards"] == 3)
    assert digests(resumed(tokens(2), there, "batch_size")) == digests(back)

    both = resumed(daemon.client.calibration(["v7", "v6"], 200, run="job"), sets, "mix")
    assert next(both).info.snapshot == f"{daemon.snapshot('v7')}+{old_v6}"
    newest = f"{daemon.snapshot('v7')}+{daemon.snapshot()}"
    with pytest.raises(UsageError, match=rf'Pass snapshot=".*{old_v6}", or none'):
        next(resumed(daemon.client.calibration(["v7", "v6"], 200, snapshot=newest), sets, "mix"))


def test_a_set_that_leaves_and_comes_back_keeps_its_version_and_its_place(root, serve):
    root.calibration("v6"), root.calibration("v7")
    daemon = serve(root)
    stream, seen, version = daemon.client.calibration(["v6", "v7"], 300), [], daemon.snapshot()
    for sets, steps in ((["v7"], 9), (["v6", "v7"], 1)):
        seen += [row for batch in islice(stream, steps) for row in stream.origins(batch)]
        root.calibration("v6", samples=210)
        until(lambda: daemon.snapshot() != version)
        stream = resumed(daemon.client.calibration(sets, 300), stream, "mix")
    seen += [row for batch in stream for row in stream.origins(batch)]
    assert sorted(seen) == [(name, row) for name in ("v6", "v7") for row in range(200)]


def test_a_batch_from_before_a_change_keeps_its_state_and_origins(served):
    client = Client(served.root)
    stream, other = client.tokens(8, 2), client.tokens(8, 3)
    batch = next(stream)
    state, origins = stream.state_dict(), stream.origins(batch)
    next(other)
    resumed(stream, other, "batch_size")
    assert (stream.state_dict(after=batch), stream.origins(batch)) == (state, origins)
    stream.start_again()
    assert stream.state_dict() == client.tokens(8, 2).state_dict()


def test_only_what_is_allowed_may_differ(served):
    client = Client(served.root)
    state = client.tokens(8, 2).state_dict()
    with pytest.raises(
        StateError, match=r'mix is None in the state.*allow=\["batch_size", "mix"\]'
    ):
        client.tokens(8, 4, mix={"*": 1}).load_state_dict(state, allow="batch_size")
    with pytest.raises(StateError, match=r"seq_len is 8 in the state.*start without the state"):
        client.tokens(9, 4).load_state_dict(state, allow=["batch_size", "mix"])
    with pytest.raises(
        UsageError, match=r"allow is 'seed'\. Give one of 'batch_size', 'batch_tokens'"
    ):
        client.tokens(8, 2).load_state_dict(state, allow=["seed"])
