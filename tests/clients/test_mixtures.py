"""Token mixtures and `documents`, through a daemon. The shards are 0.bin, 1.bin and 2.bin."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

from shardfeed import Client, UsageError, cu_seqlens
from shardfeed.protocol.streams.documents import Separator, beginnings_by_separator, position_ids
from tests.support.batches import digests, window_starts
from tests.support.daemon import until
from tests.support.root import SEP, documents

MIX = {"*": 1, "1.bin": 3}


@pytest.mark.slow
def test_rows_come_by_weight_and_name_their_source(client, caplog):
    batches = list(client.tokens(8, 4, mix=MIX, refresh_windows=32))
    sources = np.concatenate([batch["source"] for batch in batches])
    assert (sources.dtype, batches[0].info.sources) == (np.int32, ("*", "1.bin"))
    assert sources.tolist() == [int(shard == 1) for shard, _ in window_starts(batches)]
    assert np.bincount(sources[:64]).tolist() == [16, 48]
    assert caplog.text.count("begins another pass") == 1


@pytest.mark.slow
@pytest.mark.parametrize("refresh", [32, 65_536])
def test_the_warning_comes_with_the_first_repeat_or_a_skip_past_it(client, caplog, refresh):
    seen, said = [], "'1.bin' of mix has been read through"
    for batch in client.tokens(8, 4, mix=MIX, refresh_windows=refresh):
        seen += window_starts([batch])
        assert (said in caplog.text) == (len(set(seen)) < len(seen))
    caplog.clear()
    stream = client.tokens(8, 4, mix=MIX, refresh_windows=refresh)
    stream.skip(5)
    assert said not in caplog.text
    stream.skip(10)
    assert said in caplog.text


@pytest.mark.slow
def test_every_way_and_every_number_of_ranks_gives_the_same_rows(client, served):
    options = {"mix": MIX, "refresh_windows": 25, "epochs": None, "run": "mixed", "documents": True}
    alone = list(islice(Client(served.root).tokens(8, 2, **options), 3 * 60))
    ranks = [islice(client.tokens(8, 2, rank=r, world_size=3, **options), 60) for r in range(3)]
    together = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert alone[-1].info.epoch > 0
    for key in ("tokens", "source", "position_ids"):
        np.testing.assert_array_equal(*([one[key] for one in way] for way in (alone, together)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix", "complaint"),
    [
        ({"0.bin": 1, "3.bin": 1}, r"'3.bin' of mix matches no shard. The names are 0.bin, 1.bin"),
        ({"?.bin": 1, "1.bin": 1}, "belongs to an earlier key"),
        ({"2.bin": 1}, "is held out"),
    ],
)
def test_a_source_with_nothing_to_read_is_an_error_and_pins_nothing(served, mix, complaint):
    pins = sorted((served.root / ".shardfeed").glob("pins/*"))
    with pytest.raises(UsageError, match=complaint):
        next(Client(served.root).tokens(8, 2, mix=mix, run="typo"))
    assert sorted((served.root / ".shardfeed").glob("pins/*")) == pins


@pytest.mark.slow
def test_an_epoch_of_less_than_a_step_is_an_error(served):
    with pytest.raises(UsageError, match=r"An epoch of this mix has 29 windows.*takes 32"):
        next(Client(served.root).tokens(8, 32, mix={"1.bin": 1}))


def positions_in(row, is_before):
    result = []
    for at in range(len(row) - 1):
        begins = at == 0 or row[at if is_before else at - 1] == SEP
        result.append(0 if begins else result[-1] + 1)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tokens", "validation"])
def test_documents_adds_positions_and_changes_no_row(client, kind):
    batches, plain = (list(getattr(client, kind)(40, 3, documents=on)) for on in (True, False))
    for batch in batches:
        bounds, positions = cu_seqlens(batch), batch.pop("position_ids")
        assert (positions.dtype, bounds.dtype) == (np.int32, np.int32)
        assert positions.tolist() == [positions_in(row, False) for row in batch["tokens"].tolist()]
        lengths = np.diff(bounds)
        assert np.concatenate(list(map(np.arange, lengths))).tolist() == positions.ravel().tolist()
    assert digests(batches) == digests(plain)


@pytest.mark.parametrize("seq_len", [1, 255, 256, 257, 65_536, 65_537])
def test_positions_reach_the_end_of_any_row(seq_len):
    tokens = np.ones((2, seq_len + 1), np.uint16)
    tokens[1, 0] = 4
    positions = position_ids(beginnings_by_separator(tokens, Separator(4, is_before=False)))
    assert positions.tolist() == [[*range(seq_len)], [0, *range(seq_len - 1)]]


def test_cu_seqlens_pads_or_says_why_not():
    batch = {"position_ids": np.array([[0, 1, 0], [0, 1, 2]])}
    assert cu_seqlens(batch, pad_to=6).tolist() == [0, 2, 3, 6, 6, 6]
    assert cu_seqlens(batch, pad_to=4).tolist() == cu_seqlens(batch).tolist() == [0, 2, 3, 6]
    with pytest.raises(UsageError, match="pad_to is 3, and this batch's 3 documents need 4"):
        cu_seqlens(batch, pad_to=3)
    with pytest.raises(UsageError, match="documents=True"):
        cu_seqlens({"tokens": None})


@pytest.mark.slow
def test_a_stream_and_its_runs_late_ranks_keep_the_separator_over_a_reload(root, serve):
    root.configure(shards={"separator_position": "before"}, val={"sources": []})
    root.shard("a.bin", documents(1, 60, longest=9))
    daemon = serve(root)
    options = {"documents": True, "refresh_windows": 8, "epochs": 2, "world_size": 2}
    first, late = (daemon.client.tokens(8, 2, rank=r, run="job", **options) for r in range(2))
    batches = [next(first)]
    root.configure(shards={"separator": 5, "separator_position": "after"})
    daemon.reload()
    resumed = daemon.client.tokens(8, 2, rank=0, run="another", **options)
    resumed.load_state_dict(first.state_dict())
    for batch in [*batches, *first, *late, *resumed]:
        rows = batch["tokens"].tolist()
        assert batch["position_ids"].tolist() == [positions_in(row, True) for row in rows]


@pytest.mark.slow
def test_a_new_epoch_takes_a_shard_at_its_new_size_and_repeats_nothing_early(root, serve):
    root.configure(shards={"dtype": "uint32"}, val={"sources": []})
    root.numbered_shard("a.bin", 0, 8 * 10 + 1)
    root.numbered_shard("b.bin", 1, 8 * 14 + 1)
    daemon = serve(root)
    stream = daemon.client.tokens(8, 1, mix={"a*": 1, "b*": 1}, epochs=None)
    first = window_starts(islice(stream, 28))
    root.numbered_shard("a.bin", 0, 8 * 12 + 1)
    (root / "tokenized/b.bin").rename(root / "tokenized/b2.bin")
    until(lambda: [s["name"] for s in daemon.status()["corpus_sources"]] == ["b2.bin", "a.bin"])
    until(lambda: daemon.corpus()["tokens"] == 8 * 26 + 2)
    second = window_starts(islice(stream, 28))
    assert Counter(shard for shard, _ in first) == {0: 14, 1: 14}
    second_pass = [at for shard, at in first + second if shard == 0][10:22]
    assert sorted(second_pass) == list(range(0, 96, 8))
    assert sorted(at for shard, at in second if shard == 1) == list(range(0, 112, 8))
    assert [source["tokens"] for source in stream.progress().values()] == [28 * 8] * 2
