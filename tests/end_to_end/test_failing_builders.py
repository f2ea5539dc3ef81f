"""Real builders that are slow to start, or have a bug."""

import pytest

from tests.support import tokenizers
from tests.support.building import mentions
from tests.support.daemon import Daemon, shardfeed, until
from tests.support.root import documents, val_of
from tests.support.startup import with_code

pytestmark = pytest.mark.slow


def test_builders_that_are_slow_to_start_get_there(root, tmp_path):
    slow = "import sys, time\nif 'builder' in sys.orig_argv: time.sleep(2.5)"
    docs = root.configure(server={"hang_seconds": 2}).shard("a.bin", documents(1))
    root.calibration(samples=10)
    result = shardfeed("build", root, env=with_code(tmp_path / "hook", slow))
    assert "did not start within 2 s" in result.stderr
    assert result.returncode == 0, result.stderr
    assert (root.val, len(root.stored("calibration"))) == (val_of(docs), 1)


def test_a_builders_bug_is_reported_with_its_traceback(root, tmp_path):
    names, flag = ("a.bin", "v6_tokenize.txt", "tokenizer.json"), tmp_path / "flag"
    bug = f"""
import os, sys
def faulty_hook(event, details):
    if event == "open" and str(details[0]).endswith({names}) and os.path.exists({str(flag)!r}):
        raise KeyError("a bug on " + os.path.basename(details[0]))
sys.addaudithook(faulty_hook)"""
    flag.touch()
    docs = root.shard("a.bin", documents(1))
    root.calibration(samples=10)
    tokenizers.save(root, tokenizers.byte_level())
    with Daemon(root, env=with_code(tmp_path / "hook", bug)) as daemon:
        for name in names:
            until(lambda name=name: mentions(daemon.problems(), "KeyError", f"a bug on {name}"))
            assert f"KeyError: 'a bug on {name}'" in daemon.log
        assert "Traceback (most recent call last)" in daemon.log
        assert mentions(daemon.log, "sitecustomize.py", "in faulty_hook")
        flag.unlink()
        daemon.reload()
        until(lambda: root.val == val_of(docs) and daemon.snapshot())
        until(lambda: (root / "tokenizer.bpe.bin").exists() and daemon.status()["healthy"])
