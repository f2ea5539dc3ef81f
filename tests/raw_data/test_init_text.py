"""`shardfeed init` on a root with text or parts."""

import tomllib

import pytest

from tests.support import tokenizers
from tests.support.commands import build_in_process, shardfeed_in_process
from tests.support.raw_files import TEXTS, jsonl, of_texts
from tests.support.root import EOS, Root, documents

pytestmark = pytest.mark.slow


@pytest.fixture
def bare(tmp_path):
    tokenizers.byte_level().save(str(tmp_path / "tokenizer.json"))
    return Root(tmp_path / "bare")


def init(root, *options):
    options = options or ("--tokenizer", root.path.parent / "tokenizer.json")
    result = shardfeed_in_process("init", root, *options)
    assert result.returncode == 0, result.stderr
    return tomllib.loads((root / "shardfeed.toml").read_text())


def test_the_tokenizer_is_saved_and_each_folder_is_a_source(bare):
    for name in ("web/a", "web/b", "code/a", "code/test"):
        bare.land(
            f"text/{name}.jsonl", jsonl(of_texts([f"{name} {n} {TEXTS[0]}" for n in range(400)]))
        )
    assert init(bare) == {
        "shards": {"dtype": "uint16", "separator": EOS},
        "val": {"group_by": "^([^/]+)/", "reserved": ["code/test.jsonl.bin"], "docs_per_source": 6},
    }
    assert build_in_process(bare) == ""
    assert [source["name"] for source in bare.manifest["sources"]] == ["code", "web"]


def test_plain_files_are_one_source_and_a_lone_document_is_trained_on(bare):
    for name in ("book/all.txt", *(f"{number}.md" for number in range(9))):
        bare.land(f"text/{name}", f"{name} {TEXTS[4]}".encode())
    assert init(bare)["val"]["exclude"] == ["book/all.txt.bin"]
    assert build_in_process(bare) == ""
    assert (bare.manifest["documents"], bare.manifest["sources"][0]["name"]) == (1, "md")


def test_text_needs_a_tokenizer_unless_there_are_shards(bare):
    bare.land("text/a.jsonl", jsonl(of_texts()))
    assert "--tokenizer hf:NAME" in shardfeed_in_process("init", bare).stderr
    assert "no tokenizer here" in shardfeed_in_process("init", bare, "--tokenizer", "gpt2").stderr
    bare.shard("a.bin", documents(0, 300))
    assert init(bare, "--")["text"] == {"dir": False}


def test_another_tokenizer_is_never_overwritten(bare):
    tokenizers.save(bare, tokenizers.byte_level("other words"))
    result = shardfeed_in_process("init", bare, "--tokenizer", bare.path.parent / "tokenizer.json")
    assert (result.returncode, "never overwritten" in result.stderr) == (2, True)


def test_a_root_may_be_set_up_before_its_text_lands(bare):
    assert init(bare).keys() == {"shards", "val"}
    for number in range(300):
        bare.land(f"text/{number}.md", f"{number} {TEXTS[4]}".encode())
    assert (build_in_process(bare), bare.manifest["documents"]) == ("", 100)
