"""Token and validation streams over files that stay as they are."""

from itertools import islice

import numpy as np
import pytest

from shardfeed import UsageError
from tests.support.batches import window_starts

pytestmark = pytest.mark.slow


def test_windows_leave_out_only_validation_and_the_remainders(served, client):
    batches = list(client.tokens(16, 1, refresh_windows=7))
    # Two documents of 50 are held out of each shard. The third has only one, and is held out whole.
    expected = [(0, at) for at in range(100, 700 - 16, 16)] + [
        (1, at) for at in range(100, 333 - 16, 16)
    ]
    assert sorted(window_starts(batches)) == expected
    for batch, (number, at) in zip(batches, window_starts(batches), strict=True):
        assert batch["tokens"].dtype == np.int32
        assert batch["tokens"].tolist() == [served.shards[number][at : at + 17].tolist()]


@pytest.mark.parametrize(("size", "world"), [(2, 3), (4, 4)])
def test_the_jobs_order_is_the_same_in_any_world(client, size, world):
    """Rounds of 7 are no multiple of a step, and a step of 16 spans three."""
    whole = window_starts(client.tokens(16, 1, refresh_windows=7))
    ranks = [
        client.tokens(16, size, refresh_windows=7, rank=r, world_size=world, run="any")
        for r in range(world)
    ]
    dealt = window_starts(batch for step in zip(*ranks, strict=True) for batch in step)
    assert dealt == whole[: len(whole) - len(whole) % (size * world)]


def test_resuming_in_another_world(client):
    whole = window_starts(client.tokens(16, 1, refresh_windows=7))
    for steps in range(1, 9):
        ranks = [
            client.tokens(16, 1, refresh_windows=7, rank=r, world_size=3, run="a") for r in range(3)
        ]
        seen = [batch for step in islice(zip(*ranks, strict=True), steps) for batch in step]
        alone = client.tokens(16, 1, refresh_windows=7)
        alone.load_state_dict(ranks[2].state_dict())
        assert window_starts([*seen, *alone]) == whole


def test_a_corpus_smaller_than_a_step_is_an_error(client):
    with pytest.raises(UsageError, match="one step takes 8"):
        next(client.tokens(seq_len=400, epochs=None))


@pytest.mark.parametrize("world", [1, 4, 40])
def test_validation_counts_every_target_once(served, client, world):
    val, sources = np.frombuffer(served.root.val, "<u4"), served.root.manifest["sources"]
    targets = {source["name"]: [] for source in sources}
    ranks = [
        client.validation(16, 3, rank=rank, world_size=world, run="v") for rank in range(world)
    ]
    for step in zip(*ranks, strict=True):
        total = sum(batch["mask"].sum() for batch in step)
        for batch in step:
            assert (batch["tokens"].shape, batch["mask"].shape, batch["mask"].dtype) == (
                (3, 17),
                (3, 16),
                bool,
            )
            assert batch.info.weight == pytest.approx(batch["mask"].sum() * world / total)
            for row, mask, source in zip(
                batch["tokens"], batch["mask"], batch["source"], strict=True
            ):
                targets[batch.info.sources[source]] += row[1:][mask].tolist()
    assert targets == {one["name"]: val[one["start"] + 1 : one["end"]].tolist() for one in sources}
