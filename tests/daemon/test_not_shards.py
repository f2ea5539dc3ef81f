"""Files that lie among shards and hold no tokens, and settings that name no file."""

import functools
import io
import json
import os
import resource
import struct
import sys

import numpy as np
import pytest

from shardfeed.daemon.jobs.shards.contents.layout import open_shard
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.problems import InputChangedError, InputError
from tests.support import shards, tokenizers
from tests.support.building import mentions
from tests.support.daemon import shardfeed
from tests.support.in_process import Jobs
from tests.support.real_text import KINDS, SEPARATORS, encoded
from tests.support.root import documents, flat, val_of
from tests.support.surveying import for_each_tokenizer, survey

DOCS = documents(1, 60)
RANDOM = np.random.default_rng(0)
NORMAL, MASK = RANDOM.standard_normal((300, 64)), RANDOM.random(5001) < 0.7
LABELS = np.where(MASK, RANDOM.integers(5, 50_000, len(MASK)), -100)


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def with_table(docs, config=b""):
    """The layout of litdata or, with a config, of MDS."""
    items = [np.array(doc, "<u2").tobytes() for doc in docs]
    offsets = 4 * (len(items) + 2) + len(config) + np.cumsum([0, *map(len, items)])
    table = struct.pack("<I", len(items)) + offsets.astype("<u4").tobytes()
    return table + config + b"".join(items)


def as_bfloat16(array):
    return (array.astype("<f4").view("<u4") >> 16).astype("<u2")


OTHERS = {
    "litdata": ({"chunk-0-0.bin": with_table(DOCS)}, "litdata"),
    "litdata, one item": ({"a.bin": with_table(DOCS[:1])}, "litdata"),
    "litdata, half copied": ({"a.bin": with_table(DOCS)[:900]}, "litdata"),
    "litdata, compressed": ({"chunk-0-0.zstd.bin": b"\x28\xb5\x2f\xfd" + bytes(60)}, "litdata"),
    "MDS": ({"a.bin": with_table(DOCS, json.dumps({"format": "mds"}).encode())}, "MDS"),
    "MDS, compressed": ({"shard.00000.mds.zstd": b"\x28\xb5\x2f\xfd" + bytes(60)}, "MDS"),
    "lit-llama": (
        {"a.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(flat(DOCS))) + val_of(DOCS)},
        "lit-llama",
    ),
    "a checkpoint": ({"pytorch_model.bin": b"PK\3\4" + val_of(DOCS)}, "zip"),
    "bytes of a mask": ({"a.npy": MASK.tobytes()}, "loss mask"),
    "a mask that begins with zeros": ({"a.npy": bytes(99_000) + MASK.tobytes()}, "loss mask"),
    "a saved mask": ({"a.npy": saved(MASK)}, "loss mask"),
    "a mask of integers": ({"a.npy": saved(MASK.astype(int))}, "loss mask"),
    "labels": ({"a.bin": LABELS.astype("<i4").tobytes()}, "loss mask"),
    "indexed labels": (shards.megatron([LABELS], "<i4", ending=()), "loss mask"),
    "saved floats": ({"a.npy": saved(NORMAL)}, "floats"),
    "saved bfloat16": ({"a.npy": saved(as_bfloat16(NORMAL).view("V2"))}, "floats"),
    "indexed floats": (shards.megatron(NORMAL, "<f8", ending=()), "floats"),
    **{
        f"{name} {dtype}": ({"a.bin": array.astype(dtype).tobytes()}, "floats")
        for name, array in (("signed", NORMAL / 30), ("positive", RANDOM.random(9000)))
        for dtype in ("float16", "float32", "float64")
    },
    "bfloat16": ({"a.bin": as_bfloat16(NORMAL).tobytes()}, "floats"),
}


def passed_over(jobs):
    rows = jobs.context.job(ShardsJob).status_sections()["passed_over"]
    return {name: row["reason"] for row in rows for name in row["files"]}


@pytest.mark.parametrize("kind", OTHERS)
def test_it_is_named_and_never_served(root, kind):
    files, word = OTHERS[kind]
    for dtype in ("uint16", "uint32"):
        result, _ = survey(root, files, documents=0, dtype=dtype)
        assert (result.shard, word in result.not_a_shard) == (None, True)


@for_each_tokenizer
def test_text_is_taken_for_nothing_else(root, name):
    for kind in KINDS:
        tokens = flat(encoded(name, kind), SEPARATORS[name])
        for dtype in ("uint16", "uint32"):
            for start, length in ((0, None), (1, 40), (333, 700)):
                files = {"a.bin": np.array(tokens[start:][:length], dtype).tobytes()}
                assert survey(root, files, documents=0, dtype=dtype)[0].shard


def test_ids_that_begin_as_a_table_of_offsets_would_are_tokens(root):
    assert survey(root, shards.raw([[1, 12, 500], *DOCS], "<u4"), dtype="uint32")[0].shard


def test_ids_that_were_saved_as_floats_are_an_error(root):
    with pytest.raises(InputError, match="as integers"):
        survey(root, shards.raw(DOCS, "<f4"))


def test_masks_are_known_by_their_names_whatever_they_hold(root):
    masks = ["labels_mask_part_0000.npy", "chat_messages_label_document.bin"]
    for name in (*masks, "a.bin"):
        root.shard(name, DOCS)
    with Jobs(root) as jobs:
        jobs.run()
        assert (root.val, passed_over(jobs)) == (val_of(DOCS), dict.fromkeys(masks, "a loss mask"))


@pytest.mark.parametrize("form", [shards.npy, shards.llmc])
def test_only_zeros_may_follow_what_a_header_counts(root, form):
    ((name, data),) = form(DOCS).items()
    result, head = survey(root, {name: data + bytes(3 << 20)})
    assert (head, result.shard.tokens) == (val_of(DOCS[:5]), len(flat(DOCS)))
    with pytest.raises(InputError, match="bytes follow"):
        survey(root, {name: data + bytes(3 << 20) + b"\7\0"})


@pytest.mark.parametrize("include", [[], ["*"]])
def test_the_files_of_a_set_and_of_the_tokenizer_are_not_listed(root, include):
    root.configure(shards={"dir": ".", "include": include}, bpe={"encoder_path": False})
    root.shard("a.bin", DOCS)
    root.calibration()
    tokenizers.save(root, tokenizers.byte_level())
    root.land("tokenizer/pytorch_model.bin", b"PK\3\4" + val_of(DOCS))
    root.land("old/v5_tokenize.txt", b"2 9 9\n")
    with Jobs(root) as jobs:
        jobs.run(until="export_table")
        assert {*passed_over(jobs)} - {"shardfeed.toml"} == {"old/v5_tokenize.txt"}
        assert root.val == val_of(DOCS)


def test_an_entry_that_matches_nothing_is_named(root):
    exclude = ["b.bin", "*.md", "README*", "*.jsonl", "odl/*"]
    root.configure(
        shards={"exclude": exclude, "include": ["*.pt", "*.pkl"]}, val={"docs_per_source": 5}
    )
    for name in ("a.pt", "b.bin", "README.md", "z.jsonl", *(f"{n}.csv" for n in range(30))):
        root.shard(name, DOCS)
    with Jobs(root) as jobs:
        jobs.run()
        lines = jobs.problems.splitlines()
        assert len(lines) == 2
        assert mentions(jobs.problems, "shards.exclude", "odl/*")
        assert mentions(jobs.problems, "shards.include", "*.pkl")


def test_a_folder_that_was_set_is_named_until_it_exists(root):
    with Jobs(root.configure(shards={"dir": "tokenised"})) as jobs:
        jobs.run()
        assert mentions(jobs.problems, "shards.dir", "tokenised does not exist")
        (root / "tokenised").mkdir()
        jobs.wait(11).scan().run()
        assert jobs.problems == ""


def test_a_shard_that_is_cut_while_it_is_read_has_changed(root):
    docs = root.shard("a.bin", documents(1, 99, longest=2000))
    with open_shard(root / "tokenized/a.bin", "uint16") as file:
        os.truncate(file.path, len(val_of(docs[:2])))
        with pytest.raises(InputChangedError):
            file.read_bytes(0, file.size)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_shard_that_is_larger_than_the_address_space_is_read(root):
    with open(root / "tokenized/a.bin", "wb") as file:
        file.write(val_of(DOCS))
        file.seek(3 << 30)
        file.write(val_of(DOCS))
    root.configure(val={"docs_per_source": 5})
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (2 << 30, 2 << 30))
    assert shardfeed("build", root, preexec_fn=limit).returncode == 0
    assert root.val == val_of(DOCS[:5])
