from pathlib import Path

import pytest

from shardfeed.daemon.problems import ConfigError
from shardfeed.daemon.supervisor.configuration import read_config
from tests.support.daemon import shardfeed
from tests.support.repository import REPOSITORY

TEXT = '# café\n[val]\nsources = "é.bin"\n[shards]\ndir = "~/shards"\n'


def load(folder, text, encoding="utf-8"):
    (folder / "shardfeed.toml").write_bytes(text.encode(encoding))
    return read_config(folder)


def test_the_file_is_optional(tmp_path):
    config = read_config(tmp_path)
    assert (config.shards.separator, config.val.docs_per_source, config.calibration.dim) == (
        4,
        100,
        640,
    )
    assert config.state_dir == tmp_path / ".shardfeed"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_however_it_was_saved(tmp_path, newline, encoding):
    config = load(tmp_path, TEXT.replace("\n", newline), encoding)
    assert config.val.sources == ["é.bin"]
    assert config.resolve(config.shards.dir) == Path.home() / "shards"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[shards]\nseperator = 1", ["shards.seperator", "nearest is shards.separator"]),
        ("[val]\nseparator = 1", ["val.separator", "nearest is shards.separator"]),
        ("dim = 3", ["nearest is calibration.dim"]),
        ("[calibraton]\ndim = 3", ["nearest is calibration"]),
        ('root = "/"', ["no such key"]),
        ('server.state_dir = "."', ["server.state_dir", "of its own"]),
        ("val = 3", ["must be a section"]),
        ('[shards]\ndtype = "int32"', ["shards.dtype", 'nearest valid value is "uint32"']),
        ('[shards]\nseparator = "4"', ["shards.separator", "integer"]),
        ("[shards]\nseparator = true", ["shards.separator", "integer"]),
        ("[shards]\nseparator = 70000", ["shards.separator", "uint32"]),
        ("[val]\ndocs_per_source = 0", ["val.docs_per_source", "1"]),
        ('[val]\ngroup_by = "("', ["val.group_by", "regular expression"]),
        ('[val]\npath = "tokenizer.bpe.bin"', ["bpe.path", "val.bin"]),
        ('[bpe]\npath = "shardfeed.toml"', ["bpe.path", "configuration"]),
        ("[bpe]\nsource = true", ["bpe.source", "or false"]),
        ('[bpe]\nsource = ""', ["bpe.source", "empty"]),
        ("[watch]\nsettle_seconds = nan", ["watch.settle_seconds"]),
        ("[server]\nsocket_mode = 660", ["server.socket_mode", '"0660"']),
        ('[server]\nbind = "localhost:5"', ["server.bind", "tcp://"]),
        ('[server]\nbind = "tcp://*:5555"', ["server.bind", "CURVE", "insecure"]),
        ('[server]\nsecret_key = "k"', ["server.allowed_keys"]),
        ("[val]\n\npath = val.bin\n", ["line 3"]),
        ('[val]\nsources = ["a",', ["line 2"]),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, text)
    for word in ["shardfeed.toml", *words]:
        assert word in str(caught.value)


def test_an_open_bind_can_be_asked_for(tmp_path):
    assert load(tmp_path, '[server]\nbind = "tcp://*:5555"\ninsecure = true').server.bind == [
        "tcp://*:5555"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["build", "serve"])
def test_a_bad_configuration_exits_with_2(root, command):
    result = shardfeed(command, root.configure(val={"docs": 3}))
    assert (result.returncode, result.stdout) == (2, "")
    assert "val.docs" in result.stderr


def test_the_example_is_valid(tmp_path):
    config = load(tmp_path, (REPOSITORY / "systemd" / "shardfeed.toml").read_text())
    assert len(config.val.sources) == 17
    assert config.bpe.source == "hf:EleutherAI/gpt-neox-20b"
