"""Folders as other tools leave them: what is a shard, and what is said of the rest."""

import json
import os
import unicodedata

import numpy as np
import pytest

from shardfeed.daemon.config.schema import Shards
from shardfeed.daemon.jobs.shards.folder import (
    OtherInputs,
    classify_files,
    passed_over_status,
    tally_passed_over,
    watch_spec,
)
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.jobs.shards.val_sources import looks_like_validation, select_sources
from shardfeed.daemon.watching.scan import scan
from shardfeed.protocol.streams.state import read_state
from shardfeed.protocol.wire.pages import write_cursor
from tests.support import shards
from tests.support.batches import digests
from tests.support.building import build, mentions
from tests.support.commands import build_in_process, shardfeed_in_process
from tests.support.daemon import shardfeed, until
from tests.support.root import documents, val_of
from tests.support.wire import Wire

DOCS = documents(1, 12)
DATA = shards.raw(DOCS)["a.bin"]


def classified(root, names, **settings):
    """The shards, and the rows of `status` for the rest."""
    shards.put(root, dict.fromkeys(names, DATA))
    listing = scan(watch_spec(root / "tokenized", Shards(**settings), OtherInputs()))
    files = classify_files(listing.files, Shards(**settings))
    return sorted(files.shards), passed_over_status(
        tally_passed_over(listing, files, {}, OtherInputs())
    )["passed_over"]


def test_index_caches_are_not_shards(root):
    caches = [
        "c/cache/GPTDataset_indices/0f3a-GPTDataset-train-document_index.npy",
        "c/cache/GPTDataset_indices/0f3a-GPTDataset-valid-sample_index.npy",
        "c/cache/GPTDataset_indices/0f3a-GPTDataset-shuffle_index.npy",
        "cache/0f3a-BlendedDataset-train-dataset_sample_index.npy",
        "c_train_indexmap_9000ns_64sl_1234s_packedpi_ac_doc_idx.npy",
        f"index-cache/{'0f' * 16}_shuffle_idx.npy",
    ]
    found, (row,) = classified(root, ["c.bin", "c.idx", "price_index.npy", *caches])
    assert found == ["c.bin", "price_index.npy"]
    assert row["files"] == sorted(caches)
    assert "index cache" in row["reason"]


UNSHUFFLED, BY_DOCUMENT = "w_00000_unshuffled.ds", "w_00000_00000_doc_shuffled.ds"
BY_CHUNK = "w_00000_00000_chunk_shuffled.ds"


@pytest.mark.parametrize(
    ("still_open", "closed", "read"),
    [
        ([UNSHUFFLED], [], []),
        ([], [UNSHUFFLED], [UNSHUFFLED]),
        ([BY_DOCUMENT], [UNSHUFFLED], []),
        ([], [BY_DOCUMENT], [BY_DOCUMENT]),
        ([], [BY_DOCUMENT, BY_CHUNK], [BY_CHUNK]),
        ([], [UNSHUFFLED, "w_00000_shuffled.ds"], ["w_00000_shuffled.ds"]),
        ([], [BY_CHUNK, "w_00001_00000_doc_shuffled.ds"], [BY_CHUNK]),
        ([], [BY_CHUNK, "x_00000_unshuffled.ds"], [BY_CHUNK, "x_00000_unshuffled.ds"]),
    ],
)
def test_datatrove_is_read_only_where_it_has_finished(root, still_open, closed, read):
    companions = [name + ending for name in closed for ending in (".index", ".metadata", ".loss")]
    found, rows = classified(root, [*still_open, *closed, *companions])
    assert found == read
    assert {name for row in rows for name in row["files"]} == {*still_open, *closed} - {*read}
    assert all("datatrove" in row["reason"] for row in rows)


NAMES = ["a.pt", "a1.pt", "a[1].pt", "b/c.pt", unicodedata.normalize("NFD", "é.pt")]


@pytest.mark.parametrize("entry", ["a.pt", "./a.pt", "a[1].pt", "a?.pt", "*", "*c.pt", "é.pt"])
def test_entries_match_as_those_of_val_sources(root, entry):
    chosen = select_sources(NAMES, [entry]).shards
    assert chosen
    assert classified(root, NAMES, include=[entry])[0] == sorted(chosen)
    assert classified(root, NAMES, include=["*"], exclude=[entry])[0] == sorted({*NAMES} - chosen)


def test_include_takes_no_companion_and_no_dot_file(root):
    names = ["a.bin", "a.idx", "b.ds", "b.ds.loss", ".b.bin.x1", "c.index", UNSHUFFLED]
    assert classified(root, names, include=["*"]) == (["a.bin", "b.ds", "c.index", UNSHUFFLED], [])


def test_the_list_does_not_grow_with_the_folder(root):
    for number in range(3000):
        (root / "tokenized" / f"{number:04}.jsonl").touch()
    _, (row,) = classified(root, ["a.bin", "README.md"])
    assert (row["count"], row["files"][:2]) == (3000, ["0000.jsonl", "0001.jsonl"])
    assert len(json.dumps(row)) < 1000


@pytest.mark.parametrize(
    "name",
    ["val.bin", "fineweb_val_000000.bin", "a/valid/0.bin", "Validation-1.npy", "webTest0.bin"],
)
def test_validation_words(name):
    assert looks_like_validation(name)


@pytest.mark.parametrize(
    "name", ["latest.bin", "eval.bin", "values/a.bin", "tests.bin", "éval.bin"]
)
def test_other_words(name):
    assert not looks_like_validation(name)


@pytest.mark.slow
def test_build_and_status_list_what_is_passed_over(root, serve):
    odd = os.fsdecode(b"\x1b[31m\xff.parquet")
    files = dict.fromkeys(["a.bin", "b.bin", "c.bin.part", "d.bin.gz", "lone.idx", odd], DATA)
    shards.put(root, files | {"empty.bin": b"", "corpus": b"Some words.\n", "README.md": b"Hello"})
    built = shardfeed("build", root.configure(shards={"exclude": "b.bin"})).stdout
    daemon = serve(root)
    for text in (built, shardfeed_in_process("status", root).stdout):
        for words in (
            ("b.bin", "shards.exclude"),
            ("c.bin.part", "temporary"),
            ("d.bin.gz", "unpacked"),
            ("lone.idx", "no shard beside it"),
            ("empty.bin", "(empty)"),
            ("corpus", "plain text"),
            (r"\x1b[31m\udcff.parquet", "text.dir"),
        ):
            assert mentions(text, "Passed over", *words)
        assert "README" not in text
    rows = json.loads(shardfeed_in_process("status", root, "--json").stdout)["passed_over"]
    assert sorted(row["count"] for row in rows) == [1] * 7
    assert (daemon.problems(), daemon.corpus()["shards"]) == ("", 1)
    (root / "tokenized/c.bin.part").unlink()
    until(lambda: len(daemon.status()["passed_over"]) == 6)


@pytest.mark.slow
def test_with_no_shard_the_message_says_what_was_found(root):
    shards.put(root, {"web.jsonl": b"{}", "README.md": b"Hello", "corpus": b"Words.", "a.pt": DATA})
    assert mentions(build(root), "no shard", "web.jsonl", "README.md", "corpus", "shards.include")
    assert build_in_process(root.configure(shards={"include": "a.pt"})) == ""
    assert root.val == val_of(DOCS)


def test_what_is_excluded_need_not_be_readable(root):
    root.shard("a.bin", DOCS)
    (root / "tokenized/b.bin").symlink_to("nowhere")
    assert "b.bin" in build_in_process(root, status=1)
    assert build_in_process(root.configure(shards={"exclude": "b.*"})) == ""


@pytest.mark.slow
def test_an_included_shard_streams_and_its_round_outlives_the_setting(root, serve):
    root.configure(
        shards={"dtype": "uint32", "include": ["*.pt", "*.pkl"]}, val={"docs_per_source": 1}
    )
    root.numbered_shard("a.bin", 1, 2000)
    root.numbered_shard("b.pt", 2, 2000)
    root.numbered_shard("c.pkl", 3, 2000)
    daemon = serve(root)

    def opened():
        return daemon.client.tokens(8, 2, refresh_windows=200)

    stream = opened()
    rows = np.concatenate([next(stream)["tokens"] for _ in range(20)])
    assert set(rows.max(axis=1) // 100_000) == {1, 2, 3}
    state = stream.state_dict()
    rest_of_round = digests(next(stream) for _ in range(80))
    root.configure(shards={"exclude": "b.pt", "include": "*.pt"})  # each key drops one shard
    daemon.reload()
    until(lambda: daemon.corpus()["shards"] == 1)
    resumed = opened()
    resumed.load_state_dict(state)
    assert digests(next(resumed) for _ in range(80)) == rest_of_round
    assert {batch["tokens"].max() // 100_000 for batch in resumed} == {1}


def test_excluding_every_shard_is_taken_for_a_mistake(root, start_jobs):
    root.shard("a.bin", DOCS)
    jobs = start_jobs(ShardsJob)
    jobs.run()
    root.configure(shards={"exclude": "*"})
    jobs.reload().run()
    assert mentions(jobs.problems, "no shard", "a.bin", "shards.exclude")
    assert (jobs[ShardsJob].status_sections()["corpus"]["shards"], root.val) == (1, val_of(DOCS))


@pytest.mark.slow
def test_a_ledger_leads_only_to_shards(root, serve, tcp):
    root.configure(shards={"include": "*.pt"}, val={"docs_per_source": 1})
    shards.put(root, dict.fromkeys(["a.bin", "notes.json", ".b.pt"], DATA))
    root.land("c.pt", DATA)
    stream = serve(root).client.tokens(8, 1)
    next(stream)
    settings, _, cursor, *_ = read_state(stream.state_dict())
    for name in ("notes.json", ".b.pt", "../c.pt", str(root / "c.pt")):
        plain = write_cursor(cursor)
        plain["ledger"]["name"] = [name]
        with Wire(tcp) as wire:
            wire.subscribe(None, 1, settings, plain)
            assert wire.receive()[0]["code"] == "protocol", name


@pytest.mark.slow
def test_the_command_itself_builds_an_untidy_folder(root):
    """Each of these rules also has an in-process test of its own."""
    shards_folder = root / "tokenized"
    docs = [root.shard(f"{number:02}.bin", documents(number, 1)) for number in range(65)]
    os.mkfifo(shards_folder / "pipe.bin")
    (shards_folder / "loop").symlink_to(shards_folder)
    (shards_folder / "excluded.bin").symlink_to("nowhere")
    (warning,) = build(root.configure(shards={"exclude": "excluded.*"})).splitlines()
    assert (mentions(warning, "val.group_by"), root.val) == (True, val_of(*docs))
    assert mentions(build(root.configure(shards={"exclude": "*"})), "no shard", "shards.exclude")
    assert root.val == val_of(*docs)
