"""Calibration sets in parts: each form of part, how rows are framed, how a set grows, and bad parts."""

import json
import os
import re
import shutil

import numpy as np
import pyarrow as pa
import pytest
from tokenizers import processors

from shardfeed import RejectedInputError, UsageError
from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.jobs.retention import RetentionJob
from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from tests.support import tokenizers
from tests.support.in_process import Jobs
from tests.support.raw_files import (
    TEXTS,
    arrow,
    jsonl,
    npy,
    of_texts,
    parquet,
    with_hubs_tokenizer,
    with_tokenizer,
)
from tests.support.root import BOS, EOS, PAD
from tests.support.streaming import LocalJob

pytestmark = pytest.mark.slow
VECTORS, QUERIES = np.random.default_rng(0).integers(-9, 9, (2, len(TEXTS), 6)).astype(np.float32)
LINES = jsonl(of_texts())


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def table(rows=slice(None), vectors=VECTORS, **more):
    return parquet({"text": TEXTS[rows], "embedding": vectors[rows].tolist(), **more})


def safetensors(data, dtype):
    header = {
        "embeddings": {"dtype": dtype, "shape": VECTORS.shape, "data_offsets": [0, data.nbytes]}
    }
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data.tobytes()


def stream(jobs, name="t", world_size=1, **options):
    return LocalJob(jobs, CalibrationSettings((name,), 300, 0, 65_536, 1, **options), world_size)


def samples_in(steps):
    """Return each sample's row without its padding, its embedding and its role, in the order of `idx`."""
    found = {}
    for arrays in (rank.arrays for step in steps for rank in step if rank.weight):
        keys = "idx", "tokenized", "eos_pos", "embedding", "is_query"
        for idx, row, last, vector, is_query in zip(*map(arrays.get, keys), strict=True):
            assert idx not in found
            found[int(idx)] = row[: last + 1].tolist(), vector, bool(is_query)
    return dict(sorted(found.items()))


def rows_in(steps):
    return [row for row, _, _ in samples_in(steps).values()]


def typed(kind):
    return pa.array(VECTORS.tolist(), kind)


FORMS = {
    "list": {"a.parquet": table()},
    "large": {"a.parquet": parquet({"text": TEXTS, "emb": typed(pa.large_list(pa.float32()))})},
    "fixed": {"a.arrow": arrow({"text": TEXTS, "label": typed(pa.list_(pa.float32(), 6))})},
    "classes": {"a.parquet": parquet({"text": TEXTS, "label": range(40), "emb": VECTORS.tolist()})},
    "npy": {"a.jsonl": LINES, "a.npy": npy(VECTORS.astype(np.float16)), "notes.json": b"{\n}"},
    "fortran": {"a.parquet": parquet({"text": TEXTS}), "a.npy": npy(np.asfortranarray(VECTORS))},
    "float32": {"a.jsonl": LINES, "a.safetensors": safetensors(VECTORS, "F32")},
    "bfloat16": {
        "a.jsonl": LINES,
        "a.safetensors": safetensors(VECTORS.view("<u2")[:, 1::2], "BF16"),
    },
    "many": {f"{at:02}.parquet": table(slice(at, at + 2)) for at in range(0, 40, 2)},
}


def test_every_form_gives_the_same_samples(root, encode, jobs, refresh):
    for name, files in FORMS.items():
        for file, data in files.items():
            root.land(f"sets/{name}/{file}", data)
    assert refresh() == ""
    for name in FORMS:
        rows, vectors, roles = zip(*samples_in(stream(jobs, name, 3).take()).values(), strict=True)
        assert (list(rows), any(roles)) == (list(map(encode, TEXTS)), False), name
        np.testing.assert_allclose(vectors, unit(VECTORS), atol=1e-6)
    with pytest.raises(UsageError, match="one vector for each text"):
        stream(jobs, "list", role="query").take()


def test_two_vectors_and_named_columns(root, jobs, refresh):
    pair = {"query_embedding": QUERIES.tolist(), "doc_embedding": VECTORS.tolist()}
    root.land("sets/t/a.parquet", parquet({"text": TEXTS, "body": [[7, 8]] * 40, **pair}))
    refresh()
    _, vectors, roles = zip(*samples_in(stream(jobs).take()).values(), strict=True)
    assert 0 < sum(roles) < 40
    np.testing.assert_allclose(
        vectors, unit(np.where(np.c_[list(roles)], QUERIES, VECTORS)), atol=1e-6
    )
    root.configure(
        calibration={"text_column": "body", "embedding_column": "query_embedding", "dim": 4}
    )
    assert refresh() == ""
    rows, vectors, _ = zip(*samples_in(stream(jobs).take()).values(), strict=True)
    assert set(map(tuple, rows)) == {(7, 8)}
    np.testing.assert_allclose(vectors, unit(QUERIES[:, :4]), atol=1e-6)


def test_rows_are_framed_as_the_tokenizer_frames_them_unless_a_setting_says_otherwise(
    root, jobs, refresh
):
    tokenizer = tokenizers.byte_level()
    specials = [("<bos>", BOS), ("<eos>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A <eos>", special_tokens=specials
    )
    texts = list(map(with_tokenizer(root, tokenizer, pad_token="<unk>"), TEXTS))
    root.land("sets/t/a.parquet", table(slice(20)))
    ids = [[BOS, *text, EOS] for text in texts[20:]]
    root.land("sets/t/b.parquet", parquet({"input_ids": ids, "emb": VECTORS[20:].tolist()}))
    assert refresh() == ""
    assert rows_in(steps := stream(jobs).take()) == [[BOS, *text, EOS] for text in texts]
    assert 3 in np.concatenate([step.arrays["tokenized"][:, -1] for (step,) in steps])
    cut = stream(jobs, doc_prefix=(9, 9), max_length=20).take()
    assert rows_in(cut) == [[*[9, 9, *text][:19], EOS] for text in texts]
    root.configure(calibration={"doc_prefix": [], "pad": PAD})
    refresh()
    assert rows_in(stream(jobs).take()) == [[*text, EOS] for text in texts]


def test_the_rows_of_a_real_tokenizer(root, jobs, refresh):
    tokenizer = with_hubs_tokenizer(root, "google-bert/bert-base-uncased")
    root.land("sets/t/a.parquet", table())
    assert refresh() == ""
    assert rows_in(stream(jobs).take()) == tokenizer(TEXTS)["input_ids"]


def test_ids_need_no_tokenizer_and_texts_do(root, jobs, refresh):
    shutil.rmtree(root / "tokenizer")
    ids = [[2, *range(5, 6 + row)] for row in range(40)]
    padded = {
        "input_ids": [[*row, *[2] * (50 - len(row))] for row in ids],
        "attention_mask": [[at < len(row) for at in range(50)] for row in ids],
    }
    root.land("sets/t/a.parquet", parquet({**padded, "emb": VECTORS.tolist()}))
    root.land("sets/texts/a.parquet", table())
    assert "there is no tokenizer here" in refresh()
    assert rows_in(stream(jobs).take()) == ids


def test_a_part_is_built_alone_and_joins_at_the_next_epoch(root, jobs, refresh):
    root.land("sets/t/a.parquet", table(slice(30)))
    refresh()
    steps, stored = (running := stream(jobs)).take(1), root.stored("part")
    root.land("sets/t/b.parquet", table(slice(30, 40)))
    jobs.read.clear()
    refresh()
    assert (jobs.read, len(root.stored("part"))) == ({"t/b.parquet"}, len(stored) + 1)
    running.resume()
    assert list(samples_in(steps + running.take())) == list(range(30))
    assert list(samples_in(running.take(epochs=2))) == list(range(40))


def test_splits_weights_and_unusable_rows(root, jobs, refresh):
    vectors = VECTORS.tolist()
    vectors[0], vectors[33] = None, [0] * 6
    for name, rows in (("a", slice(25)), ("b", slice(25, 40))):
        root.land(f"sets/t/{name}.parquet", parquet({"text": TEXTS[rows], "emb": vectors[rows]}))
    root.land("sets/whole/a.parquet", table())
    assert "b.parquet, row 8 (from 0): 1 of 15 rows lack" in refresh()
    usable = set(range(40)) - {0, 33}
    assert set(samples_in(stream(jobs).take())) == usable
    train, val = (
        set(samples_in(stream(jobs, holdout=0.3, split=one).take())) for one in ("train", "val")
    )
    assert (train | val, train & val) == (usable, set())
    assert val == usable & set(samples_in(stream(jobs, "whole", holdout=0.3, split="val").take()))
    mixed = CalibrationSettings(("t", "whole"), 300, 0, 65_536, 1, weights=(38, 40))
    assert set(samples_in(LocalJob(jobs, mixed).take())) == usable | set(range(40, 80))


RAGGED = [*VECTORS[:-1].tolist(), [1.0] * 5]
FAULTS = {
    "b.parquet: it has no column 'embedding', .*its columns are 'text', 'vec'": {
        "b.parquet": parquet({"text": TEXTS, "vec": VECTORS.tolist()})
    },
    "b.parquet: it has no column 'text' or 'input_ids'.*calibration.text_column": {
        "b.parquet": parquet({"body": TEXTS, "emb": VECTORS.tolist()})
    },
    r"row 39 \(from 0\): its 'emb' is 5 wide": {
        "b.parquet": parquet({"text": TEXTS, "emb": RAGGED})
    },
    "b.parquet: it has one vector of width 3 .*other parts": {
        "b.parquet": table(vectors=VECTORS[:, :3])
    },
    "b.npy: it has 39 rows, and b.jsonl has 40 texts": {
        "b.jsonl": LINES,
        "b.npy": npy(VECTORS[1:]),
    },
    "b.npy: it is cut short": {"b.jsonl": LINES, "b.npy": npy(VECTORS)[:-4]},
    "b.safetensors: its header is cut short": {"b.jsonl": LINES, "b.safetensors": b"\x09\0\0"},
    "b.parquet: it is cut short": {"b.parquet": table()[:-9]},
    "holds lists of uint8": {
        "b.parquet": parquet({"text": ["a"], "emb": pa.array([[1] * 6], pa.list_(pa.uint8()))})
    },
    "holds -100, which is not a token id": {
        "b.parquet": parquet({"input_ids": [[-100]], "emb": [[1.0] * 6]})
    },
    "would lose 40 of its 80 samples": {"b.parquet": table(vectors=VECTORS * np.nan)},
    "b.npy: it has no texts of the same stem": {"b.npy": npy(VECTORS)},
    "not clear which of": {"b.jsonl": LINES, "b.parquet": table(), "b.npy": npy(VECTORS)},
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_bad_part_refuses_new_streams_and_stops_none(root, jobs, refresh, problem):
    root.land("sets/t/a.parquet", table())
    refresh()
    (running := stream(jobs)).take()
    for name, data in FAULTS[problem].items():
        root.land(f"sets/t/{name}", data)
    jobs.wait(100)
    assert re.search(problem, refresh())
    with pytest.raises(RejectedInputError, match=problem):
        stream(jobs).take()
    assert len(samples_in(running.take(epochs=2))) == 40
    for name in FAULTS[problem]:
        (root / "sets/t" / name).unlink()
    assert refresh() == ""


def test_a_matrix_is_never_paired_with_texts_of_another_version(root, encode, jobs, refresh):
    root.land("sets/t/a.jsonl", LINES)
    assert refresh() == ""  # its matrix may be on its way
    root.land("sets/t/a.npy", npy(VECTORS))
    refresh()
    root.land("sets/t/a.jsonl", jsonl(of_texts(TEXTS[::-1])))
    assert (refresh(), rows_in(stream(jobs).take())[0]) == ("", encode(TEXTS[0]))
    jobs.wait(100).run()
    assert "a.npy: it did not change with the part's other file" in jobs.problems
    root.land("sets/t/a.npy", npy(VECTORS[::-1]))
    assert (refresh(), rows_in(stream(jobs).take())[0]) == ("", encode(TEXTS[-1]))


def test_a_part_that_is_still_being_written_is_not_taken_for_a_bad_one(root, jobs, refresh):
    with open(root.land("sets/t/a.parquet", table()[:300]), "ab") as file:
        assert refresh() == ""
        file.write(table()[300:])
    assert (refresh(), len(samples_in(stream(jobs).take()))) == ("", 40)


def test_a_stream_keeps_its_version_when_the_tokenizer_changes(root, encode, jobs, refresh):
    root.land("sets/t/a.parquet", table())
    refresh()
    (running := stream(jobs)).take()
    other = with_tokenizer(root, tokenizers.byte_level("other words entirely"))
    refresh()
    assert rows_in(running.take(epochs=2)) == list(map(encode, TEXTS))
    assert rows_in(stream(jobs).take()) == list(map(other, TEXTS))


def test_parts_expire_with_the_last_version_that_has_them_and_a_damaged_one_is_rebuilt(
    root, encode
):
    for name, data in FORMS["many"].items():
        root.land(f"sets/t/{name}", data)
    with Jobs(root, kinds=[RetentionJob, CalibrationJob]) as jobs:
        jobs.refresh()
        first = stream(jobs).take(1) and jobs.versions["t"]
        (root / "sets/t/00.parquet").unlink()
        jobs.refresh()
        for days, parts in ((13, 20), (13, 20), (15, 19)):
            jobs.wait(days * 86_400).refresh()
            assert len(root.stored("part")) == parts
            if parts == 20:
                assert LocalJob(jobs, stream(jobs).settings, snapshot=first).take(1)
        os.truncate(root.stored("part")[0], 0)
        with pytest.raises(DamagedObjectError):
            stream(jobs).take()
        jobs.wait(60).refresh()
        assert len(samples_in(stream(jobs).take())) == 38
