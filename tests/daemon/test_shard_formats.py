"""The builder's survey of one shard, in each format and with each fault."""

import gzip
import io
import os
import random
import struct

import numpy as np
import pytest

from shardfeed.daemon.jobs.shards.contents.head import MAX_DOCUMENT_TOKENS
from shardfeed.daemon.problems import InputError
from tests.support import shards
from tests.support.building import build
from tests.support.commands import build_in_process, shardfeed_in_process
from tests.support.root import SEP, documents, flat, val_of
from tests.support.surveying import survey

DOCS = documents(1, 12, vocabulary=30_000)
SMALL = documents(2, 12, vocabulary=120)
FORMS = {
    "raw": shards.raw(DOCS),
    "raw as .npy": shards.raw(DOCS, name="a.npy"),
    "raw with no ending": shards.raw(DOCS, name="a"),
    "llm.c": shards.llmc(DOCS),
    "llm.c uint32": shards.llmc(DOCS, "<u4"),
    "npy": shards.npy(DOCS),
    "npy int64 as .bin": shards.npy(DOCS, "<i8", "a.bin"),
    "npy big-endian": shards.npy(DOCS, ">i4"),
    "Megatron": shards.megatron(DOCS),
    "Megatron int32, no separators": shards.megatron(DOCS, "<i4", ending=()),
    "Megatron int16, sentences": shards.megatron(DOCS, "<i2", sentences=True),
    "Megatron int64, two separators": shards.megatron(DOCS, "<i8", ending=(SEP, SEP)),
    "NeoX, merged": shards.megatron(DOCS, bounds=[0]),
    "fairseq": shards.fairseq(DOCS),
    "OLMo": shards.olmo(DOCS),
    "fairseq uint32": shards.fairseq(DOCS, "<u4"),
    "datatrove, chunks": shards.datatrove(DOCS, name="00000_00000_chunk_shuffled.ds", chunk=16),
    "datatrove": shards.datatrove(DOCS),
    "datatrove uint32": shards.datatrove(DOCS, "<u4"),
    "datatrove, CRLF and a pipe in the name": shards.datatrove(
        DOCS, "<u4", "\ufeffa|b|{width}\r\n9"
    ),
    "datatrove, no width": shards.datatrove(DOCS, "<u4", "gpt2\n9"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_head(root, form):
    result, head = survey(root, FORMS[form])
    assert head == val_of(DOCS[:5])
    assert result.warnings == ()


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_megatron_bytes(root, dtype):
    assert survey(root, shards.megatron(SMALL, dtype))[1] == val_of(SMALL[:5])


@pytest.mark.slow
def test_all_formats_side_by_side_give_the_same_val(root):
    for number, files in enumerate(FORMS.values()):
        shards.put(root, {f"{number:02}/{name}": data for name, data in files.items()})
    assert "same documents" in build(root)
    assert root.val == val_of(*[DOCS] * len(FORMS))


@pytest.mark.parametrize(("form", "name", "dtype"), [
    ("raw", "raw", "uint16"), ("llm.c uint32", "llm.c", "uint32"), ("npy big-endian", "npy", "int32"),
    ("Megatron", "Megatron", "uint16"), ("datatrove uint32", "datatrove", "uint32"),
    ("fairseq uint32", "fairseq", "uint32"),
])  # fmt: skip
def test_inspect(root, form, name, dtype):
    shards.put(root, FORMS[form])
    output = shardfeed_in_process("inspect", root / "tokenized" / next(iter(FORMS[form]))).stdout
    first = " ".join(map(str, DOCS[0][:3]))
    for line in (
        f"Format: {name}",
        f"Dtype: {dtype}",
        f"Tokens: {len(flat(DOCS))}",
        "separator: 4",
        first,
    ):
        assert line in output


def test_empty_documents_are_skipped_and_an_unterminated_one_dropped(root):
    result, head = survey(
        root, {"a.bin": np.array([4, 4, 70, 80, 4, 4, 90, 4, 50], "<u2").tobytes()}
    )
    assert head == val_of([[70, 80], [90]])
    assert result.shard.held_out == result.shard.tokens


def test_separators_before_documents_leave_fragments_at_both_ends(root):
    files = shards.llmc(None, tokens=[60, 61, SEP, *flat(DOCS[:3]), 62, 63])
    assert survey(root, files, before=True)[1] == val_of(DOCS[:3])
    assert "separator_position" in str(survey(root)[0].warnings[0])


def test_the_index_wins_over_separators(root):
    docs = [[70, SEP, 80], [], [90]]
    assert survey(root, shards.megatron(docs, ending=()))[1] == val_of([[70, SEP, 80], [90]])


def test_long_documents_cross_read_boundaries(root):
    docs = [[77] * length for length in (16_383, 1, 32_768, 70_000, 5, 5)]
    result, head = survey(root, shards.raw(docs))
    assert head == val_of(docs[:5])
    assert result.shard.held_out == len(flat(docs[:5]))


def test_a_sound_index_above_4_gib(root):
    lengths = [len(doc) for doc in DOCS] + [2**30] * 3
    shards.put(root, {"a.idx": shards.megatron_index(lengths, range(len(lengths) + 1))})
    with open(root / "tokenized" / "a.bin", "wb") as file:
        file.write(shards.megatron(DOCS, ending=())["a.bin"])
        file.seek(2 * sum(lengths) - 2)
        file.write(b"\7\0")
    result, head = survey(root)
    assert (head, result.shard.tokens) == (val_of(DOCS[:5]), sum(lengths))


def changed(files, name, change):
    return {**files, name: change(files[name])}


def saved(array):
    np.save(file := io.BytesIO(), array)
    return {"a.npy": file.getvalue()}


def with_offsets(offsets):
    return {
        "a.bin": bytes(range(1, 13)),
        "a.idx": shards.megatron_index([2, 2, 2], range(4), offsets=offsets),
    }


FAULTS = {
    "uint32 read as uint16": (shards.raw(DOCS, "<u4"), ["a.bin", "shards.dtype", "uint32"]),
    "large uint32 read as uint16": (
        shards.raw(documents(3, 9, 40, 262_144), "<u4"),
        ["shards.dtype"],
    ),
    "a token too large": (shards.npy([[70, 70_000]], "<u4"), ["70000", "shards.dtype", "token 1"]),
    "a negative token": (shards.npy([[70, -1]], "<i4"), ["-1"]),
    "no separator": (
        {"a.bin": np.array(flat(DOCS, 50_256), "<u2").tobytes()},
        ["a.bin", "shards.separator = 4", "likely separator is 50256"],
    ),
    "only separators": (shards.raw([[], []]), ["no whole document"]),
    "odd length": (changed(FORMS["raw"], "a.bin", lambda data: data[:-1]), ["cut short"]),
    "llm.c cut": (changed(FORMS["llm.c"], "a.bin", lambda data: data[:-2]), ["cut short"]),
    "llm.c header cut": (changed(FORMS["llm.c"], "a.bin", lambda data: data[:100]), ["cut short"]),
    "llm.c version": (
        changed(FORMS["llm.c"], "a.bin", lambda d: d[:4] + b"\x09" + d[5:]),
        ["version 9"],
    ),
    "npy cut": (changed(FORMS["npy"], "a.npy", lambda data: data[:-2]), ["cut short"]),
    "npy header cut": (changed(FORMS["npy"], "a.npy", lambda data: data[:40]), ["cut short"]),
    "npy floats": (saved(np.arange(9.0)), ["float64", "as integers"]),
    "npy objects": (saved(np.array([[1], [1, 2]], object)), ["object"]),
    "Megatron cut": (
        changed(FORMS["Megatron"], "a.bin", lambda data: data[:-2]),
        ["cut short", "a.idx"],
    ),
    "Megatron index cut": (
        changed(FORMS["Megatron"], "a.idx", lambda d: d[:-1]),
        ["a.idx", "cut short"],
    ),
    "Megatron index stale": (
        changed(FORMS["Megatron"], "a.bin", lambda d: d * 2),
        ["a.idx", "covers"],
    ),
    "Megatron floats": (shards.megatron(DOCS, "<f8"), ["a.bin", "float64", "as integers"]),
    "offsets go backwards": (with_offsets([0, 8, 4]), ["a.idx", "backwards"]),
    "offsets overflowed": (with_offsets([0, 4, -(2**31)]), ["a.idx", "sequence 2"]),
    "datatrove cut": (changed(FORMS["datatrove"], "a.ds", lambda data: data[:-2]), ["cut short"]),
    "datatrove backwards": (
        changed(FORMS["datatrove"], "a.ds.index", lambda data: data[8:16] + data[:8] + data[16:]),
        ["a.ds.index", "backwards"],
    ),
    "datatrove width": (shards.datatrove(DOCS, metadata="gpt2|3"), ["a.ds.metadata", "line 1"]),
    "fairseq cut": (changed(FORMS["fairseq"], "a.bin", lambda data: data[:-2]), ["cut short"]),
    "fairseq's lazy index": (
        {**FORMS["raw"], "a.idx": b"TNTIDX\0\0" + bytes(48)},
        ["a.idx", "fairseq", "--dataset-impl mmap"],
    ),
    "int64 with no header": (shards.raw(DOCS, "<i8"), ["int64", "shards.dtype", "numpy.save"]),
    "gzip": (changed(FORMS["raw"], "a.bin", gzip.compress), ["gzip"]),
    "Git LFS": ({"a.bin": b"version https://git-lfs.github.com/spec/v1\n"}, ["git lfs pull"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(root, fault):
    files, words = FAULTS[fault]
    with pytest.raises(InputError) as caught:
        survey(root, files)
    assert [word for word in words if word not in str(caught.value)] == []


def test_uint16_read_as_uint32(root):
    data = shards.raw(DOCS + DOCS)["a.bin"]
    for length in (len(data), len(data) - 2):
        for separator in (SEP, 128_001):
            with pytest.raises(InputError, match=r'Set shards\.dtype = "uint16"'):
                survey(root, {"a.bin": data[:length]}, dtype="uint32", separator=separator)


def test_large_ids_are_not_taken_for_two_small_ones(root):
    for docs in (documents(3, 99, 40, 2**31), [list(range(9**9, 9**9 + 500))] * 5):
        assert survey(root, shards.raw(docs, "<u4"), dtype="uint32")[1] == val_of(
            docs[:5], dtype="<u4"
        )


def test_uint32_with_no_low_id_read_as_uint16(root):
    docs = [[100_000 + 4 * token for token in doc] for doc in documents(3, 40, 40, 30_000)]
    with pytest.raises(InputError, match=r'Set shards\.dtype = "uint32"'):
        survey(root, shards.raw(docs, "<u4"))


def test_chunks_with_no_separators_stand_for_documents(root):
    files = shards.datatrove([[70] * 9], name="a_chunk_shuffled.ds", chunk=4)
    files["a_chunk_shuffled.ds"] = np.arange(70, 80, dtype="<u2").tobytes()
    assert survey(root, files)[1] == val_of([[70, 71, 72, 73], [74, 75, 76, 77], [78, 79]])


@pytest.mark.parametrize("how", [{"sentences": True}, {"bounds": [0]}])
def test_an_index_is_followed_past_its_first_thousands_of_entries(root, how):
    docs = documents(4, 3000, 6)
    assert survey(root, shards.megatron(docs, **how), documents=9999)[1] == val_of(
        docs, per_source=9999
    )


@pytest.mark.parametrize(
    ("start", "limit"), [([], "search limit"), ([70, SEP], "a document passes")]
)
def test_the_search_for_a_separator_has_a_limit(root, start, limit):
    with open(root / "tokenized" / "a.bin", "wb") as file:
        file.write(np.array([*start, *range(300, 400)], "<u2").tobytes())
        file.seek(2**40)
        file.write(b"\4\0")
    with pytest.raises(InputError, match=limit) as caught:
        survey(root)
    assert f"{MAX_DOCUMENT_TOKENS:,}" in str(caught.value)


def test_a_shard_that_val_does_not_match_needs_no_separator(root):
    result, head = survey(root, {"a.bin": np.arange(300, 400, dtype="<u2").tobytes()}, documents=0)
    assert (result.shard.tokens, result.shard.held_out, head) == (100, 0, None)


def test_a_tail_of_zeros_is_unfinished(root):
    result, head = survey(root, changed(FORMS["raw"], "a.bin", lambda data: data + bytes(20_000)))
    assert (result.unfinished, result.shard, head) == (True, None, val_of(DOCS[:5]))
    assert survey(root, documents=100)[1] is None
    assert survey(root, allow_zero_tail=True)[0].shard is not None


def test_other_files_are_not_shards_and_no_error(root):
    others = "README.md a.json a.tmp a.bin.part .a.bin.x1y2z3 .cache/a.bin a_unshuffled.ds a.bin~ lone.idx"
    shards.put(root, dict.fromkeys(others.split(), FORMS["raw"]["a.bin"]))
    shards.put(root, {"empty.bin": b"", "LICENSE": b"Some words.\n"})
    for magic in (20240522, 20240326, 20240803, 20240327, 20240527, 20240328):
        shards.put(root, {f"{magic}.bin": struct.pack("<i", magic) + FORMS["raw"]["a.bin"]})
    os.mkfifo(root / "tokenized" / "pipe.bin")
    root.shard("real.bin", SMALL)
    assert build_in_process(root) == ""
    assert root.val == val_of(SMALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["raw", "llm.c", "npy", "Megatron int16, sentences", "fairseq", "datatrove"]
)
def test_a_cut_or_altered_file_gives_a_result_or_a_rejection(root, form):
    chance, outcomes = random.Random(form), set()
    for _ in range(150):
        name = chance.choice(list(FORMS[form]))
        data = bytearray(FORMS[form][name])
        if chance.random() < 0.3:
            del data[chance.randrange(1, len(data)) :]
        for _ in range(chance.randrange(4)):
            data[chance.randrange(min(len(data), chance.choice([40, 130, 9999])))] = (
                chance.randrange(256)
            )
        try:
            survey(root, {**FORMS[form], name: bytes(data)})
            outcomes.add("result")
        except InputError:
            outcomes.add("rejection")
    assert outcomes == {"result", "rejection"}
