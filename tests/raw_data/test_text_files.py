"""Text files of every kind give the same shard, and a bad one is named and left out."""

import codecs
import gzip
import json
import re

import pyarrow as pa
import pytest

from shardfeed import RejectedInputError
from shardfeed.daemon.jobs.records import limits
from shardfeed.daemon.jobs.text.job import TextJob
from tests.support.raw_files import (
    TEXTS,
    arrow,
    compressed,
    documents_in,
    jsonl,
    of_texts,
    parquet,
)
from tests.support.root import SEP
from tests.support.streaming import LocalJob, tokens

pytestmark = pytest.mark.slow
LINES, TABLE = jsonl(of_texts()), {"id": range(len(TEXTS)), "text": TEXTS}
HALVES = LINES[:700], LINES[700:]
FORMS = {
    "a.jsonl": LINES,
    "a.json": LINES,
    "CAPITALS.JSONL": LINES,
    "mark.jsonl": codecs.BOM_UTF8 + LINES,
    "utf16.jsonl": LINES.decode().encode("utf-16"),
    "windows.jsonl": LINES.replace(b"\n", b"\r\n"),
    "blank.jsonl": b"\n" + LINES.replace(b"\n", b"\n \n").rstrip(),
    "content.jsonl": jsonl(of_texts(column="content")),
    "a.jsonl.gz": b"".join(map(gzip.compress, HALVES)),
    "a.jsonl.zst": b"".join(compressed(half, "zstd") for half in HALVES),
    "web/a.parquet": parquet(TABLE, row_group_size=9),
    "large.parquet": parquet({"text": pa.array(TEXTS, pa.large_string())}, compression="zstd"),
    "saved/data-00000-of-00001.arrow": arrow(TABLE),
    "file.arrow": arrow(TABLE, pa.ipc.new_file),
}


def test_every_form_gives_the_same_documents(root, encode, refresh):
    notes = {"saved/state.json": b"{\n}", "saved/dataset_info.json": b"{\n}", "README.md": b"# A"}
    root.configure(val={"sources": ["web/*"]})
    for name, data in (FORMS | notes).items():
        root.land(f"text/{name}", data)
    assert refresh() == ""
    for name in FORMS:
        assert documents_in(root, name) == [[*encode(text), SEP] for text in TEXTS], name
    assert len(list((root / "tokenized").rglob("*.bin"))) == len(FORMS)


def test_a_plain_file_is_one_document_and_only_what_val_bin_takes_is_held_out(
    root, encode, jobs, refresh
):
    root.configure(val={"group_by": "^([^/]+)/"})
    for number, text in enumerate(TEXTS[:6]):
        root.land(f"text/books/{number}.{'md' if number % 2 else 'txt'}", text.encode())
    assert refresh() == ""
    assert documents_in(root, "books/1.md") == [[*encode(TEXTS[1]), SEP]]
    steps = LocalJob(jobs, tokens(256, 1, pack=True, mix={"books": 1}, exhausted="drop")).take()
    targets = sum(step.arrays["mask"].sum() for (step,) in steps)
    assert (root.manifest["documents"], targets) == (2, sum(len(encode(one)) for one in TEXTS[2:6]))


def test_empty_texts_are_skipped_and_counted_and_a_special_spelling_stays_text(
    root, encode, jobs, refresh
):
    root.land("text/a.jsonl", jsonl(of_texts(["", None, "a <sep> b <eos>", *TEXTS])))
    assert refresh() == ""
    first = documents_in(root, "a.jsonl")[0]
    assert first == [*encode("a <sep> b <eos>"), SEP]
    assert min(first[:-1]) > SEP
    assert jobs[TextJob].summary()["skipped"] == 2


def test_the_column_can_be_named(root, encode, refresh):
    root.configure(text={"column": "body"}).land(
        "text/a.parquet",
        parquet(TABLE | {"body": TEXTS[::-1], "messages": [[{"role": "user"}]] * len(TEXTS)}),
    )
    assert refresh() == ""
    assert documents_in(root, "a.parquet")[0] == [*encode(TEXTS[-1]), SEP]


FAULTS = {
    "a.parquet: it has no column .*its columns are 'id', 'body'.*text.column": parquet(
        {"id": [1], "body": ["a"]}
    ),
    "a.jsonl, line 41: it has no column .*its columns are 'txt'": LINES + b'{"txt": "a"}\n',
    "a.jsonl, line 41: its 'text' is 7, which is not a string": LINES + b'{"text": 7}\n',
    r"a.parquet, row 0 \(from 0\): its 'text' is b'a', which": parquet({"text": [b"a"]}),
    "a.jsonl, line 40: it is not valid JSON, or is cut short": LINES[:-9],
    "a.json, line 1: .*one JSON object on each line": json.dumps(of_texts(), indent=1).encode(),
    "a.jsonl, line 41: its text is not valid UTF-8": LINES + b'{"text": "caf\xe9"}\n',
    "a.jsonl.gz: it is cut short or damaged": gzip.compress(LINES)[:-20],
    "a.jsonl.zst: it is cut short or damaged": compressed(LINES, "zstd")[:-20],
    "a.parquet: it is cut short or damaged": parquet(TABLE)[:-20],
    "a.arrow: it is cut short or damaged": arrow(TABLE)[:-200],
    "b.arrow: .*lacks the mark that ends": arrow(TABLE)[:-8],
    "a.jsonl, line 1: the record passes the limit of 1,000": jsonl(of_texts(["a" * 2000])),
    "a.txt.gz: it unpacks past the limit": gzip.compress(b" " * 10**6),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_bad_file_is_named_and_refuses_only_the_streams_that_would_read_it(
    root, jobs, refresh, monkeypatch, problem
):
    monkeypatch.setattr(limits, "MAX_RECORD_CHARACTERS", 1000)
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED_BYTES", 10**5)
    bad = root.land(f"text/{re.split('[:,]', problem)[0]}", FAULTS[problem])
    root.land("text/good/b.jsonl", LINES)
    assert re.search(problem, refresh())
    assert [path.name for path in (root / "tokenized").iterdir()] == ["good"]
    with pytest.raises(RejectedInputError, match=problem):
        LocalJob(jobs, tokens()).take(1)
    assert LocalJob(jobs, tokens(mix={"good": 1})).take(1)
    bad.unlink()
    assert refresh() == ""


def test_a_file_that_is_still_being_written_is_not_taken_for_a_bad_one(root, refresh):
    path = root.land("text/a.parquet", FORMS["web/a.parquet"][:500])
    assert refresh(unsettled=["a.parquet"]) == ""
    with open(path, "ab") as file:  # its writer has only paused
        assert refresh() == ""
        file.write(FORMS["web/a.parquet"][500:])
    assert refresh() == ""
    assert len(documents_in(root, "a.parquet")) == len(TEXTS)


def test_files_of_another_kind_are_named(root, refresh):
    root.land("text/a.csv", b"text\na\n")
    assert "files of other kinds: a.csv" in refresh()
