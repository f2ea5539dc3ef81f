"""The C reader as a C programmer meets it: how it builds, its flags, and its errors."""

import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, models

from shardfeed.daemon.jobs.encoder.compiler import compile_encoder
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from tests.encoder import pipelines
from tests.encoder.texts import SENTENCES, texts
from tests.support.building import mentions
from tests.support.c_reader import (
    ADD_BOS,
    ADD_EOS,
    SOURCES,
    STRICT,
    CReader,
    ReaderError,
    run_compiler,
)
from tests.support.daemon import shardfeed
from tests.support.repository import REPOSITORY
from tests.tools.encoder.fuzzing import SANITIZERS, fuzz

pytestmark = pytest.mark.slow

EXAMPLE = REPOSITORY / "docs" / "examples" / "round_trip.c"
SOURCE = SOURCES / "shardfeed_bpe.c"


@pytest.fixture
def reader():
    return CReader(pipelines.encoder_file("qwen"))


def raises(error):
    return pytest.raises(ReaderError, match=error)


def test_the_example_with_the_files_that_the_command_writes(tmp_path):
    folder, program, file = tmp_path / "new" / "reader", tmp_path / "round_trip", tmp_path / "file"
    assert shardfeed("c-source", folder).returncode == 0
    assert sorted(path.name for path in folder.iterdir()) == ["shardfeed_bpe.c", "shardfeed_bpe.h"]
    run_compiler(*STRICT, *SANITIZERS, f"-I{folder}", EXAMPLE, folder / SOURCE.name, "-o", program)
    file.write_bytes(pipelines.encoder_file("llama-3"))
    for text in ("", "\n".join(SENTENCES) * 9):
        ids = pipelines.loaded("llama-3").backend.encode(text).ids
        result = subprocess.run([program, file], input=text.encode(), capture_output=True)
        assert (result.stdout.decode(), result.stderr) == (
            f"{' '.join(map(str, ids))}\n{text}",
            b"",
        )

    refused = shardfeed("c-source", file)
    assert refused.returncode == 1
    assert mentions(refused.stderr, str(file), "not a folder")


@pytest.mark.parametrize("level", ["-O0", "-O2", "-Os"])
def test_freestanding_it_needs_only_the_memory_functions_and_has_no_globals(tmp_path, level):
    built = tmp_path / "reader.o"
    bare = "-ffreestanding", "-fno-stack-protector", "-fno-pic"
    run_compiler(*STRICT, *bare, level, "-c", SOURCE, "-o", built)
    lines = subprocess.check_output(["nm", built], text=True).splitlines()
    symbols = [(line.split()[-2], line.split()[-1].lstrip("_")) for line in lines]
    assert {name for kind, name in symbols if kind == "U"} <= {
        "memcpy",
        "memmove",
        "memset",
        "memcmp",
    }
    assert [name for kind, name in symbols if kind in "BbCDd"] == []
    exported = {name.removeprefix("sf_bpe_") for kind, name in symbols if kind == "T"}
    assert exported == {"open", "work_size", "encode", "decode", "token"}


def test_the_code_is_under_12_kb(tmp_path):
    run_compiler(*STRICT, "-Os", "-c", SOURCE, "-o", tmp_path / "reader.o")
    sizes = subprocess.check_output(["size", tmp_path / "reader.o"], text=True).splitlines()[1]
    assert int(sizes.split()[0]) < 12_000


def test_a_cpp_program_links_with_it(tmp_path):
    (tmp_path / "main.cpp").write_text(
        '#include "shardfeed_bpe.h"\n'
        'int main() { sf_bpe bpe; return sf_bpe_open(&bpe, "", 0) == SF_BPE_BAD_FILE ? 7 : 0; }\n'
    )
    run_compiler(*STRICT, "-c", SOURCE, "-o", tmp_path / "reader.o")
    inputs = tmp_path / "main.cpp", tmp_path / "reader.o"
    run_compiler(*STRICT[1:], f"-I{SOURCES}", *inputs, "-o", tmp_path / "main", compiler="g++")
    assert subprocess.run([tmp_path / "main"]).returncode == 7


def test_a_cut_altered_or_newer_file():
    data = pipelines.encoder_file("llama-2")
    places = [*range(4), *range(8, 64), *range(64, len(data), 997), len(data) - 1]
    for at in places:
        with raises("BAD_FILE"):
            CReader(data[:at])
        with raises("BAD_FILE"):
            CReader(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
    for body in (data[12:] + bytes(4), data[12:-4]):
        with raises("BAD_FILE"):
            CReader(data[:8] + zlib.crc32(body).to_bytes(4, "little") + body)
    for version, error in (0, "BAD_FILE"), (2, "NEWER_FILE"):
        with raises(error):
            CReader(data[:4] + version.to_bytes(4, "little") + data[8:])


def test_text_is_refused_exactly_when_it_is_not_utf8(reader):
    edges = [0x00, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    tails = b"", b"\x80", b"\x80\x80", b"\xbf\xbf", b"a\x80"
    for text in (
        b"12345678" + bytes([a, b]) + tail
        for a in range(0x80, 256)
        for b in edges
        for tail in tails
    ):
        if text.decode(errors="ignore").encode() == text:
            assert reader.encode(text)
        else:
            with raises("BAD_TEXT"):
                reader.encode(text)


def test_too_little_room(reader):
    text = "e\u0301 <s>unmergeable words"
    ids = reader.encode(text, ADD_BOS | ADD_EOS)
    decoded = reader.decode(ids)
    assert reader.encode(text, ADD_BOS | ADD_EOS, capacity=len(ids)) == ids
    assert reader.decode(ids, capacity=len(decoded)) == decoded
    for capacity in range(len(ids)):
        with raises("NO_ROOM"):
            reader.encode(text, ADD_BOS | ADD_EOS, capacity=capacity)
    for capacity in range(len(decoded)):
        with raises("NO_ROOM"):
            reader.decode(ids, capacity=capacity)


@pytest.mark.parametrize("name", ["qwen", "llama-2"])
def test_a_small_work_area_serves_most_texts_and_refuses_the_rest(name):
    reader, text = CReader(pipelines.encoder_file(name)), " ".join(SENTENCES)
    assert reader.encode(text, work_size=8192) == reader.encode(text)
    for work_size in (0, 7, 100):
        with raises("NO_WORK"):
            reader.encode(text, work_size=work_size)
    with raises("NO_WORK"):
        reader.encode("the" * 1000, work_size=8192)


@pytest.mark.parametrize("name", ["qwen", "llama-2", "unknowns"])
def test_the_work_size_is_enough_for_the_texts_that_grow_most(name):
    reader, tokenizer = CReader(pipelines.encoder_file(name)), pipelines.loaded(name).backend
    for text in (
        unit * count for unit in " e\u0390\u0344\ufdfa\U0001d160" for count in (1, 2, 300)
    ):
        assert reader.encode(text) == tokenizer.encode(text).ids
    most = (1 << 64) - 1
    assert reader.work_size(most // 20) == reader.work_size(most) == most


def test_an_id_with_no_token(reader):
    for id_ in (reader.token_count, (1 << 32) - 1):
        with raises("BAD_ID"):
            reader.decode([5, id_])
        with raises("BAD_ID"):
            reader.token(id_)
    assert reader.token(reader.token_count - 1) == b"<HALT>"


def test_bos_and_eos(reader):
    bos, eos = map(pipelines.loaded("qwen").backend.token_to_id, ("<s>", "</s>"))
    ids = reader.encode("a text")
    assert reader.encode("a text", ADD_BOS) == [bos, *ids]
    assert reader.encode("a text", ADD_EOS) == [*ids, eos]
    assert reader.encode("", ADD_BOS | ADD_EOS) == [bos, eos]
    no_bos = Tokenizer(models.BPE({"a": 0}, []))
    with raises("BAD_ID"):
        CReader(compile_encoder(Pipeline.of(no_bos)).pack()).encode("a text", ADD_BOS)


def test_tokens_one_at_a_time_give_the_text_with_its_first_space():
    reader, text = CReader(pipelines.encoder_file("llama-2")), "the 🙂  text"
    assert b"".join(map(reader.token, reader.encode(text))) == f" {text}".encode()


def test_threads_share_one_reader(reader):
    samples = [text * 50 for text in texts(0, 100, ["<s>"])]
    with ThreadPoolExecutor(4) as threads:  # ctypes lets go of the GIL
        assert list(threads.map(reader.encode, samples)) == list(map(reader.encode, samples))


def test_fuzzing(tmp_path):
    counts = fuzz(tmp_path, seed=0, rounds=2000, seconds=250)
    assert counts["opened"] + counts["refused"] == 2000
    assert min(counts.values()) > 500
