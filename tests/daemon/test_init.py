"""`shardfeed init` writes a configuration that builds with no word."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from shardfeed.daemon.cli.init.command import init
from shardfeed.daemon.config.load import load_config
from shardfeed.daemon.jobs.shards.val_sources import select_sources
from shardfeed.daemon.problems import ConfigError, InputError
from shardfeed.protocol.streams.tokens.names import NameMatcher
from tests.support import shards, tokenizers
from tests.support.building import build, mentions
from tests.support.commands import shardfeed_in_process
from tests.support.daemon import notable, shardfeed
from tests.support.in_process import Jobs
from tests.support.real_text import SEPARATORS, encoded, tokenizer_file
from tests.support.root import Root, documents, flat, val_of
from tests.support.surveying import for_each_tokenizer

DOCS = documents(1, 12)
DATA = shards.raw(DOCS)["a.bin"]


@pytest.fixture
def root(tmp_path):
    return Root(tmp_path / "data")


def configured(root):
    init(root.path)
    return load_config(root.path)


@for_each_tokenizer
@pytest.mark.parametrize("position", ["after", "before"])
@pytest.mark.parametrize("form", ["uint16", "uint32", "indexed"])
def test_real_text_with_no_tokenizer(root, name, position, form):
    mark = [SEPARATORS[name]]
    docs = [mark + doc if position == "before" else doc + mark for doc in encoded(name, "prose")]
    if form == "indexed":
        shards.put(root, shards.megatron(docs, ending=()))
    else:  # cut by size, as llm.c does
        parts = np.array_split(np.concatenate(docs).astype(form), 3)
        shards.put(root, {f"web_{n}.bin": part.tobytes() for n, part in enumerate(parts)})
    chosen = configured(root).shards
    assert (chosen.separator, chosen.separator_position) == (SEPARATORS[name], position)
    assert chosen.dtype == ("uint32" if form == "uint32" else "uint16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "separator"), [("google-bert/bert-base-uncased", 102), ("google-t5/t5-small", 1)]
)
@pytest.mark.parametrize("is_indexed", [False, True])
def test_real_text_of_other_kinds_of_tokenizer(root, name, separator, is_indexed):
    docs = encoded(name, "functions")
    parts = np.array_split(np.array(flat(docs, separator), "<u2"), 3)
    cut = {f"web_{n}.bin": part.tobytes() for n, part in enumerate(parts)}
    shards.put(root, shards.megatron(docs, ending=(separator,)) if is_indexed else cut)
    assert configured(root).shards.separator == separator
    with Jobs(root) as jobs:
        jobs.run()
        assert (jobs.problems, root.manifest["separator"]) == ("", separator)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ids"),
    [("openai-community/gpt2", (50256,) * 3), ("FacebookAI/roberta-base", (0, 2, 1))],
)
def test_special_ids_come_from_the_tokenizer(root, capsys, name, ids):
    root.land("tokenizer/tokenizer.json", tokenizer_file(name).read_bytes())
    shards.put(root, shards.megatron(encoded(name, "prose"), ending=()))
    config = configured(root)
    assert (config.calibration.bos, config.calibration.eos, config.calibration.pad) == ids
    assert (config.shards.separator, config.bpe.matches_shards) == (ids[1], True)
    assert mentions(capsys.readouterr().out, "Check", "shards.separator", "query_prefix")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_tokenizer_s_own_settings_win_over_usual_names(root, encoding):
    tokenizers.save(root, tokenizers.byte_level())
    settings = {"eos_token": {"content": "<sep>"}, "pad_token": "<unk>"}
    root.land("tokenizer/tokenizer_config.json", json.dumps(settings).encode(encoding))
    config = configured(root)
    assert (config.shards.separator, config.calibration.eos, config.calibration.pad) == (4, 4, 3)


def test_sets_and_shards_of_another_tokenizer_do_not_get_its_ids(root):
    root.land("tokenizer/tokenizer.json", tokenizers.byte_level().to_str().encode())
    root.land("tokenizer/tokenizer_config.json", b'{"eos_token": "<unk>"}')
    root.calibration()
    root.shard("a.bin", DOCS)
    config = configured(root)
    assert (config.calibration.eos, config.bpe.matches_shards) == (1, False)


def test_a_damaged_tokenizer_or_shard_is_named_and_the_rest_is_used(root, capsys):
    root.land("tokenizer/tokenizer.json", b"[1]")
    shards.put(root, {"a.bin": np.array(flat(DOCS, 50256), "<u2").tobytes(), "b.bin": b"odd"})
    assert configured(root).shards.separator == 50256
    warnings = capsys.readouterr().err
    assert mentions(warnings, "tokenizer", "save_pretrained")
    assert mentions(warnings, "b.bin", "cut short")


def test_shards_that_disagree_are_named(root, capsys):
    shards.put(root, shards.raw(DOCS, name="a.bin") | shards.raw(DOCS, name="b.bin"))
    shards.put(root, {"c.bin": np.array(flat(DOCS, 128_001), "<u4").tobytes()})
    assert configured(root).shards.dtype == "uint16"
    output = capsys.readouterr().out
    assert mentions(output, "Unsure", "c.bin", "rejected")
    assert mentions(output, "Check shards.dtype, shards.separator")


@pytest.mark.parametrize(
    ("names", "sources"),
    [
        (["code__0.bin", "code__1.bin", "web__0.bin"], ["code", "web"]),
        (["code/0.bin", "code/1.bin", "web/0.bin"], ["code", "web"]),
        (["c4_train_01.bin", "c4_train_02.bin", "c4_val_00.bin"], ["c4_train", "c4_val"]),
        (["00.bin", "01.bin"], ["bin"]),
        (["books.bin", "web.bin"], ["books.bin", "web.bin"]),
    ],
)
def test_shards_of_one_corpus_are_one_source(root, names, sources):
    shards.put(root, dict.fromkeys(names, DATA))
    chosen = select_sources(names, ["*"], [], configured(root).val.group_by)
    assert [name for name, _ in chosen.sources] == sources


@pytest.mark.parametrize("copies", [1, 3])
def test_any_name_gives_valid_toml_that_reserves_just_the_right_shards(root, capsys, copies):
    odd = [
        '"',
        "'''",
        "\\",
        "\n[server]\n",
        "\x7f\x1b[0m\x9b",
        "[a]*",
        "é😀\u2028",
        os.fsdecode(b"\xff"),
    ]
    reserved = {f"{part} val {n}.bin" for part in odd for n in range(copies)}
    names = reserved | {f"{part} train {n}.bin" for part in odd for n in range(copies)}
    shards.put(root, dict.fromkeys(names, DATA))
    assert NameMatcher(names).match_any(configured(root).val.reserved) == reserved
    written = (root / "shardfeed.toml").read_text()
    assert set(tomllib.loads(written)) == {"shards", "val"}
    assert all(line.isprintable() for line in (written + capsys.readouterr().out).split("\n"))


def test_many_validation_shards_make_one_glob(root):
    shards.put(root, {f"{split}/{n}.bin": DATA for split in ("train", "test") for n in range(50)})
    assert configured(root).val.reserved == ["test/*.bin"]


@pytest.mark.parametrize(
    ("names", "reserved"),
    [
        (["train.bin", "latest.bin"], None),
        (["test.bin"], []),
        (["test.bin", "val.bin"], []),
        (["test/train.bin", "test/val.bin"], ["test/val.bin"]),
    ],
)
def test_reserved_is_set_only_for_such_names_and_leaves_something_to_train_on(
    root, names, reserved
):
    shards.put(root, dict.fromkeys(names, DATA))
    val = configured(root).val
    assert (val.reserved if val.is_set("reserved") else None) == reserved


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([20_000], 100), ([3000], 30), ([30], 1), ([1000] * 70, 10), ([200, 200, 5600], 20)],
)
def test_about_a_hundredth_is_held_out(root, counts, expected):
    for number, count in enumerate(counts):
        root.shard(f"web__{number}.bin", [range(100, 140)] * count)
    root.shard("web__val.bin", [range(100, 9000)] * 50)
    np.save(root / "tokenized" / "teacher.npy", np.random.default_rng(0).random((9000, 64)))
    assert configured(root).val.docs_per_source == expected


def test_shards_of_one_document_are_not_all_held_out(root):
    names = [f"book_{number:03}.bin" for number in range(150)]
    for name in names:
        root.shard(name, [range(100, 900)])
    val = configured(root).val
    assert (val.docs_per_source, val.sources) == (1, [names[0], names[100]])


def test_files_that_are_no_shards_do_not_guide_it(root, capsys):
    shutil.rmtree(root / "tokenized")
    floats = np.random.default_rng(0).standard_normal((90, 64))
    root.land("teacher/part.bin", floats.astype("f4").tobytes())
    root.land("checkpoint/pytorch_model.bin", b"PK\3\4" + DATA)
    for number in range(40):  # a sample of every other file would have only these
        root.land(f"web/{number:02}_a_val.npy", floats.astype("f2").tobytes())
        root.land(f"web/{number:02}_b.bin", np.array(flat(DOCS, 50256), "<u2").tobytes())
    config = configured(root)
    assert (config.shards.dir, config.shards.separator) == ("web", 50256)
    assert not config.val.is_set("reserved")
    assert mentions(capsys.readouterr().out, "Passed over", "37 more", "floats")


def test_the_position_is_left_to_headers_and_indexes_that_differ(root):
    shards.put(root, shards.llmc(None, tokens=[60, 4, *flat(DOCS), 61]))
    shards.put(root, {f"b/{name}": data for name, data in shards.megatron(DOCS).items()})
    assert not configured(root).shards.is_set("separator_position")


def test_nothing_is_overwritten_and_nothing_written_without_evidence(root):
    root.land("tokenized/web.jsonl", b"{}")
    with pytest.raises(InputError, match=r"no shard.*web\.jsonl"):
        init(root.path)
    root.shard("a.bin", DOCS)
    (root / "shardfeed.toml").symlink_to("elsewhere")  # this fails if a file was written
    with pytest.raises(ConfigError, match="never overwritten"):
        init(root.path)
    assert not (root / "elsewhere").exists()


@pytest.mark.slow
def test_a_folder_of_nanogpt_builds_and_keeps_its_own_val_bin(root):
    shutil.rmtree(root / "tokenized")
    own = np.array(flat(documents(2, 12), 50256), "<u2").tobytes()
    root.land("train.bin", np.array(flat(DOCS, 50256), "<u2").tobytes())
    root.land("val.bin", own)
    assert shardfeed("init", root).returncode == 0
    assert load_config(root.path).val.reserved == ["val.bin"]
    assert "shards." not in build(root)
    assert root.val == own
    heads = flat([DOCS[0], documents(2, 12)[0]], 50256)
    assert np.fromfile(root / "shardfeed-val.bin", "<u2").tolist() == heads
    assert shardfeed_in_process("init", root).returncode == 2


@pytest.mark.slow
def test_the_package_runs_as_a_module(root):
    shards.put(root, shards.llmc(None, tokens=[60, 4, *flat(DOCS), 61]))
    for command in ("init", "build"):
        words = [sys.executable, "-P", "-m", "shardfeed", command, root]
        said = subprocess.run(words, capture_output=True, check=True, text=True).stderr
        assert notable(said.splitlines()) == []
    assert root.val == val_of(DOCS[:1])
