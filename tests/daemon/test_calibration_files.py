"""Compiling one set, from each form that its files take and with each fault."""

import io
import json
import random
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed.daemon.jobs.calibration.compiler import compile_set
from shardfeed.daemon.jobs.calibration.framing import CompileSettings
from shardfeed.daemon.jobs.calibration.names import set_files
from shardfeed.daemon.jobs.calibration.token_file import MAX_LINE_CHARACTERS, read_blocks
from shardfeed.daemon.problems import InputError, TransientError
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import stamp_at
from shardfeed.protocol.streams.calibration.reader import CalibrationReader
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.stored_set import StoredSet
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.world import World
from tests.support.batches import assert_rows
from tests.support.root import BOS, EOS, SampleSet

DATA = SampleSet.make(samples=30)
TEXT, QUERIES = "v6_tokenize.txt", "cal_v6_q.npz"


def compiled(root, files=None, data=DATA, **changes):
    root.calibration(data=data)
    for name, content in (files or {}).items():
        root.land(name, content)
    settings = replace(CompileSettings(640, (2, 6), (2, 7), BOS, EOS, 0), **changes)
    stamps = tuple(stamp_at(root / name) for name in set_files("v6"))
    return compile_set(Progress(), Store(root.path), root.path, "v6", stamps, settings)


def batches(root, result, multiple=1):
    path = Store(root.path).path(result.key)
    settings = CalibrationSettings(("v6",), 300, 0, 65_536, multiple)
    reader = CalibrationReader(settings, [StoredSet((path, stamp_at(path)))])
    return [step.arrays for step in reader.steps(Cursor(), World())]


def archive(save=np.savez, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def lines(form):
    return "".join(form(line) + "\n" for line in DATA.lines).encode()


def declared(shape, stored_bytes):
    """An archive that says it holds this much, and does not."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        with zipped.open("embeddings.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(
                member, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            member.write(bytes(10_000))
        zipped.getinfo("embeddings.npy").file_size = stored_bytes
    return file.getvalue()


FORMS = {
    "CRLF": {TEXT: DATA.text.replace("\n", "\r\n").encode()},
    "CR": {TEXT: DATA.text.replace("\n", "\r").encode()},
    "a byte-order mark": {TEXT: DATA.text.encode("utf-8-sig")},
    "PowerShell": {TEXT: DATA.text.replace("\n", "\r\n").encode("utf-16")},
    "UTF-16 with no mark": {TEXT: DATA.text.encode("utf-16-be")},
    "tabs": {TEXT: DATA.text.replace(" ", "\t").encode()},
    "spaces": {TEXT: DATA.text.replace(" ", " \u00a0 ").replace("\n", "  \n ").encode()},
    "no last newline": {TEXT: DATA.text.rstrip().encode()},
    "commas": {TEXT: lines(lambda line: ",".join(map(str, line)))},
    "JSON lists": {TEXT: lines(json.dumps)},
    "leading zeros": {TEXT: lines(lambda line: " ".join(f"{token:012}" for token in line))},
    "blank lines": {TEXT: ("\n" + DATA.text.replace("\n", "\n \n")).encode()},
    "compressed": {QUERIES: archive(np.savez_compressed, embeddings=DATA.queries)},
    "Fortran order": {QUERIES: archive(embeddings=np.asfortranarray(DATA.queries))},
    "big-endian": {QUERIES: archive(embeddings=DATA.queries.astype(">f4"))},
    "another key": {QUERIES: archive(arr_0=DATA.queries)},
    "other arrays too": {QUERIES: archive(ids=np.arange(30), embeddings=DATA.queries)},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_ordinary_form_gives_the_same_snapshot(root, form):
    assert compiled(root, FORMS[form], dim=8) == compiled(root, dim=8)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (np.float64, 1e-6)])
def test_other_precisions(root, dtype, tolerance):
    other = SampleSet(DATA.lines, (DATA.queries * 300).astype(dtype), DATA.docs.astype(dtype))
    for ours, clean in zip(
        batches(root, compiled(root, data=other)), batches(root, compiled(root)), strict=True
    ):
        np.testing.assert_allclose(ours["embedding"], clean["embedding"], atol=tolerance)


def upper_halves(rows):
    """`rows` as bfloat16, and the same numbers as float32."""
    bits = rows.view("<u4") & 0xFFFF0000
    return (bits >> 16).astype("<u2").view("V2"), bits.view("<f4")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dim", [5, 640])
def test_bfloat16_gives_the_snapshot_of_the_same_numbers_in_float32(root, order, dim):
    # Far past the range of float16, which has the same size.
    raw, numbers = upper_halves(DATA.queries * np.float32(1e12))
    ours = compiled(root, {QUERIES: archive(embeddings=np.asarray(raw, order=order))}, dim=dim)
    assert ours == compiled(root, {QUERIES: archive(embeddings=numbers)}, dim=dim)


@pytest.mark.slow
def test_bfloat16_as_mlx_saves_it(root, tmp_path):
    mx = pytest.importorskip("mlx.core")
    rows = mx.array(DATA.queries).astype(mx.bfloat16)
    mx.savez(str(tmp_path / "saved.npz"), embeddings=rows)
    ours = compiled(root, {QUERIES: (tmp_path / "saved.npz").read_bytes()})
    assert ours == compiled(root, {QUERIES: archive(embeddings=np.array(rows.astype(mx.float32)))})


@pytest.mark.parametrize("dtype", ["V1", "V4", [("low", "u1"), ("high", "u1")]], ids=str)
def test_other_raw_bytes_are_not_taken_for_bfloat16(root, dtype):
    with pytest.raises(InputError, match=r"it holds void.*as float32"):
        compiled(root, {QUERIES: archive(embeddings=np.zeros((30, 12), dtype))})


@pytest.mark.parametrize(
    "prefixes", [((2, 7), (2, 6)), ((2,), (2, 218_875, 9, 9, 9)), ((5, 5, 5), ())]
)
@pytest.mark.parametrize(("dim", "multiple"), [(8, 1), (640, 16)])
def test_rows_are_the_original_loaders(root, prefixes, dim, multiple):
    data = SampleSet.make(samples=150)
    data.lines[:3] = [BOS], [BOS, *range(10, 900)], [BOS, 2**31 - 1]
    result = compiled(root, data=data, dim=dim, doc_prefix=prefixes[0], query_prefix=prefixes[1])
    assert (result.width, result.warnings) == (min(dim, 12), ())
    for batch in batches(root, result, multiple):
        assert batch["tokenized"].shape[1] % multiple == 0
        assert_rows(batch, data, dim=dim, prefixes=prefixes)


@pytest.mark.slow
def test_a_set_of_many_blocks(root):
    data = SampleSet.make(samples=9000, width=700)
    data.docs = np.asfortranarray(data.docs)
    result = batches(root, compiled(root, data=data))
    assert sum(len(batch["idx"]) for batch in result) == 9000
    for batch in result[::10]:
        assert_rows(batch, data)


@given(
    st.lists(st.lists(st.integers(0, 2**31 - 1) | st.integers(0, 10**5), max_size=9), min_size=1)
)
def test_the_parser_agrees_with_int(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "ids.txt"
    path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    (block,) = read_blocks(path, lambda _: None)
    assert block.ids.tolist() == [token for row in rows for token in row]
    assert block.lengths.tolist() == list(map(len, rows))


@pytest.mark.parametrize(
    ("line", "warning"),
    [([], "blank"), ([9, 10], "calibration.bos"), ([BOS, 9, EOS], "calibration.eos")],
)
def test_an_odd_line_is_served_with_a_warning(root, line, warning):
    data = SampleSet([*DATA.lines[:4], line, *DATA.lines[5:]], DATA.queries, DATA.docs)
    result = compiled(root, {TEXT: (data.text + "\n\n").encode()})
    assert [(warning in problem.cause, problem.place) for problem in result.warnings] == [
        (True, "line 5")
    ]
    for batch in batches(root, result):
        assert_rows(batch, data)


def test_unusable_rows_are_left_out_and_the_rest_keep_their_idx(root):
    data = SampleSet.make(samples=30)
    data.queries[3], data.docs[7, 0], data.docs[8, 1] = 0, np.nan, np.inf
    data.queries[10] *= 1e30
    data.docs[10] *= 1e-30
    result = compiled(root, data=data)
    assert [problem.place for problem in result.warnings] == ["row 3 (from 0)", "row 7, 8 (from 0)"]
    served = batches(root, result)
    assert sorted(np.concatenate([batch["idx"] for batch in served])) == sorted(
        {*range(30)} - {3, 7, 8}
    )
    for batch in served:
        np.testing.assert_allclose(np.linalg.norm(batch["embedding"], axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("samples", "lost", "is_rejected"),
    [(30, 10, False), (30, 11, True), (2000, 20, False), (2000, 21, True)],
)
def test_a_set_that_would_lose_more_than_a_few_samples_is_rejected(
    root, samples, lost, is_rejected
):
    """Neither archive passes the limit alone."""
    data = SampleSet.make(samples=samples)
    data.queries[:3], data.docs[3:lost] = 0, np.nan
    if is_rejected:
        with pytest.raises(InputError, match=rf"cal_v6_d\.npz, row 3, 4.*lose {lost} samples"):
            compiled(root, data=data)
    else:
        assert compiled(root, data=data).samples == samples - lost


def test_signed_integers_keep_their_directions(root):
    rounded = (DATA.queries * 30).astype("i1")
    ours = compiled(root, {QUERIES: archive(embeddings=rounded)})
    assert ours == compiled(root, {QUERIES: archive(embeddings=rounded.astype("f8"))})


def with_line(text):
    return {TEXT: ("2 5\n2 6\n" + text + "\n" + "2 7\n" * 27).encode()}


FAULTS = {
    "a line too few": (
        {TEXT: b"2 5\n" * 29},
        [TEXT, "29 lines", f"{QUERIES} has 30", "cal_v6_d.npz has 30"],
    ),
    "a row too few": (
        {QUERIES: archive(embeddings=DATA.queries[1:])},
        ["30 lines", "has 29", "has 30"],
    ),
    "no lines": ({TEXT: b""}, ["0 lines"]),
    **{
        word: (with_line(f"2 {word} 9"), [TEXT, "line 3", repr(word)])
        for word in ("hello", "1.5", "-3", "2147483648", "1e3", "٣", "[4]")
    },
    "a huge number": (with_line("9" * 9000), ["line 3", "9999"]),
    "a long line": (
        with_line("7 " * (MAX_LINE_CHARACTERS // 2 + 9)),
        ["line 3", f"{MAX_LINE_CHARACTERS:,}"],
    ),
    "several keys": ({QUERIES: archive(a=DATA.queries, b=DATA.queries)}, [QUERIES, "a, b"]),
    "a cut archive": ({QUERIES: archive(embeddings=DATA.queries)[:-30]}, [QUERIES, "cut short"]),
    "objects": (
        {QUERIES: archive(embeddings=np.array([[1], [1, 2]], object))},
        ["never unpickled"],
    ),
    "one dimension": ({QUERIES: archive(embeddings=np.ones(30))}, ["shape (30,)"]),
    "two widths": ({QUERIES: archive(embeddings=DATA.queries[:, :5])}, ["5 wide", "12"]),
    "too wide": ({QUERIES: declared((30, 70_000), 10**7)}, ["limit is 65,536"]),
    "unsigned": ({QUERIES: archive(embeddings=np.ones((30, 12), "u1"))}, [QUERIES, "uint8"]),
    "all zeros": ({QUERIES: archive(embeddings=DATA.queries * 0)}, ["no sample"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(root, fault):
    files, words = FAULTS[fault]
    with pytest.raises(InputError) as caught:
        compiled(root, files)
    assert [word for word in words if word not in str(caught.value)] == []
    assert list((root / "tmp").iterdir()) == []


def test_an_archive_larger_than_the_disk_is_refused_unread(root):
    huge = declared((10**8, 60_000), 10**14)
    with pytest.raises(TransientError, match="free disk space"):
        compiled(root, {QUERIES: huge, "cal_v6_d.npz": huge}, dim=60_000)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["JSON lists", "PowerShell", "compressed", "another key"])
def test_a_cut_or_altered_file_gives_a_result_or_a_rejection(root, form):
    ((name, clean),) = FORMS[form].items()
    chance, rejections = random.Random(form), 0
    for _ in range(100):
        data = bytearray(
            clean[: chance.randrange(1, len(clean))] if chance.random() < 0.2 else clean
        )
        for _ in range(chance.randrange(1, 3)):
            data[chance.choice([1, -1]) * chance.randrange(min(len(data), 200))] = chance.randrange(
                256
            )
        try:
            assert compiled(root, {name: bytes(data)}).samples == 30
        except InputError:
            rejections += 1
    assert rejections > 30
