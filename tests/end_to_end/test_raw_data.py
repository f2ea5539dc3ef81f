"""From text, conversations and tables to batches, through real daemons and commands."""

import resource
import signal
import subprocess

import numpy as np
import pytest

from shardfeed import Client
from tests.support import torchrun
from tests.support.daemon import COMMAND, shardfeed, until
from tests.support.raw_files import TEXTS, documents_in, jsonl, of_texts, parquet, with_tokenizer

pytestmark = pytest.mark.slow


def many_texts(source, count):
    return jsonl(of_texts([f"{source} {number} {TEXTS[number % 40]}" for number in range(count)]))


def test_a_trainer_starts_from_raw_files_and_resumes(root, autostarts):
    with_tokenizer(root.configure(val={"group_by": "^([^/]+)/", "docs_per_source": 3}))
    turns = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "fox"}]
        for text in TEXTS
    ]
    root.land("text/chat/a.parquet", parquet({"messages": turns}))
    root.land("text/web/a.jsonl", many_texts("web", 300))
    root.land("sets/t/a.parquet", parquet({"text": TEXTS, "emb": np.eye(40).tolist()}))
    # Loading the tokenizer alone takes longer than this timeout, which must not run meanwhile.
    with Client(root, timeout=60, autostart=True) as starter, Client(root, timeout=2) as client:
        starter.status()
        settings = {"pack": True, "mix": {"chat": 1, "web": 1}, "run": "r"}
        stream, resumed = (client.tokens(128, 4, **settings) for _ in range(2))
        assert set(next(stream)["source"]) == {0, 1}
        resumed.load_state_dict(stream.state_dict())
        assert np.array_equal(next(resumed)["tokens"], next(stream)["tokens"])
        assert next(client.validation(128, 4, run="r")).info.sources == ("chat", "web")
        batch = next(client.calibration("t"))
        assert np.array_equal(batch["embedding"].argmax(axis=1), batch["idx"])
        assert client.status()["problems"] == []


def test_a_kill_or_a_full_disk_leaves_no_half_made_shard(root):
    with_tokenizer(root)
    root.land("text/a.jsonl", many_texts("a", 10))
    root.land("text/b.jsonl", many_texts("b", 60_000))
    with subprocess.Popen([*COMMAND, "tokenize", root]) as process:
        until(lambda: list((root / "tokenized").glob(".b.*tmp")))
        process.send_signal(signal.SIGKILL)
    limit = resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)
    full = shardfeed("tokenize", root, preexec_fn=lambda: resource.setrlimit(*limit))
    assert (full.returncode, "b.jsonl.bin: File too large" in full.stderr) == (1, True)
    assert "1 file done already" in full.stdout
    assert not list((root / "tokenized").glob("*b.jsonl*"))


def test_the_processes_of_torchrun_share_the_files(root):
    pytest.importorskip("torch")
    with_tokenizer(root)
    for name in "abcd":
        root.land(f"text/{name}.jsonl", many_texts(name, 50))
    output = torchrun.run(["-m", "shardfeed", "tokenize", root], ranks=2)
    assert output.count("of 2: Tokenized 2 files") == 2
    assert [len(documents_in(root, f"{name}.jsonl")) for name in "abcd"] == [50] * 4
