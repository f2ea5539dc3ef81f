"""The BPE table: its bytes, and how the job follows a tokenizer and its settings."""

import hashlib
import json
import os
import struct
import tomllib

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from shardfeed.daemon.config.schema import Bpe, Config
from shardfeed.daemon.jobs.bpe.job import BpeJob
from shardfeed.daemon.jobs.bpe.table import BpeTable, TableBuilder
from shardfeed.daemon.jobs.shards.job import ShardsJob
from tests.support import tokenizers
from tests.support.building import build, mentions
from tests.support.commands import build_in_process
from tests.support.daemon import notable, shardfeed
from tests.support.repository import REPOSITORY
from tests.support.root import documents

# Checking a real tokenizer's encoder file takes most of a build, and tests/encoder covers that.
TABLE_ONLY = {"encoder_path": False}
TABLE = "tokenizer.bpe.bin"
NEOX_TEXT_SHA256 = "5cdf166733abf220de8e77bea9dc910d3f106a5a63eccb4b13016bf2e30c5036"
NEOX_BYTES_SHA256 = "3b4425121750f4e885ecc4da081e27cefc6517696c2ffd03b94544ac9b8f7642"
GPT2_SHA256 = "3b78ec12c6347767645ea440eb41b129f277743d69506a32c8d533cfc67b4151"


def read_table(data):
    """Parse a table as a C program would, without shardfeed's own code."""
    magic, size, merge_count, longest = struct.unpack_from("<4sIII", data)
    entries, at = [], 16
    for _ in range(size):
        (length,) = struct.unpack_from("<H", data, at)
        entries.append(data[at + 2 : at + 2 + length])
        at += 2 + length
    merges = list(struct.iter_unpack({b"BPE\0": "<HHH", b"BPEW": "<III"}[magic], data[at:]))
    assert (len(merges), longest) == (merge_count, max(map(len, entries)))
    return magic, entries, merges


def exported(tokenizer, entries):
    table_builder = TableBuilder(tokenizer, entries)
    data = table_builder.table().pack()
    table_builder.verify(data)
    return read_table(data)


def build_table(root):
    """Build in this process, since a real builder takes seconds to import transformers."""
    return build_in_process(root, kinds=[ShardsJob, BpeJob])


def with_transformers_as(root, module):
    """Return an environment in which `import transformers` runs this code instead."""
    root.land("broken/transformers.py", module)
    return {**os.environ, "PYTHONPATH": str(root / "broken")}


@pytest.mark.slow
def test_gpt_neox_from_the_hub(root):
    def size_and_sha256():
        data = (root / TABLE).read_bytes()
        return len(data), hashlib.sha256(data).hexdigest()

    tokenizers.require_hub("EleutherAI/pythia-70m")
    example = tomllib.loads((REPOSITORY / "systemd" / "shardfeed.toml").read_text())["bpe"]
    same_tokenizer = {"source": "hf:EleutherAI/pythia-70m", "entries": "text"} | TABLE_ONLY
    assert build(root.configure(bpe=example | same_tokenizer)) == ""
    assert size_and_sha256() == (757_922, NEOX_TEXT_SHA256)
    output = shardfeed("inspect", root / TABLE).stdout
    assert mentions(output, "Merges: 50,009")
    assert "pre-tokenizer" in output

    assert build_table(root.configure(bpe={"entries": "bytes"})) == ""
    assert size_and_sha256() == (713_555, NEOX_BYTES_SHA256)


@pytest.mark.slow
def test_gpt2_from_the_hub(root):
    tokenizers.require_hub("openai-community/gpt2")
    build_table(root.configure(bpe={"source": "hf:openai-community/gpt2"}))
    data = (root / TABLE).read_bytes()
    _, entries, merges = read_table(data)
    assert (len(entries), len(merges)) == (50_257, 50_000)
    assert hashlib.sha256(data).hexdigest() == GPT2_SHA256


@pytest.mark.parametrize(("entries", "world"), [("text", "Ġworld"), ("bytes", " world")])
def test_entries_and_merges(entries, world):
    tokenizer = tokenizers.byte_level()
    tokenizer.add_tokens([AddedToken("   ", normalized=False), "Ġé"])
    _, table, merges = exported(tokenizer, entries)
    assert table[tokenizer.token_to_id("Ġworld")] == world.encode()
    assert table[-2:] == [b"   ", "Ġé".encode()]
    expected = json.loads(tokenizer.to_str())["model"]["merges"]
    assert [[tokenizer.id_to_token(id_) for id_ in merge[:2]] for merge in merges] == expected
    assert all(table[left] + table[right] == table[merged] for left, right, merged in merges)


def test_byte_fallback_and_the_space_mark():
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", ""]
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [("▁", "a")], byte_fallback=True, ignore_merges=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    _, table, _ = exported(tokenizer, "bytes")
    assert table[1:257] == [bytes([byte]) for byte in range(256)]
    assert table[257:] == [b" ", b"a", b" a", b""]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "magic"), [(65_536, b"BPE\0"), (65_537, b"BPEW")])
def test_wide_ids(size, magic):
    tokens = [*(f"t{number}" for number in range(size - 3)), "a", " ", "a "]
    tokenizer = Tokenizer(
        models.BPE({token: id_ for id_, token in enumerate(tokens)}, [("a", " ")])
    )
    assert exported(tokenizer, "text")[::2] == (magic, [(size - 3, size - 2, size - 1)])


@pytest.mark.parametrize(
    "damage", [lambda m: [], lambda m: m[:-1], lambda m: m[::-1], lambda m: [(9, 9, 9), *m]]
)
def test_the_check_notices_wrong_merges(damage):
    table_builder = TableBuilder(tokenizers.byte_level(), "text")
    entries, merges = table_builder.table()
    with pytest.raises(ValueError, match="merges"):
        table_builder.verify(BpeTable(entries, damage(merges)).pack())


@pytest.mark.slow
def test_a_tokenizers_life(root):
    first = tokenizers.save(root, tokenizers.byte_level())
    root.configure(val={"docs_per_source": 1}).shard("a.bin", documents(1))
    root.configure(bpe={"special_tokens": ["<THINK>", "<HALT>"]} | TABLE_ONLY)
    table = root / TABLE
    assert build_table(root) == ""
    assert read_table(table.read_bytes())[1][first.get_vocab_size() :] == [b"<THINK>", b"<HALT>"]

    added = {str(first.get_vocab_size()): {"content": "<new>", "special": True}}
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
    root.land("tokenizer/tokenizer_config.json", json.dumps(described).encode())
    build_table(root)
    good = table.read_bytes()
    assert read_table(good)[1][-3:] == [b"<new>", b"<THINK>", b"<HALT>"]

    # The same content needs no transformers, so one that cannot be imported goes unnoticed.
    os.utime(root / "tokenizer" / "tokenizer.json")
    result = shardfeed("build", root, env=with_transformers_as(root, b"raise SystemExit(9)"))
    (said,) = notable(result.stderr.splitlines())
    assert mentions(said, "warning", "renumbered", "stale", "bpe.matches_shards")
    assert build_table(root.configure(bpe={"matches_shards": False})) == ""
    root.configure(bpe={"matches_shards": True})

    wordpiece = models.WordPiece({"[UNK]": 0, "a": 1, "b": 2}, unk_token="[UNK]")
    tokenizers.save(root, Tokenizer(wordpiece))
    assert mentions(build_table(root), "WordPiece, not BPE", "earlier tokenizer stay")
    assert table.read_bytes() == good


@pytest.mark.slow
def test_a_lone_file_however_it_was_saved(root):
    tokenizer = tokenizers.byte_level()
    root.land("my.json", tokenizer.to_str(pretty=True).replace("\n", "\r\n").encode("utf-8-sig"))
    build_table(root.configure(bpe={"source": "my.json"}))
    assert read_table((root / TABLE).read_bytes()) == exported(tokenizer, "text")


@pytest.mark.slow
def test_the_warning_about_the_separator_and_both_its_remedies(root, serve):
    tokenizers.save(root, tokenizers.byte_level())
    root.land("tokenized/a.bin", struct.pack("<6H", 90, 70, 1, 91, 70, 1))
    build_table(root.configure(shards={"separator": 70}, bpe=TABLE_ONLY))
    daemon = serve(root)

    def warnings():
        daemon.settle()
        return [one["message"] for one in daemon.status()["problems"] if one["job"] == "bpe"]

    (message,) = warnings()
    assert mentions(message, "shards.separator", "likely 1.", "bpe.matches_shards = false")
    builds = daemon.status()["jobs"]["bpe"]["builds"]
    for separator, matches, expected in [(70, False, []), (70, True, [message]), (1, True, [])]:
        root.configure(shards={"separator": separator}, bpe={"matches_shards": matches})
        daemon.reload()
        assert warnings() == expected
    assert daemon.status()["jobs"]["bpe"]["builds"] == builds


@pytest.mark.slow
def test_remote_code_never_runs(root):
    root.land("tokenizer/custom.py", f"open({str(root / 'ran')!r}, 'w')".encode())
    described = {
        "tokenizer_class": "Custom",
        "auto_map": {"AutoTokenizer": ["custom.Custom", None]},
    }
    root.land("tokenizer/tokenizer_config.json", json.dumps(described).encode())
    assert mentions(build(root, status=1), "error", "remote code")
    assert not (root / "ran").exists()


@pytest.mark.parametrize(
    ("change", "ends_export"),
    [
        ({"matches_shards": False}, False),
        ({"source": "other"}, True),
        ({"path": "other.bin"}, True),
        ({"source": False}, True),
        ({"special_tokens": ["<THINK>"]}, True),
        ({"entries": "bytes"}, True),
    ],
    ids=str,
)
def test_which_keys_end_an_export(tmp_path, change, ends_export):
    before, after = Config(root=tmp_path), Config(root=tmp_path, bpe=Bpe(**change))
    assert (BpeJob.settings(before) != BpeJob.settings(after)) == ends_export


@pytest.mark.slow
def test_a_rejected_tokenizer_is_tried_again_at_the_next_start(root):
    root.land("my.model", tokenizers.sentencepiece_model())
    root.configure(bpe={"source": "my.model", "encoder_path": False})
    broken = with_transformers_as(root, b"")
    assert mentions(shardfeed("build", root, env=broken).stderr, "error", "cannot load it")
    assert build_table(root) == ""
    assert len(read_table((root / TABLE).read_bytes())[1]) == 400


@pytest.mark.slow
@pytest.mark.parametrize(
    "module",
    [
        b"raise ImportError('no torchvision::nms')",
        b"def __getattr__(name):\n"
        b"    if name.startswith('__'): raise AttributeError(name)\n"
        b"    raise ImportError(name) from RuntimeError('no torchvision::nms')",
    ],
    ids=["at import", "at first use"],
)
def test_a_broken_installation_is_not_blamed_on_the_tokenizer(root, module):
    root.land("my.model", tokenizers.sentencepiece_model())
    root.configure(bpe={"source": "my.model"})
    said = shardfeed("build", root, env=with_transformers_as(root, module)).stderr
    assert mentions(said, "error", "my.model", "no torchvision::nms", "Install or repair")
    assert "save_pretrained" not in said
