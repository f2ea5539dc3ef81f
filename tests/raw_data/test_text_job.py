"""When a text's shard is made, made again, and left alone."""

import os
import shutil
import stat

import pytest

from shardfeed import RejectedInputError
from shardfeed.daemon.jobs.shards.job import ShardsJob
from tests.support import tokenizers
from tests.support.commands import shardfeed_in_process
from tests.support.in_process import Jobs
from tests.support.raw_files import TEXTS, documents_in, jsonl, of_texts, with_tokenizer
from tests.support.root import SEP
from tests.support.streaming import LocalJob, tokens

pytestmark = pytest.mark.slow
LINES = jsonl(of_texts())


def inode(root, name="a.jsonl.bin"):
    return (root / "tokenized" / name).stat().st_ino


def test_a_shard_follows_its_text_and_outlives_it(root, refresh):
    text = root.land("text/a.jsonl", LINES)
    refresh()
    with open(root / "tokenized/a.jsonl.bin"):  # so that its inode is not used again
        first = inode(root)
        os.utime(text)
        assert (refresh(), inode(root)) == ("", first)
    root.land("text/a.jsonl", jsonl(of_texts(TEXTS[:9])))
    assert (refresh(), len(documents_in(root, "a.jsonl"))) == ("", 9)
    (root / "tokenized/a.jsonl.idx").unlink()
    assert (refresh(), len(documents_in(root, "a.jsonl"))) == ("", 9)
    text.unlink()
    assert (refresh(), len(documents_in(root, "a.jsonl"))) == ("", 9)


def test_a_shard_of_another_program_is_never_overwritten(root, refresh):
    root.shard("a.jsonl.bin", [range(20, 60)] * 9)
    before = (root / "tokenized/a.jsonl.bin").read_bytes()
    root.land("text/a.jsonl", LINES)
    assert "would replace a.jsonl.bin, which shardfeed did not make" in refresh()
    assert (root / "tokenized/a.jsonl.bin").read_bytes() == before


def test_the_command_makes_the_same_bytes_and_the_daemon_keeps_them(root, jobs, refresh):
    root.land("text/a.jsonl", LINES)
    refresh()
    jobs.close()
    made = {path.name: path.read_bytes() for path in (root / "tokenized").glob("a.*")}
    for folder in ("tokenized", ".shardfeed"):
        shutil.rmtree(root / folder)
    assert "Tokenized 1 file: 40 documents" in shardfeed_in_process("tokenize", root).stdout
    assert {path.name: path.read_bytes() for path in (root / "tokenized").glob("a.*")} == made
    with open(root / "tokenized/a.jsonl.bin"), Jobs(root, kinds=[ShardsJob]) as again:
        first = inode(root)
        again.refresh()
        assert (again.problems, inode(root)) == ("", first)


def test_another_tokenizer_makes_no_shard_until_all_are_made_again(root, jobs, refresh):
    root.land("text/a.jsonl", LINES)
    refresh()
    with_tokenizer(root, template="another, which texts do not use", model_max_length=7)
    assert refresh() == ""
    encode = with_tokenizer(root, tokenizers.byte_level("other words entirely"))
    root.land("text/b.jsonl", jsonl(of_texts(TEXTS[9:])))
    assert "shardfeed tokenize --again" in refresh()
    assert not (root / "tokenized/b.jsonl.bin").exists()
    with pytest.raises(RejectedInputError, match="other ids"):
        LocalJob(jobs, tokens()).take(1)
    assert shardfeed_in_process("tokenize", root).returncode == 1
    assert shardfeed_in_process("tokenize", "--again", root).returncode == 0
    assert refresh() == ""
    assert documents_in(root, "a.jsonl")[0] == [*encode(TEXTS[0]), SEP]


def test_text_needs_a_separator_and_a_tokenizer(root, refresh):
    root.land("text/a.jsonl", LINES)
    shutil.rmtree(root / "tokenizer")
    assert "there is no tokenizer here" in refresh()
    del root.sections["shards"]
    root.configure()
    assert "shards.separator: it is not set" in refresh()
    root.configure(text={"dir": False})
    assert refresh() == ""


def test_an_id_must_fit_the_dtype(root, refresh):
    (tokenizer := tokenizers.byte_level()).add_tokens([f"<{n}>" for n in range(66_000)])
    encode = with_tokenizer(root, tokenizer)
    root.land("text/a.jsonl", LINES + jsonl(of_texts(["<65999>"])))
    assert "line 41: it has the id" in refresh()
    root.configure(shards={"dtype": "uint32"})
    assert refresh() == ""
    assert documents_in(root, "a.jsonl")[-1] == [*encode("<65999>"), SEP]


def test_a_private_text_gives_a_private_shard(root, refresh):
    root.land("text/a.jsonl", LINES).chmod(0o600)
    refresh()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (root / "tokenized").iterdir()} == {0o600}


def test_a_key_of_mix_matches_a_folder_and_a_prefix(root, jobs, refresh):
    for number, name in enumerate(["web/a", "web__b", "webby/c"]):
        root.land(f"text/{name}.jsonl", jsonl(of_texts([f"{number} {text}" for text in TEXTS])))
    refresh()
    sizes = [
        len(LocalJob(jobs, tokens(mix={key: 1}, exhausted="drop")).take())
        for key in ("web", "webby")
    ]
    assert sizes[0] == pytest.approx(2 * sizes[1], abs=1)
