"""`skip`, `steps_left`, `origins`, `progress` and `replay`, on every kind of stream."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

from shardfeed import Client, UsageError
from tests.support.batches import digests
from tests.support.daemon import until

pytestmark = pytest.mark.slow

STREAMS = {
    "tokens": ("tokens", 8, 2, {"refresh_windows": 13}),
    "mixture": ("tokens", 8, 2, {"refresh_windows": 13, "mix": {"0.bin": 1, "*": 2}}),
    "calibration": ("calibration", ["v7", "v6"], 200, {"sort_window": 40}),
    "weights": ("calibration", {"v7": 1, "v6": 4}, 200, {"sort_window": 40, "holdout": 0.01}),
    "validation": ("validation", 8, 2, {}),
}


@pytest.fixture(params=STREAMS)
def open_stream(request, served):
    kind, *arguments, options = STREAMS[request.param]
    if kind != "validation":
        options = {**options, "epochs": 2}
    with Client(served.root) as client:
        yield lambda rank=1: getattr(client, kind)(
            *arguments, rank=rank, world_size=3, run="looked-at", **options
        )


def test_a_skip_ends_where_reading_would(open_stream):
    read = open_stream()
    states, batches = [read.state_dict()], []
    for batch in read:
        batches.append(batch)
        states.append(read.state_dict())
    for steps in {0, 1, 2, len(batches) // 2, len(batches) - 2, len(batches) - 1, 10**9}:
        stream = open_stream()
        next(stream)
        stream.skip(steps)
        assert stream.state_dict() == states[min(1 + steps, len(batches))]
        if rest := batches[1 + steps :]:
            assert digests(stream) == digests(rest)
        else:
            assert stream.has_ended


def test_steps_left_counts_to_each_epochs_end(open_stream):
    stream, told, epochs = open_stream(), [], []
    while not stream.has_ended:
        told.append(stream.steps_left())
        epochs.append(next(stream).info.epoch)
    expected = [epochs[at:].count(epoch) for at, epoch in enumerate(epochs)]
    is_estimate = getattr(stream.settings, "mix", None) is not None
    assert told == pytest.approx(expected, abs=int(is_estimate))
    assert stream.steps_left() == 0


def test_origins_lead_to_each_rows_data_however_far_the_stream_has_read(open_stream, served):
    stream = open_stream()
    for batch in list(stream):
        origins = stream.origins(batch)
        if "idx" in batch:
            assert origins == [("v7", i) if i < 3 else ("v6", i - 3) for i in batch["idx"].tolist()]
            continue
        for row, (name, offset) in zip(batch["tokens"], origins, strict=True):
            np.testing.assert_array_equal(row[:2], served.shards[int(name[0])][offset : offset + 2])
    with pytest.raises(UsageError, match="origins takes a batch as this stream"):
        open_stream().origins(batch)


def test_progress_counts_the_whole_job_also_after_a_resume(open_stream):
    ranks, counts = [open_stream(rank) for rank in range(3)], Counter()
    assert not any(value for source in ranks[0].progress().values() for value in source.values())
    for step in zip(*ranks, strict=True):
        for batch in step:
            if "idx" in batch:
                counts.update("v7" if i < 3 else "v6" for i in batch["idx"] if batch.info.weight)
            elif "source" in batch:
                is_real = batch["mask"].any(axis=1) if "mask" in batch else slice(None)
                counts.update(batch.info.sources[at] for at in batch["source"][is_real].repeat(8))
            else:
                counts["*"] += 16
        resumed = open_stream()
        resumed.load_state_dict(ranks[2].state_dict())
        progress = resumed.progress()
        assert progress == ranks[0].progress()
        assert (
            Counter({k: v.get("tokens", v.get("samples")) for k, v in progress.items()}) == counts
        )
    slowest = min(source["passes"] for source in progress.values())
    assert slowest == pytest.approx(ranks[0].options.epochs, abs=0.1)


@pytest.mark.parametrize(
    ("kind", "unit", "options"),
    [
        ("tokens", "tokens", {"seq_len": 8, "batch_size": 2}),
        ("tokens", "tokens", {"seq_len": 8, "batch_size": 2, "mix": {"0*": 3, "*": 1}}),
        ("calibration", "samples", {"sets": ["v6", "v7"], "batch_tokens": 200}),
        ("calibration", "samples", {"sets": {"v6": 3, "v7": 1}, "batch_tokens": 200}),
    ],
)
def test_progress_leaves_out_what_skip_to_epoch_gave_up(client, kind, unit, options):
    stream, total = getattr(client, kind)(**options, epochs=None), 0
    for epoch in (1, 4, 5):
        total += sum(len(one["idx"]) if "idx" in one else 16 for one in islice(stream, 3))
        stream.skip_to_epoch(epoch)
        assert sum(source[unit] for source in stream.progress().values()) == total


@pytest.mark.parametrize("steps", [-1, 1.5])
def test_a_skip_takes_a_count(served, steps):
    with pytest.raises(UsageError, match="steps"):
        Client(served.root).tokens().skip(steps)


def test_looking_makes_no_pin_and_a_replay_follows_those_that_there_are(root, serve):
    root.configure(shards={"dtype": "uint32"}, val={"sources": []})
    root.numbered_shard("a.bin", 0, 8 * 40 + 1)
    daemon = serve(root)
    stream = daemon.client.tokens(8, 2, refresh_windows=8, run="job", documents=True)
    start = stream.state_dict()
    assert (stream.steps_left(), stream.progress()["*"]["tokens"]) == (20, 0)
    assert len(list(islice(daemon.client.replay(start), 9))) == 9
    assert not root.pin_files()

    trained = digests(islice(stream, 6))
    root.numbered_shard("b.bin", 1, 8 * 10 + 1)
    until(lambda: daemon.corpus()["shards"] == 2)
    assert stream.steps_left() == 19
    replayed = digests(islice(daemon.client.replay(start), 25))
    assert replayed == trained + digests(stream)
