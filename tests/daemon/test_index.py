"""The index job: what it finds in a shard, and when it reads one again."""

import gzip
import os
from itertools import pairwise

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from shardfeed import NotReadyError, RejectedInputError
from shardfeed.daemon.corpus import index_file
from shardfeed.daemon.corpus.index_file import IndexFile
from shardfeed.daemon.feeder.segments.tokens import files
from shardfeed.daemon.jobs.registry import JOBS
from shardfeed.daemon.jobs.retention import RetentionJob
from shardfeed.daemon.jobs.shards.contents.layout import ShardFile
from shardfeed.daemon.jobs.shards.index import job, task
from shardfeed.daemon.jobs.shards.index.job import IndexJob
from shardfeed.daemon.jobs.shards.job import ShardsJob
from tests.support import shards
from tests.support.in_process import Jobs
from tests.support.root import SEP, Root, documents, flat
from tests.support.streaming import LocalJob, column, ids_in, numbered, tokens

DOCS = numbered(100, [5, 40, 16, 15, 90, 1, 33] * 6)


@pytest.fixture
def root(root):
    return root.configure(shards={"separator": SEP}, val={"sources": []})


@pytest.fixture
def jobs(start_jobs):
    return start_jobs(RetentionJob, ShardsJob)


@pytest.fixture
def in_background(monkeypatch):
    """Have even the smallest shard indexed by the index job's own builder."""
    monkeypatch.setattr(job, "_QUICK_BYTES", 0)


def set_block_size(patch, size):
    for module in (index_file, task, files):
        patch.setattr(module, "BLOCK_TOKENS", size)


@pytest.fixture
def tokens_read(monkeypatch):
    """The size of each read that an index makes, with blocks of 64 tokens."""
    sizes, finish, read = [], task._Reading.finish, ShardFile.read

    def counted(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(ShardFile, "read", lambda *at: sizes.append(len(ids := read(*at))) or ids)
            return finish(*arguments)

    set_block_size(monkeypatch, 64)
    monkeypatch.setattr(task._Reading, "finish", counted)
    return sizes


def indexed(jobs, name="a.bin"):
    return jobs[IndexJob].result(name).shard


def documents_of(jobs, name="a.bin"):
    index = IndexFile(jobs.context.inventory.store.folder, indexed(jobs, name).index_version)
    return [(start, stop, hash_) for start, stop, hash_, _, _ in index.documents.tolist()]


def expected(ids, bounds):
    """What the manual says of the documents with these bounds, worked out one by one."""
    found = []
    for start, stop in pairwise(sorted({0, *bounds, len(ids)})):
        if text := np.trim_zeros(np.array(ids[start:stop]) - SEP).tolist():
            hash_ = xxhash.xxh3_64_intdigest((np.array(text) + SEP).astype("<u4").tobytes())
            found.append((start, stop, hash_ & ~1 | (len(text) >= 16)))
    return found


@pytest.mark.slow
@examples(max_examples=60)
@given(
    st.lists(
        st.lists(st.sampled_from([SEP, 200, 300, 301, 302, 303]), max_size=40),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from(["after", "before", "index"]),
    st.sampled_from([1, 2, 7, 1000]),
    st.integers(1, 99),
)
def test_the_documents_are_the_same_for_any_block_size_and_after_growth(
    tmp_path_factory, docs, way, block, percent
):
    root = Root(tmp_path_factory.mktemp("index")).configure(val={"sources": []})
    root.configure(shards={"separator": SEP, "separator_position": way.replace("index", "after")})
    ids = [250, SEP, 251, SEP, 252, *(token for doc in docs for token in doc)]
    bounds = [at + (way == "after") for at, token in enumerate(ids) if token == SEP]
    with pytest.MonkeyPatch.context() as patch, Jobs(root, kinds=[ShardsJob]) as jobs:
        set_block_size(patch, block)
        data = np.array(ids, "<u2").tobytes()
        if way == "index":
            lengths = [5, *map(len, docs)]
            bounds = np.cumsum(lengths).tolist()
            index = shards.megatron_index(lengths, range(len(lengths) + 1))
            shards.put(root, {"a.bin": data, "a.idx": index})
        else:
            path = root.land(
                "tokenized/a.bin", data[: (first := max(5, len(ids) * percent // 100) * 2)]
            )
            jobs.refresh()
            with open(path, "ab") as file:
                file.write(data[first:])
        root.land("tokenized/fresh.bin", data)
        jobs.refresh()
        assert documents_of(jobs) == expected(ids, bounds)
        assert indexed(jobs).full_digest == indexed(jobs, "fresh.bin").full_digest


FORMS = {
    "llm.c": shards.llmc(DOCS, "<u4"),
    "npy": shards.npy(DOCS, ">i8"),
    "Megatron": shards.megatron(DOCS, "<i4", sentences=True),
    "fairseq": shards.fairseq(DOCS),
    "datatrove": shards.datatrove(DOCS),
    "datatrove in chunks": shards.datatrove(DOCS, name="0_chunk_shuffled.ds", chunk=50),
    "OLMo": shards.olmo(DOCS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_and_dtype_gives_the_same_hashes_and_digest(root, jobs, form):
    root.configure(shards={"separator_position": "after"}).shard("plain.bin", DOCS)
    shards.put(root, FORMS[form])
    jobs.reload().run()
    name = next(iter(FORMS[form]))
    assert documents_of(jobs, name) == documents_of(jobs, "plain.bin")
    assert indexed(jobs, name).full_digest == indexed(jobs, "plain.bin").full_digest


def test_the_bytes_of_an_index_never_change(root, jobs):
    shards.put(root, shards.olmo(DOCS, mask=np.arange(len(flat(DOCS))) % 7 > 2))
    jobs.refresh()
    shard = indexed(jobs, "token_ids_part_0000.npy")
    assert shard.index_version == "eb88a0b2f79ae1720cfb6141d7a8ef4d"
    assert shard.full_digest == "de09991fbb48d5be5d9acf21da5780c3"


@pytest.mark.parametrize(("cut", "first_bound"), [(0, 0), (3, 4)], ids=["whole", "cut by size"])
def test_the_second_of_a_pair_of_separators_opens_the_next_document(root, jobs, cut, first_bound):
    ids = [token for doc in DOCS for token in (SEP, *doc, SEP)][cut:]
    root.land("tokenized/a.bin", np.array(ids, "<u2").tobytes())
    jobs.refresh()
    lengths = [len(doc) + 2 for doc in DOCS[cut > 0 :]]
    assert documents_of(jobs) == expected(ids, np.cumsum([first_bound, *lengths]).tolist())


def test_a_restart_and_a_rename_read_nothing_and_growth_only_what_is_new(
    root, start_jobs, tokens_read
):
    root.shard("a.bin", DOCS)
    with start_jobs(ShardsJob) as jobs:
        jobs.run()
        before = indexed(jobs)
    assert sum(tokens_read) >= before.tokens
    tokens_read.clear()
    jobs = start_jobs(ShardsJob)
    jobs.run()
    path = (root / "tokenized/a.bin").rename(root / "tokenized/b.bin")
    jobs.refresh()
    assert (indexed(jobs, "b.bin"), tokens_read) == (before._replace(name="b.bin"), [])
    with open(path, "ab") as file:
        file.write(np.array(flat(DOCS[:2]), "<u2").tobytes())
    jobs.refresh(rewritten=["b.bin"])
    assert 47 < sum(tokens_read) < 250
    assert len(documents_of(jobs, "b.bin")) == len(DOCS) + 2


@pytest.mark.parametrize("keeps_its_times", [False, True])
def test_an_edit_between_the_sampled_blocks_makes_another_shard(root, jobs, keeps_its_times):
    root.shard("a.bin", documents(1, 9000))
    jobs.refresh()
    before, status = indexed(jobs), os.stat(path := root / "tokenized/a.bin")
    with open(path, "r+b") as file:
        file.seek(5000)
        file.write(b"\7\0")
    if keeps_its_times:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    jobs.refresh()
    assert indexed(jobs).digest == before.digest
    assert not indexed(jobs).reads_like(before)


@pytest.mark.usefixtures("in_background")
def test_val_bin_does_not_wait_for_the_index_and_a_first_round_does(root, jobs):
    root.configure(val={"sources": ["*"], "docs_per_source": 2}).shard("a.bin", DOCS)
    jobs.reload().run(until="index_shard")
    assert root.val is not None
    assert jobs[ShardsJob].status_sections()["corpus"] == {
        "snapshot": None,
        "shards": 0,
        "tokens": 0,
    }
    with pytest.raises(NotReadyError, match=r"indexing the shards.*\(0%\)") as wait:
        LocalJob(jobs, tokens()).take(1)
    assert wait.value.progress == 0
    jobs.run()
    stream = LocalJob(jobs, tokens())
    assert stream.take(1)
    assert stream.snapshots == [jobs[ShardsJob].status_sections()["corpus"]["snapshot"]]


@pytest.mark.usefixtures("in_background")
def test_a_stop_loses_only_the_shard_that_was_being_read(root, start_jobs, tokens_read):
    for name in "abc":
        root.shard(f"{name}.bin", DOCS)
    with start_jobs(ShardsJob) as jobs:
        for _ in range(2):
            builder = jobs.run(until="index_shard")
            builder.answer(builder.run())
    two_shards = sum(tokens_read)
    start_jobs(ShardsJob).run()
    assert sum(tokens_read) == two_shards * 3 // 2


@pytest.mark.usefixtures("in_background")
def test_a_shard_stays_in_its_stream_while_it_is_read_again_and_a_new_one_waits(root, jobs):
    root.shard("a.bin", DOCS)
    jobs.refresh()
    undisturbed = column(LocalJob(jobs, tokens(refresh=4)).take(), "tokens").tolist()
    stream = LocalJob(jobs, tokens(refresh=4))
    steps = stream.take(3)
    os.utime(root / "tokenized/a.bin")
    root.shard("b.bin", numbered(9000, [50] * 20))
    jobs.scan().run(until="index_shard")
    assert column(steps + stream.take(), "tokens").tolist() == undisturbed
    assert stream.warnings == []
    jobs.run()
    assert 9100 in ids_in(stream.take(epochs=2))


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_bytes(b"sfindex")])
def test_a_damaged_index_is_made_again(root, jobs, damage):
    root.shard("a.bin", DOCS)
    jobs.refresh()
    ((path, data),) = [(path, path.read_bytes()) for path in root.stored("index")]
    damage(path)
    jobs.wait(600).refresh()
    assert (path.read_bytes(), jobs.problems) == (data, "")


@pytest.mark.usefixtures("in_background")
def test_a_shard_that_kills_its_builders_is_set_aside_and_refuses_a_new_stream(root, jobs):
    root.shard("a.bin", DOCS)
    root.shard("b.bin", DOCS[1:])
    jobs.scan().run(until="index_shard")
    jobs.crashes_on = {"a.bin"}
    for _ in range(4):
        jobs.wait(60).run()
    assert "a.bin: it failed its builder 3 times" in jobs.problems
    assert jobs[IndexJob].summary() == {"shards": 1, "documents": len(DOCS) - 1, "pending": 1}
    with pytest.raises(RejectedInputError, match=r"rejected: a\.bin"):
        LocalJob(jobs, tokens()).take(1)


def test_an_index_expires_only_after_the_last_corpus_that_names_it(root, start_jobs):
    jobs = start_jobs(*JOBS)
    root.shard("a.bin", DOCS)
    jobs.refresh()
    (old,) = root.stored("index")
    kept = [f"corpus/{path.name}" for path in root.stored("corpus")]
    root.shard("a.bin", DOCS[1:])
    jobs.context.streamed = lambda: kept
    jobs.refresh()
    jobs.wait(15 * 86_400).refresh()
    assert old.exists()
    kept.clear()
    jobs.wait(15 * 86_400).refresh()
    assert [path.name for path in root.stored("index")] == [indexed(jobs).index_version]


def test_a_shard_with_too_many_documents_is_rejected(root, jobs, monkeypatch):
    monkeypatch.setattr(index_file, "MAX_DOCUMENTS", len(DOCS) - 1)
    root.shard("a.bin", DOCS)
    jobs.refresh()
    assert "a.bin: it passes the limit of 41 documents in a shard" in jobs.problems


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ("0,6\n6,47\n", "it covers 47 of the 1,242 tokens of token_ids_part_0000.npy"),
        ("0,6\n5,1242\n", "line 2: its bounds go backwards"),
        ("0,6\n6,1243\n", "line 2: its bounds go backwards, or past the 1,242 tokens"),
        ("0,6\nsix,1242\n", "line 2: the row does not begin with start,end"),
    ],
)
def test_an_index_that_disagrees_with_its_shard_rejects_it(root, jobs, rows, problem):
    shards.put(
        root, shards.olmo(DOCS) | {"token_ids_part_0000.csv.gz": gzip.compress(rows.encode())}
    )
    jobs.refresh()
    assert problem in jobs.problems
    assert jobs[IndexJob].result("token_ids_part_0000.npy") is None


def test_with_the_index_off_nothing_is_read_through_and_packing_is_refused(root, jobs, tokens_read):
    root.configure(shards={"index": False}).shard("a.bin", DOCS)
    jobs.reload().run()
    assert LocalJob(jobs, tokens()).take(1)
    assert (tokens_read, root.stored("index"), jobs[IndexJob].is_off) == ([], [], True)
    with pytest.raises(
        RejectedInputError, match=r"pack=True needs the daemon's index.*index = false"
    ):
        LocalJob(jobs, tokens(pack=True)).take(1)
