"""The released commands and flags exit as they did, and write the same files."""

import json
import shlex
import subprocess

import pytest

from tests.compatibility.comparing import lost
from tests.compatibility.roots import fill, outputs
from tests.compatibility.running import command
from tests.support.root import Root

pytestmark = pytest.mark.slow

WATCH = "status {root} --watch --json"
EXIT_STATUS = {
    "--version": 0,
    "demo -h": 0,
    "build own": 0,
    "build {root}": 1,
    "serve {root}": 1,
    "status {root}": 1,
    "status own --timeout 0": 1,
    "inspect own/val.bin --dtype uint16 --separator 4": 0,
    "inspect {root}/tokenizer.bpe.bin": 0,
    "inspect own/val.bin --dtype int7": 2,
    "fetch {root} val.bin --version {version} --timeout 60": 0,
    "fetch {root} val.json -o manifest": 0,
    "fetch {root} tokenizer.bpe.bin --output table": 0,
    "keygen": 0,
    "keygen keys/server": 0,
}


def test_every_released_command_and_flag_is_used_here(offered):
    lines = [line.split() for line in (*EXIT_STATUS, WATCH)]
    assert set(offered["flags"]) <= {words[0] for words in lines}
    for name, flags in offered["commands"].items():
        assert {name, *flags} <= {word for words in lines if words[0] == name for word in words}


def test_commands_exit_and_write_as_they_did(sides, daemons, tmp_path):
    written = {}
    for name, side in sides.items():
        folder, daemon = tmp_path / name, daemons[name]
        fill(Root(folder / "own"), tokenizer=False)
        version = daemon.status()["jobs"]["val"]["version"]
        for line, status in EXIT_STATUS.items():
            words = shlex.split(line.format(root=shlex.quote(str(daemon.root)), version=version))
            result = command(side, *words, cwd=folder)
            assert result.returncode == status, (name, line, result.stderr)
        keys = {str(path.relative_to(folder)) for path in folder.rglob("*.key*")}
        files = "own/val.bin", "own/val.json", "val.bin", "manifest", "table"
        written[name] = keys, outputs(folder, files)
    assert written["new"] == written["old"]


def test_watching_prints_a_status_on_each_line(sides, daemons):
    first = {}
    for name, side in sides.items():
        words = [word.format(root=daemons[name].root) for word in WATCH.split()]
        with subprocess.Popen([*side.command, *words], stdout=subprocess.PIPE) as watching:
            try:
                first[name] = json.loads(watching.stdout.readline()) | {"subscribers": []}
            finally:
                watching.kill()
    assert lost(first["old"], first["new"]) == []
