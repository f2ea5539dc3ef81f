"""Loss masks: each layout, in token streams and in validation, and the ways in which one can be wrong."""

import gzip
import io
import re

import numpy as np
import pytest

from shardfeed import NotReadyError, RejectedInputError
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.protocol.streams.validation.settings import ValidationSettings
from tests.support import shards
from tests.support.root import SEP, flat, val_of
from tests.support.streaming import (
    LocalJob,
    column,
    ids_in,
    numbered,
    targets_in,
    targets_of,
    tokens,
)

DOCS = numbered(1000, [9, 30, 70, 17] * 8)
PLAIN = numbered(5000, [30] * 30)


def is_trained(token):
    return token % 5 > 1


IDS = np.array(flat(DOCS))
MASK = is_trained(IDS)


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


LAYOUTS = {
    "OLMo": shards.olmo(DOCS, mask=MASK),
    "OLMo with headers": shards.npy(DOCS, name="token_ids_0.npy")
    | {"labels_mask_0.npy": saved(MASK)},
    "datatrove": shards.datatrove(DOCS) | {"a.ds.loss": MASK.tobytes()},
    "GPT-NeoX": shards.neox(DOCS, MASK),
    "GPT-NeoX in 16 bits": shards.neox(DOCS, MASK, "<i2"),
}


@pytest.fixture
def jobs(root, start_jobs):
    root.configure(shards={"separator": SEP}, val={"docs_per_source": 5})
    return start_jobs(ShardsJob)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mask_decides_the_targets_of_training_and_of_validation(root, jobs, layout):
    shards.put(root, LAYOUTS[layout])
    jobs.refresh()
    assert (root.val, jobs.problems) == (val_of(DOCS[:5]), "")
    assert jobs[ShardsJob].status_sections()["passed_over"] == []
    assert targets_in(LocalJob(jobs, tokens(pack=True), 2).take()) == targets_of(
        DOCS[5:], is_trained
    )
    packed = LocalJob(jobs, ValidationSettings(32, 2, pack=True), 2).take()
    assert targets_in(packed) == targets_of(DOCS[:5], is_trained)
    windows = LocalJob(jobs, ValidationSettings(8, 3), 2).take()
    head = IDS[1 : len(flat(DOCS[:5]))]
    assert (
        column(windows, "tokens")[:, 1:][column(windows, "mask")].tolist()
        == head[is_trained(head)].tolist()
    )
    for step in packed + windows:
        counts = np.array([rank.arrays["mask"].sum() for rank in step])
        assert [rank.weight for rank in step] == pytest.approx(2 * counts / counts.sum())
    with pytest.raises(
        RejectedInputError, match=r"loss mask leaves out tokens of .*Pass pack=True"
    ):
        LocalJob(jobs, tokens()).take(1)


def test_a_mask_changes_the_version_of_val_bin_and_not_its_bytes(root, jobs):
    shards.put(root, shards.datatrove(DOCS))
    jobs.refresh()
    before = root.val, jobs.versions["val.bin"]
    root.land("tokenized/a.ds.loss", np.ones(len(IDS), bool).tobytes())
    jobs.refresh()
    assert (root.val, jobs.versions["val.bin"]) == before
    assert LocalJob(jobs, tokens()).take(1)
    root.land("tokenized/a.ds.loss", MASK.tobytes())
    jobs.refresh()
    assert (root.val == before[0], jobs.versions["val.bin"] == before[1]) == (True, False)


def test_one_masked_token_that_no_sample_sees_refuses_windows(root, jobs):
    mask = np.ones(len(flat(DOCS * 200)), bool)
    mask[5000] = False
    shards.put(root, shards.datatrove(DOCS * 200) | {"a.ds.loss": mask.tobytes()})
    jobs.refresh()
    with pytest.raises(RejectedInputError, match="pack=True"):
        LocalJob(jobs, tokens()).take(1)


def test_windows_leave_out_a_masked_shard_that_lands_later_or_that_no_key_reads(root, jobs):
    root.shard("plain.bin", PLAIN)
    jobs.refresh()
    stream = LocalJob(jobs, tokens(refresh=2))
    stream.take(1)
    shards.put(root, LAYOUTS["OLMo"])
    jobs.refresh()
    for one in (stream, LocalJob(jobs, tokens(mix={"plain*": 1}))):
        assert min(ids_in(one.take(epochs=2))) > 5000


def test_windows_leave_out_a_masked_shard_that_a_new_mix_first_matches_in_mid_epoch(root, jobs):
    root.shard("plain.bin", PLAIN)
    shards.put(root, LAYOUTS["OLMo"])
    jobs.refresh()
    stream = LocalJob(jobs, tokens(mix={"plain*": 1}))
    stream.take(1)
    stream.resume(tokens())
    assert min(ids_in(stream.take())) > 5000


def test_equal_tokens_under_other_masks_are_other_shards(root, jobs):
    for name, mask in (("a", MASK), ("b", ~MASK), ("c", MASK)):
        shards.put(
            root, shards.raw(DOCS, name=f"{name}.bin") | {f"{name}.bin.loss": mask.tobytes()}
        )
    jobs.refresh()
    assert targets_in(LocalJob(jobs, tokens(pack=True)).take()) == targets_of(DOCS[5:])


def test_a_mask_that_is_written_again_under_the_same_stamp_is_read_again(root, jobs):
    shards.put(root, LAYOUTS["OLMo"])
    jobs.refresh()
    jobs.read.clear()
    jobs.refresh(rewritten=["labels_mask_part_0000.npy"])
    assert jobs.read == {"token_ids_part_0000.npy"}


LABELS = np.where(MASK, IDS, -100).astype("<i4")
FAULTS = {
    "a.ds.loss: this loss mask has 1,039 entries, and a.ds has 1,040 tokens": {
        "a.ds.loss": MASK[1:]
    },
    "a.ds.loss: this loss mask has 0 entries": {"a.ds.loss": MASK[:0]},
    "a.ds.loss, token 0: it holds 2, which is neither 0 nor 1": {"a.ds.loss": MASK + np.uint8(2)},
    "token 1: it holds 1002, which is neither -100 nor the token in chat_document.bin": {
        "chat_label_document.bin": np.roll(LABELS, -1)
    },
    "a.ds.loss: this loss mask is an array of int64": {
        "a.ds.loss": np.frombuffer(saved(MASK.astype(np.int64)), "u1")
    },
    "it has two loss masks": {"chat_document.bin.loss": MASK},
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_wrong_mask_rejects_its_shard_until_it_is_mended(root, jobs, problem):
    files = LAYOUTS["datatrove" if "a.ds" in problem else "GPT-NeoX"]
    root.shard("plain.bin", PLAIN)
    shards.put(root, files | {name: array.tobytes() for name, array in FAULTS[problem].items()})
    jobs.refresh()
    assert problem in jobs.problems
    with pytest.raises(RejectedInputError, match="rejected"):
        LocalJob(jobs, tokens(pack=True)).take(1)
    for name in FAULTS[problem]:
        (root / "tokenized" / name).unlink()
    shards.put(root, files)
    jobs.refresh()
    assert jobs.problems == ""
    assert LocalJob(jobs, tokens(pack=True)).take(1)


@pytest.mark.parametrize(
    "name", ["labels_mask_0.npy", "plain.loss", "b_label_document.bin", "b_label_document.idx"]
)
def test_a_mask_with_no_shard_is_an_error_unless_it_is_excluded(root, jobs, name):
    root.shard("plain.bin", PLAIN)
    root.land(f"tokenized/{name}", MASK.tobytes())
    jobs.refresh(unsettled=[name])
    assert jobs.problems == ""
    jobs.refresh()
    assert re.search(f"{name}: it is (a|the index of the) loss mask", jobs.problems)
    with pytest.raises(RejectedInputError, match=name):
        LocalJob(jobs, tokens(pack=True)).take(1)
    root.configure(shards={"exclude": [name]})
    jobs.reload().run()
    assert jobs.problems == ""
    assert LocalJob(jobs, tokens(pack=True)).take(1)


def test_a_new_stream_waits_for_a_mask_that_is_being_written(root, jobs):
    root.shard("a.bin", DOCS)
    jobs.refresh()
    root.land("tokenized/a.bin.loss", MASK[:100].tobytes())
    jobs.refresh(unsettled=["a.bin.loss"])
    with pytest.raises(NotReadyError, match=r"mask of a\.bin is still being written"):
        LocalJob(jobs, tokens(pack=True)).take(1)


@pytest.mark.parametrize(("first_row", "problem"), [("start,end", ""), ("0;10", "line 1")])
def test_olmos_table_is_never_ignored(root, jobs, first_row, problem):
    files, table = shards.olmo(DOCS), "token_ids_part_0000.csv.gz"
    files[table] = gzip.compress(f"{first_row}\n".encode() + gzip.decompress(files[table]))
    shards.put(root, files)
    root.configure(shards={"separator": 0})  # so only the table tells the documents
    jobs.reload().run()
    assert problem in jobs.problems
    assert (root.val is None) == bool(problem)
