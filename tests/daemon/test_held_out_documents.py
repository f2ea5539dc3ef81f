"""No copy of a held-out document is served, and a stream loses nothing else."""

import shutil

import numpy as np
import pytest

from shardfeed import RejectedInputError, ShardChangedError
from shardfeed.daemon.corpus import holdouts
from shardfeed.daemon.corpus.snapshot import Corpus
from shardfeed.daemon.feeder import host
from shardfeed.daemon.feeder.segments.tokens import cutter, cutting
from shardfeed.daemon.jobs.retention import RetentionJob
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.protocol.streams.tokens.kind import ledger_after_epoch
from tests.support import shards
from tests.support.root import SEP, documents, flat
from tests.support.streaming import (
    LocalJob,
    column,
    ids_in,
    numbered,
    targets_in,
    targets_of,
    tokens,
)

WIKI, WEB, LATE = (numbered(first, [30] * 40) for first in (1000, 5000, 9000))
VALIDATED = set(flat(WIKI[:2])) - {SEP}
both_ways = pytest.mark.parametrize("pack", [False, True], ids=["windows", "packed"])


@pytest.fixture
def jobs(root, start_jobs):
    root.configure(shards={"separator": SEP}, val={"docs_per_source": 2}).shard("wiki.bin", WIKI)
    return start_jobs(RetentionJob, ShardsJob)


def with_copies(docs, copies):
    return [*docs[:10], copies[0], *docs[10:25], *copies, *docs[25:]]


def opened(docs):
    return np.array([token for doc in docs for token in (SEP, *doc)])


COPIED = with_copies(WEB, WIKI[:2])
PLACES = {
    "later in the same shard": shards.raw(with_copies(WIKI, WIKI[:2]), name="wiki.bin"),
    "in another shard": shards.raw(COPIED),
    "in another dtype": shards.npy(COPIED, "<i8"),
    "with separators before": shards.llmc(None, tokens=opened(COPIED)),
    "with no separators": shards.megatron(COPIED, ending=()),
    "with two separators": shards.megatron(COPIED, ending=(SEP, SEP)),
}


@both_ways
@pytest.mark.parametrize("place", PLACES)
def test_a_copy_is_never_served(root, jobs, place, pack):
    shards.put(root, PLACES[place])
    jobs.refresh()
    served = ids_in(LocalJob(jobs, tokens(8, 1, pack=pack)).take())
    assert served.isdisjoint(VALIDATED)
    assert len(served) > 0.9 * 30 * 38 * (1 if "same" in place else 2)


@pytest.mark.parametrize("seq_len", [1, 5, 30, 31, 100])
def test_only_the_windows_with_a_token_of_a_copy_are_lost(root, jobs, seq_len):
    root.shard("web.bin", COPIED)
    jobs.refresh()
    ids = flat(COPIED[2:])
    windows = [ids[at : at + seq_len + 1] for at in range(0, len(ids) - seq_len, seq_len)]
    served = column(LocalJob(jobs, tokens(seq_len, 1, mix={"web*": 1})).take(), "tokens").tolist()
    assert sorted(served) == sorted(one for one in windows if VALIDATED.isdisjoint(one))


def test_a_packed_stream_loses_only_the_copies(root, jobs):
    root.shard("web.bin", COPIED)
    jobs.refresh()
    assert targets_in(LocalJob(jobs, tokens(pack=True), 3).take()) == targets_of(WIKI[2:] + WEB[2:])


@pytest.mark.parametrize(("length", "is_served"), [(15, True), (16, False)])
def test_a_document_of_fewer_than_16_tokens_is_not_looked_for(root, jobs, length, is_served):
    short = WIKI[0][:length]
    root.shard("wiki.bin", [short, *WIKI[1:], short])
    jobs.refresh()
    assert (short[0] in ids_in(LocalJob(jobs, tokens(pack=True)).take())) == is_served


def test_a_validation_document_with_a_separator_in_it_is_found_in_a_shard_with_no_index(root, jobs):
    shards.put(root, shards.megatron([[*LATE[0], SEP, *LATE[1]], *LATE[2:]]))
    root.shard("web.bin", with_copies(WEB, LATE[:2]))
    jobs.refresh()
    assert ids_in(LocalJob(jobs, tokens(pack=True)).take()).isdisjoint(flat(LATE[:2], separator=0))


@both_ways
def test_a_shard_that_lands_in_mid_epoch_loses_its_copies(root, jobs, pack):
    jobs.refresh()
    stream = LocalJob(jobs, tokens(refresh=4, pack=pack))
    stream.take(2)
    root.shard("web.bin", COPIED)
    jobs.refresh()
    served = ids_in(stream.take())
    assert (served & VALIDATED, WEB[5][9] in served) == (set(), True)


@both_ways
def test_the_version_is_the_runs_or_the_snapshots_or_the_newest_at_each_epochs_start(
    root, jobs, pack
):
    root.shard("web.bin", with_copies(WEB, LATE[:2]))
    jobs.refresh()
    settings = tokens(8, 1, refresh=8, pack=pack)
    free, in_run = LocalJob(jobs, settings), LocalJob(jobs, settings, run="r1")
    first = {stream: stream.take(3) for stream in (free, in_run)}
    held = LocalJob(jobs, settings, snapshot=free.snapshots[0])
    root.shard("late.bin", LATE)  # its first documents join val.bin
    jobs.refresh()
    for stream in (free, in_run, held):
        assert LATE[0][9] in ids_in(first.get(stream, []) + stream.take())
        assert (LATE[0][9] in ids_in(stream.take(epochs=2))) == (stream is not free)


def test_a_run_that_begins_on_a_snapshot_validates_on_that_snapshots_version(root, jobs):
    jobs.refresh()
    first = LocalJob(jobs, tokens())
    first.take(1)
    root.shard("late.bin", LATE)
    jobs.refresh()
    LocalJob(jobs, tokens(), run="r1", snapshot=first.snapshots[0]).take(1)
    later = LocalJob(jobs, tokens(64), run="r1")
    later.take(1)
    assert (
        later.snapshots[0].split("+")[1]
        == first.snapshots[0].split("+")[1]
        != jobs.versions["val.bin"]
    )


@both_ways
@pytest.mark.parametrize("mix", [None, {"web*": 5, "wiki*": 1}], ids=["plain", "mixed"])
def test_copies_of_a_newly_reserved_shard_leave_at_the_next_pass_or_epoch(root, jobs, pack, mix):
    root.configure(val={"reserved": ["bench*"], "exclude": ["bench*"]})
    root.shard("web.bin", with_copies(WEB, LATE[5:9]))
    jobs.reload().run()
    stream = LocalJob(jobs, tokens(31, 1, refresh=7, pack=pack, mix=mix))
    steps = stream.take(10)
    root.shard("bench.bin", LATE)
    jobs.refresh()
    steps += stream.take(45) if mix else stream.take()
    first_pass = [row[1] for row in column(steps, "tokens").tolist() if row[1] > 4000][:42]
    assert len(set(first_pass)) >= 41  # one document is there twice
    assert ids_in(stream.take(200, epochs=3)).isdisjoint(flat(LATE, separator=0))
    assert "There are copies in web.bin" in stream.warnings[0]


def test_a_snapshot_of_format_1_holds_out_the_documents_at_its_own_heads(root, jobs):
    root.shard("web.bin", COPIED)
    jobs.refresh()
    store = jobs.context.inventory.store
    newest = Corpus.parse(store.read(jobs[ShardsJob].corpus.current(None)))
    jobs.service.register(key := store.put("corpus", Corpus(newest.shards).dump()))
    stream = LocalJob(jobs, tokens(8, 1, refresh=9), snapshot=key.removeprefix("corpus/"))
    assert ids_in(stream.take(epochs=2)).isdisjoint(VALIDATED)


def test_a_million_copies_take_no_room_in_the_state(root, jobs):
    def state_size(copies):
        root.shard("web.bin", WEB + [WIKI[0], WEB[5]] * copies)
        jobs.refresh()
        (stream := LocalJob(jobs, tokens(8))).take(1)
        return stream.cursor.ledger.nbytes

    assert state_size(20_000) < state_size(1) + 20


@both_ways
def test_files_that_are_lost_from_the_cache_are_made_again_also_after_growth(root, jobs, pack):
    root.shard("web.bin", COPIED)
    jobs.refresh()
    streams = [LocalJob(jobs, tokens(8, refresh=20, pack=pack)) for _ in range(2)]
    for stream in streams:
        stream.take(5)
    with open(root / "tokenized/web.bin", "ab") as file:
        file.write(np.array(flat([*LATE, WIKI[1]]), "<u2").tobytes())
    jobs.refresh()
    for stream in streams:
        stream.take(10)
    rest = column(streams[0].take(), "tokens").tolist()
    shutil.rmtree(root / ".shardfeed/store/cache")
    streams[1].resume()
    assert column(streams[1].take(), "tokens").tolist() == rest


@both_ways
def test_files_are_made_again_when_the_only_index_is_of_the_shard_as_it_has_grown(root, jobs, pack):
    jobs.refresh()
    others = set(root.stored("index"))
    root.shard("web.bin", COPIED)
    jobs.refresh()
    (index,) = set(root.stored("index")) - others
    streams = [LocalJob(jobs, tokens(8, pack=pack)) for _ in range(2)]
    for stream in streams:
        stream.take(5)
    rest = column(streams[0].take(), "tokens").tolist()
    with open(root / "tokenized/web.bin", "ab") as file:
        file.write(np.array(flat(LATE), "<u2").tobytes())
    jobs.refresh()
    index.unlink()
    shutil.rmtree(root / ".shardfeed/store/cache")
    streams[1].resume()
    assert column(streams[1].take(), "tokens").tolist() == rest


def test_rows_that_cannot_be_found_again_give_an_error_whose_remedy_works(root, jobs):
    files = shards.megatron([[*WEB[0], SEP, *WEB[1]], *WEB[2:]])
    root.configure(val={"sources": ["wiki.bin"]}).land("tokenized/a.bin", files["a.bin"])
    jobs.reload().run()
    stream = LocalJob(jobs, tokens(pack=True, refresh=4))
    stream.take(2)
    shards.put(root, {"a.idx": files["a.idx"]})
    jobs.refresh()
    stream.take(1)
    shutil.rmtree(root / ".shardfeed/store/cache")
    stream.resume()
    with pytest.raises(ShardChangedError, match=r"documents of a\.bin .*skip_to_epoch"):
        stream.take(1)
    stream.cursor = stream.cursor.next_epoch(ledger_after_epoch(stream.settings, stream.cursor))
    assert stream.take(1, epochs=2)


def test_a_stream_is_warned_when_growth_shows_that_it_has_part_of_a_copy(root, jobs):
    data = np.array(flat([*WEB, WIKI[0]]), "<u2").tobytes()
    path = root.land("tokenized/web.bin", data[:-10])
    jobs.refresh()
    stream = LocalJob(jobs, tokens(pack=True, refresh=10))
    stream.take(5)
    with open(path, "ab") as file:
        file.write(data[-10:])
    jobs.refresh()
    stream.take()
    assert "There are copies in web.bin" in stream.warnings[0]


def test_documents_are_not_cut_at_a_default_separator_that_the_shard_contradicts(root, start_jobs):
    root.configure(val={"sources": []})
    ids = flat(documents(0, 200, longest=200), separator=50256)
    root.land("tokenized/a.bin", np.array(ids, "<u2").tobytes())
    jobs = start_jobs(ShardsJob)
    jobs.refresh()
    assert LocalJob(jobs, tokens()).take(1)
    with pytest.raises(RejectedInputError, match=r"needs the documents of a\.bin.*50256"):
        LocalJob(jobs, tokens(pack=True)).take(1)


def test_the_cache_keeps_only_what_is_used(root, jobs):
    jobs.refresh()
    LocalJob(jobs, tokens(pack=True)).take(1)
    jobs.wait(13 * 86_400).refresh()
    assert root.stored("cache")
    jobs.wait(2 * 86_400).refresh()
    assert not root.stored("cache")


def test_cutting_goes_on_where_it_stopped_when_a_request_runs_out_of_time(root, jobs, monkeypatch):
    root.shard("web.bin", COPIED)
    jobs.refresh()
    monkeypatch.setattr(host, "SLICE_SECONDS", -1)
    monkeypatch.setattr(cutter, "_remembered", {})
    opens, real = [], cutter.IndexFile
    monkeypatch.setattr(cutter, "IndexFile", lambda *at: opens.append(at) or real(*at))
    assert targets_in(LocalJob(jobs, tokens(pack=True)).take()) == targets_of(WIKI[2:] + WEB[2:])
    assert len(opens) == 4  # each index is searched once, and packed once


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (cutting, "MAX_COPIED_DOCUMENTS", "2 held-out documents have copies.*limit is 1"),
        (holdouts, "MAX_HELD_OUT_DOCUMENTS", "pass the limit of 1 documents"),
    ],
)
def test_limits(root, jobs, monkeypatch, module, limit, message):
    root.configure(val={"reserved": ["bench.bin"]}).shard("web.bin", COPIED)
    root.shard("bench.bin", documents(len(limit)))
    jobs.reload().run()
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(RejectedInputError, match=message):
        LocalJob(jobs, tokens()).take(1)


@both_ways
def test_equal_shards_count_once_for_the_first_key_that_matches_one(root, jobs, pack):
    root.shard("web.bin", WEB)
    shards.put(root, shards.npy(WIKI, "<u4", "a copy.npy") | shards.npy(WEB, "<u4", "copy.npy"))
    jobs.refresh()
    mix = {"*": 1, "web*": 1, "copy*": 0}
    steps = LocalJob(jobs, tokens(31, 1, pack=pack, mix=mix, exhausted="drop")).take()
    assert set(targets_in(steps).values()) == {1}
    assert (column(steps, "source") == (column(steps, "tokens")[:, 1] > 4000)).all()


@both_ways
def test_a_copy_takes_over_from_its_original_with_no_repeat_and_no_warning(root, jobs, pack):
    jobs.refresh()
    stream = LocalJob(jobs, tokens(31, 1, refresh=5, pack=pack))
    steps = stream.take(10)
    shards.put(root, shards.npy(WIKI, "<u4"))
    jobs.refresh()
    steps += stream.take(10)
    (root / "tokenized/wiki.bin").unlink()
    jobs.refresh()
    counts = targets_in(steps + stream.take())
    assert (set(counts.values()), stream.warnings) == ({1}, [])
    assert counts.total() >= 37 * 30


@both_ways
@pytest.mark.parametrize("mix", [None, {"copy*": 1}], ids=str)
def test_a_copy_that_a_new_mix_first_matches_repeats_nothing(root, jobs, pack, mix):
    root.shard("copy.bin", WIKI)
    jobs.refresh()
    stream = LocalJob(jobs, tokens(31, 1, pack=pack, mix={"wiki*": 1}, exhausted="drop"))
    steps = stream.take(10)
    stream.resume(tokens(31, 1, pack=pack, mix=mix, exhausted="drop"))
    counts = targets_in(steps + stream.take())
    assert set(counts.values()) == {1}
    assert counts.total() >= 37 * 30


@both_ways
@pytest.mark.parametrize("sizes", [(400, 800), (415, 416), (20, 700)], ids=str)
def test_what_is_added_to_a_shard_joins_the_epoch(root, jobs, pack, sizes):
    def run(sizes):
        path = root.land("tokenized/web.bin", data[: 2 * sizes[0]])
        jobs.refresh()
        stream, steps = LocalJob(jobs, tokens(8, 1, refresh=4, pack=pack)), []
        for size in (*sizes[1:], len(data)):
            steps += stream.take(4)
            with open(path, "ab") as file:
                file.write(data[path.stat().st_size : 2 * size])
            jobs.refresh()
        return targets_in(steps + stream.take())

    root.configure(val={"sources": ["wiki.bin"]})
    jobs.reload()
    data = np.array(flat(WEB), "<u2").tobytes()
    assert run(sizes) == run([len(data)])


@pytest.mark.parametrize("grows", [False, True])
def test_a_reader_stops_at_an_edit_that_the_sampled_blocks_do_not_show(root, jobs, grows):
    docs = root.shard("web.bin", documents(1, 9000))
    jobs.refresh()
    stream = LocalJob(jobs, tokens(refresh=10_000))
    stream.take(1)
    docs[150][0] += 1
    root.shard("web.bin", docs + WEB * grows)
    jobs.refresh()
    stream.resume()
    with pytest.raises(ShardChangedError, match=r"web\.bin has changed"):
        stream.take(1)
