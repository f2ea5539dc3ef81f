"""The commands as a user runs them. test_showing.py has those that print a running daemon's data."""

import json
import os
import pty
import subprocess
import urllib.request
from contextlib import suppress
from importlib.metadata import version

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardfeed import Client
from tests.support import tokenizers
from tests.support.building import mentions
from tests.support.commands import shardfeed_in_process
from tests.support.daemon import COMMAND, free_port, shardfeed, until
from tests.support.root import documents


@pytest.mark.slow
def test_demo():
    result = shardfeed("demo")
    assert result.returncode == 0, result.stderr
    assert mentions(result.stdout, "2,000 rows in all, 2,000 of the 2,000")
    assert mentions(result.stdout, "30 documents from code, news, wiki")


@pytest.mark.slow
def test_version_and_bad_usage(tmp_path):
    assert shardfeed("--version").stdout == f"shardfeed {version('shardfeed')}\n"
    for arguments in (["dance"], ["build"], ["status", "http://a:1"]):
        assert shardfeed_in_process(*arguments).returncode == 2
    assert shardfeed("build", tmp_path / "typo").returncode == 2
    assert not (tmp_path / "typo").exists()


@pytest.mark.slow
def test_an_empty_root_is_no_error(tmp_path):
    result = shardfeed("build", tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("data", "run"),
    [
        (None, shardfeed_in_process),
        (b"", shardfeed_in_process),
        (b"BPE\0\xff\xff\xff\xff" + bytes(20), shardfeed_in_process),
        pytest.param(b"odd", shardfeed, marks=pytest.mark.slow),
    ],
    ids=["missing", "empty", "damaged table", "cut short"],
)
def test_inspect_refuses(tmp_path, data, run):
    if data is not None:
        (tmp_path / "a.bin").write_bytes(data)
    result = run("inspect", tmp_path / "a.bin")
    assert result.returncode == 1
    assert mentions(result.stderr, "error", "a.bin")


@pytest.mark.slow
def test_status_is_a_health_check(root, serve):
    assert shardfeed_in_process("status", root, "--timeout", 0.1).returncode == 1
    root.configure(val={"docs_per_source": 8}).shard("[red]a\x1b.bin", documents(1, 9))
    root.calibration()
    daemon = serve(root)
    result = shardfeed_in_process("status", root)
    assert (result.returncode, result.stderr) == (0, "")
    assert mentions(result.stdout, r"[red]a\x1b.bin", "8")
    assert mentions(result.stdout, "v6", "ready", daemon.snapshot(), "200")
    root.land("tokenized/cut.bin", b"\7")
    until(daemon.problems)
    assert mentions(shardfeed_in_process("status", root).stderr, "error: tokenized/cut.bin")
    result = shardfeed("status", root, "--json")
    assert (result.returncode, json.loads(result.stdout)["healthy"]) == (1, False)


@pytest.mark.slow
def test_fetch(root, tcp, serve, tmp_path, monkeypatch):
    for number in range(3):  # more than one chunk
        root.shard(f"{number}.bin", np.full((100, 8000), 300 + number).tolist())
    serve(root.configure(val={"format": "llmc"}))
    monkeypatch.chdir(tmp_path)
    for run, name in ((shardfeed, "val.bin"), (shardfeed_in_process, "val.json")):
        assert run("fetch", tcp, name).returncode == 0
        assert (tmp_path / name).read_bytes() == (root / name).read_bytes()
    gone = shardfeed_in_process(
        "fetch", tcp, "val.bin", "-o", tmp_path / "val.bin", "--version", "0" * 32
    )
    assert (gone.returncode, (tmp_path / "val.bin").read_bytes()) == (1, root.val)
    assert mentions(
        shardfeed_in_process("fetch", tcp, "shardfeed.toml").stderr, "val.bin, val.json"
    )


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(root):
    tokenizers.save(root, tokenizers.byte_level())
    # Short work shows no bar, so this build lasts until the bar has been seen.
    root.land("slow/transformers.py", b"import time; time.sleep(60)")
    environment = {**os.environ, "TERM": "xterm", "PYTHONPATH": str(root / "slow")}
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen([*COMMAND, "build", root], stderr=theirs, env=environment) as build:
        os.close(theirs)
        with suppress(OSError):
            while b"bpe: tokenizer" not in shown and (data := os.read(ours, 4096)):
                shown += data
        build.kill()
    os.close(ours)
    assert b"bpe: tokenizer" in shown
    assert b"\x1b[" in shown


@pytest.mark.slow
def test_metrics(root, tcp, serve):
    address, name = f"127.0.0.1:{free_port()}", 'a"b\\c\x1b'
    root.configure(server={"metrics": address}).calibration(name)
    root.land("tokenized/cut.bin", b"\7")
    daemon = serve(root)
    size = sum(
        a.nbytes for way in (root, tcp) for b in Client(way).calibration(name) for a in b.values()
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        with opener.open(f"http://{address}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            (s.name.removeprefix("shardfeed_"), *s.labels.values()): s.value
            for f in families
            for s in f.samples
        }

    until(lambda: scrape().get(("served_samples_total",)) == 400 and scrape()["subscribers",] == 0)
    metrics = scrape()
    assert metrics["served_bytes_total",] == size
    assert metrics["store_bytes",] == daemon.status()["store"]["bytes"] > 0
    assert metrics["build_failures_total", "val"] == metrics["problems", "error"] == 1
    assert metrics["build_seconds_sum", "calibration"] > 0
    assert metrics["output_age_seconds", "calibration", 'a"b\\c\\x1b'] > 0
