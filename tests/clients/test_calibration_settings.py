"""What one calibration stream may have of its own. v6 and v7 are 12 wide, with 150 and 3 samples."""

from collections import Counter

import numpy as np
import pytest

from shardfeed import Client, UsageError
from tests.support.batches import assert_rows, digests, indices
from tests.support.daemon import until
from tests.support.root import BOS, EOS, SampleSet

pytestmark = pytest.mark.slow

LONG = list(range(100, 119))


def test_weights_give_shares_and_idx_is_as_for_the_list(client, served):
    batches = list(client.calibration({"v7": 1, "v6": 3}, 300))
    counts = Counter(indices(batches))
    assert [counts[index] for index in range(3, 153)] == [1] * 150
    assert sorted(counts[index] for index in range(3)) == [16, 17, 17]
    for batch in batches:
        assert batch.info.sources == ("v7", "v6")
        assert batch["source"].dtype == np.int32
        assert batch["source"].tolist() == (batch["idx"] >= 3).tolist()
        assert_rows(batch, served.sets["v7"])
        assert_rows(batch, served.sets["v6"], first_idx=3)


@pytest.mark.parametrize("name", ["v6", "v7"])
@pytest.mark.parametrize(("doc", "query"), [([2], LONG), ([], [9]), (LONG * 30, [])])
def test_own_prefixes_and_dim(client, served, name, doc, query):
    data = served.sets[name]
    batches = list(client.calibration(name, 700, dim=5, doc_prefix=doc, query_prefix=query))
    assert indices(batches) == list(range(len(data.lines)))
    for batch in batches:
        assert batch["tokenized"].size <= 700
        for at, index in enumerate(batch["idx"]):
            tokens, embedding = data.row(index, batch["is_query"][at], 5, (doc, query))
            padding = [0] * (batch["tokenized"].shape[1] - len(tokens))
            assert batch["tokenized"][at].tolist() == tokens + padding
            np.testing.assert_allclose(batch["embedding"][at], embedding, atol=1e-6)


def test_dim_lets_sets_of_two_widths_share_a_stream_and_the_full_width_changes_nothing(client):
    (width,) = {batch["embedding"].shape[1] for batch in client.calibration(["v6", "wide"], dim=12)}
    assert width == 12
    assert digests(client.calibration("v6", 300, dim=12)) == digests(client.calibration("v6", 300))


@pytest.mark.parametrize(("max_length", "role"), [(3, "random"), (20, "query"), (20, "doc")])
def test_max_length_cuts_the_text_before_batching(client, served, max_length, role):
    batches = list(client.calibration("v6", 60, max_length=max_length, role=role))
    assert indices(batches) == list(range(150))
    assert len(batches) <= 150 // (60 // max_length) + 2
    roles = {flag for batch in batches for flag in batch["is_query"].tolist()}
    assert roles == {"random": {False, True}, "query": {True}, "doc": {False}}[role]
    for batch in batches:
        for at, index in enumerate(batch["idx"]):
            tokens, embedding = served.sets["v6"].row(index, batch["is_query"][at])
            kept = [*tokens[:-1][: max_length - 1], EOS]
            padding = [0] * (batch["tokenized"].shape[1] - len(kept))
            assert batch["tokenized"][at].tolist() == kept + padding
            assert batch["eos_pos"][at] == len(kept) - 1
            np.testing.assert_array_equal(batch["embedding"][at], embedding)


def test_the_splits_part_the_samples_and_val_never_changes(client):
    train, val = (
        indices(client.calibration("wide", holdout=0.2, split=split)) for split in ("train", "val")
    )
    assert sorted(train + val) == list(range(600))
    assert 90 < len(val) < 150
    assert set(indices(client.calibration("wide", holdout=0.1, split="val"))) < set(val)
    passes = {}
    for seed in (0, 1):
        for batch in client.calibration("wide", 500, holdout=0.2, split="val", seed=seed, epochs=2):
            rows = batch["idx"].tolist(), batch["is_query"].tolist()
            passes.setdefault((seed, batch.info.epoch), []).append(rows)
    assert list(passes.values()) == [passes[0, 0]] * 4


def test_no_growth_reordering_or_copy_moves_a_sample_across(root, serve):
    small = root.calibration("small", samples=5000, longest=9)
    lines = (
        [line[1:] for line in small.lines[::-1]] + small.lines + [[BOS, 7, n] for n in range(99)]
    )
    embeddings = np.ones((2, len(lines), 4), np.float32)
    embeddings[0, 4500] = 0  # so that a row is left out
    root.calibration("large", SampleSet(lines, *embeddings))
    client = serve(root).client
    held = indices(client.calibration("small", holdout=0.3, split="val"))
    copies = {4999 - index for index in held} - {4500} | {5000 + index for index in held}
    found = indices(client.calibration("large", holdout=0.3, split="val"))
    assert {index for index in found if index < 10_000} == copies


def test_a_stream_with_its_own_shape_takes_new_sets_after_a_reload(root, serve, caplog):
    root.calibration()
    daemon = serve(root)
    stream = daemon.client.calibration("v6", dim=4, query_prefix=[9], epochs=2)
    first = next(stream).info.snapshot
    root.configure(calibration={"dim": 8, "query_prefix": [3, 3, 3]})
    daemon.reload()
    until(lambda: daemon.snapshot() != first)
    assert list(stream)[-1].info.snapshot == daemon.snapshot()
    assert not caplog.text


@pytest.mark.parametrize(
    ("sets", "options", "complaint"),
    [
        ({"v6": -1}, {}, "weight of 'v6' is -1"),
        ({"v6": 0, "v7": 0}, {}, "no weight is above 0"),
        ({"v6": 1e-30, "v7": 1}, {}, "past the limit of 4,294,967,296 samples"),
        ("v6", {"dim": 13}, "dim is 13, and the set 'v6' is only 12 wide as built. Pass dim=12"),
        ("v6", {"dim": 0}, "dim is 0"),
        ("v6", {"max_length": 2}, "no room for a prefix of 2 tokens and eos. Pass max_length=3"),
        ("v6", {"max_length": 19, "query_prefix": LONG}, "Pass max_length=20"),
        ("v6", {"query_prefix": "query: "}, "list of token ids"),
        ("v6", {"doc_prefix": [2, -1]}, "An id in doc_prefix is -1"),
        ("v6", {"role": "document"}, "role is 'document'. Give one of 'random', 'query', 'doc'"),
        ("v6", {"split": "test"}, "split is 'test'"),
        ("v6", {"holdout": 2}, "holdout is 2. Give a share"),
        ("v6", {"holdout": float("nan")}, "holdout is nan"),
        ("v6", {"split": "val"}, 'leaves split="val" empty'),
        ("v7", {"holdout": 1e-6, "split": "val"}, "no sample of the set 'v7'"),
        ({"wide": 1, "v7": 1}, {"holdout": 0.01, "split": "val", "dim": 4}, "the set 'v7'"),
    ],
)
def test_a_bad_setting_is_refused_and_pins_nothing(served, sets, options, complaint):
    pins = sorted((served.root / ".shardfeed").glob("pins/*"))
    with pytest.raises(UsageError, match=complaint):
        next(Client(served.root).calibration(sets, run="bad", **options))
    assert sorted((served.root / ".shardfeed").glob("pins/*")) == pins
