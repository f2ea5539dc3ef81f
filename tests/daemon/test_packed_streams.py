"""Streams of whole documents on real files, while the ranks, the mix and the shards change."""

from collections import Counter
from itertools import chain, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.protocol.streams.validation.settings import ValidationSettings
from tests.support import shards
from tests.support.in_process import Jobs
from tests.support.root import SEP, Root, flat
from tests.support.streaming import (
    LocalJob,
    column,
    ids_in,
    numbered,
    targets_in,
    targets_of,
    tokens,
)

DOCS = numbered(1000, [3, 9, 4, 20, 2, 7, 8, 5] * 5)
MIXES = [None, {"a*": 3, "b*": 1}, {"b*": 1, "*": 2}]


@pytest.fixture
def jobs(root, start_jobs):
    root.configure(shards={"separator": SEP}, val={"docs_per_source": 2})
    return start_jobs(ShardsJob)


def documents_in(steps):
    """Return the inputs of all rows, divided where `position_ids` are 0."""
    inputs, positions = (
        column(steps, "tokens")[:, :-1].ravel(),
        column(steps, "position_ids").ravel(),
    )
    return [part.tolist() for part in np.split(inputs, np.flatnonzero(positions == 0)[1:])]


def land(root, name, docs, is_trained):
    """Land a shard, or append to it what it lacks of `docs`."""
    ids = np.array(flat(docs), "<u2")
    if (path := root / "tokenized" / name).exists():
        with open(path, "ab") as file:
            file.write(ids.tobytes()[path.stat().st_size :])
    else:
        root.land(f"tokenized/{name}", ids.tobytes())
    if not is_trained(ids).all():
        root.land(f"tokenized/{name}.loss", is_trained(ids).tobytes())


lengths = st.lists(st.integers(1, 40), min_size=4, max_size=12)
changes = st.tuples(
    st.sampled_from(["a0.bin", "a1.bin", "b0.bin", "b1.bin"]),
    lengths,
    st.booleans(),
    st.sampled_from(MIXES),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 4),
)


@pytest.mark.slow
@examples(max_examples=40)
@given(st.booleans(), st.integers(6, 24), st.integers(3, 12), st.lists(changes, max_size=5))
def test_each_target_counts_once_and_no_copy_is_served_whatever_changes(
    tmp_path_factory, pack, seq_len, refresh, changes
):
    def is_trained(token):
        return (token % 7 > 2) | (not pack)

    root = Root(tmp_path_factory.mktemp("packed"))
    root.configure(shards={"separator": SEP}, val={"sources": ["a0.bin"], "docs_per_source": 2})
    held_out = numbered(100, [16, 25])
    own = {"a0.bin": numbered(1000, [seq_len] * 50), "b0.bin": numbered(9000, [11] * 4)}
    written = {"a0.bin": held_out + own["a0.bin"], "b0.bin": list(own["b0.bin"])}
    with Jobs(root, kinds=[ShardsJob]) as jobs:
        for name, docs in written.items():
            land(root, name, docs, is_trained)
        jobs.refresh()
        job = LocalJob(jobs, tokens(seq_len, 1, refresh, pack=pack), run="job")
        steps, docs_in = job.take(1), {job.snapshots[0]: [*chain(*own.values())]}
        for number, (name, sizes, has_copy, mix, batch_size, ranks, count) in enumerate(changes):
            added = numbered(10_000 + 1000 * number, sizes)
            own[name] = own.get(name, []) + added
            written[name] = written.get(name, []) + added[:2] + held_out * has_copy + added[2:]
            land(root, name, written[name], is_trained)
            jobs.refresh()
            docs_in[jobs[ShardsJob].status_sections()["corpus"]["snapshot"]] = [
                *chain(*own.values())
            ]
            job.resume(
                tokens(seq_len, batch_size, refresh, pack=pack, mix=mix, exhausted="drop"), ranks
            )
            steps += job.take(count)
        steps += job.take()
    assert ids_in(steps).isdisjoint(flat(held_out, separator=0))
    counts = targets_in(steps)
    if pack:
        assert counts == targets_of(docs_in[job.snapshots[-1]], is_trained)
    else:
        assert max(count for (token, _), count in counts.items() if token != SEP) == 1


def test_a_row_has_whole_documents_and_then_padding(root, jobs):
    root.shard("a.bin", DOCS)
    jobs.refresh()
    steps = LocalJob(jobs, tokens(12, pack=True)).take()
    whole = {tuple(doc) for doc in DOCS[2:] if len(doc) <= 12}
    texts = Counter(tuple(token for token in one if token != SEP) for one in documents_in(steps))
    assert [texts[doc] for doc in whole] == [1] * len(whole)
    assert {name: (array.dtype, array.shape) for name, array in steps[0][0].arrays.items()} == {
        "tokens": (np.int32, (2, 13)),
        "position_ids": (np.int32, (2, 12)),
        "mask": (bool, (2, 12)),
    }


@pytest.mark.parametrize("ranks", [1, 3, 50])
def test_the_last_step_is_filled_up_and_the_weights_count_targets(root, jobs, ranks):
    root.shard("a.bin", DOCS)
    jobs.refresh()
    steps = LocalJob(jobs, tokens(12, refresh=7, pack=True), ranks).take()
    assert targets_in(steps) == targets_of(DOCS[2:])
    for step in steps:
        counts = np.array([rank.arrays["mask"].sum() for rank in step])
        assert [rank.weight for rank in step] == pytest.approx(ranks * counts / counts.sum())
        rows = column([step], "mask").any(axis=1).sum()
        assert {rank.totals for rank in step} == {(rows, counts.sum())}
        assert rows == 2 * ranks or step is steps[-1]


def test_a_mixture_that_repeats_has_no_filler_and_keeps_its_shares(root, jobs):
    root.shard("a.bin", DOCS)
    root.shard("b.bin", numbered(5000, [10] * 30))
    jobs.refresh()
    steps = LocalJob(jobs, tokens(12, 3, refresh=7, pack=True, mix=MIXES[1]), 2).take(epochs=3)
    assert column(steps, "mask").any(axis=1).all()
    assert column(steps, "source").mean() == pytest.approx(0.25, abs=0.02)


WITH_INNER_SEPARATORS = [[*doc[:1], SEP, *doc[1:]] for doc in DOCS]
LAYOUTS = {
    "after": (shards.raw(DOCS), [[*doc, SEP] for doc in DOCS]),
    "before": (
        shards.llmc(None, tokens=[token for doc in DOCS for token in (SEP, *doc)]),
        [[SEP, *doc] for doc in DOCS],
    ),
    "at both ends": (shards.raw([[SEP, *doc] for doc in DOCS]), [[SEP, *doc, SEP] for doc in DOCS]),
    "only an index": (shards.megatron(DOCS, ending=()), DOCS),
    "inside too": (
        shards.megatron(WITH_INNER_SEPARATORS),
        [[*doc, SEP] for doc in WITH_INNER_SEPARATORS],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_bounds_of_documents_are_the_same_for_packing_windows_and_validation(
    root, jobs, layout
):
    files, docs = LAYOUTS[layout]
    shards.put(root, files)
    jobs.refresh()
    pairs = Counter(pair for doc in docs[2:] for pair in pairwise(doc))
    assert targets_in(LocalJob(jobs, tokens(pack=True)).take()) == pairs

    firsts = {(doc[0], doc[1]) for doc in docs}
    windows = LocalJob(jobs, tokens(16, documents=True)).take()
    rows, positions = column(windows, "tokens").tolist(), column(windows, "position_ids")
    begins = [[pair in firsts for pair in pairwise(row[1:])] for row in rows]
    assert (positions[:, 1:] == 0).tolist() == begins

    texts = [np.trim_zeros(np.array(doc) - SEP) + SEP for doc in docs[:2]]
    for way in ({"pack": True}, {"documents": True}):
        first_two = documents_in(LocalJob(jobs, ValidationSettings(32, 1, **way)).take())[:2]
        assert first_two == [[*text.tolist(), SEP] for text in texts]
