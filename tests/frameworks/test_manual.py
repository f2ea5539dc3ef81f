"""The programs of docs/frameworks.md and of the README, as they are written there."""

import json
import subprocess
import sys

import pytest

from tests.support import torchrun
from tests.support.daemon import shardfeed
from tests.support.manual import code_under
from tests.support.root import documents

pytestmark = pytest.mark.usefixtures("autostarts")


@pytest.fixture
def run(root):
    """Runs a program beside a new root, on which `init` was run."""
    (root / "shardfeed.toml").unlink()
    root.shard("train_0.bin", documents(0, count=3000, longest=12))
    assert shardfeed("init", root).returncode == 0
    folder = root.path.parent

    def run_program(code, ranks=1):
        (folder / "train.py").write_text(code)
        if ranks > 1:
            return torchrun.run(["train.py"], ranks, cwd=folder, ACCELERATE_USE_CPU="true")
        done = subprocess.run(
            [sys.executable, "train.py"], cwd=folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run_program


@pytest.mark.parametrize(
    ("heading", "needs"), [("A bare loop", "torch"), ("accelerate", "accelerate")]
)
def test_a_loop_resumes_on_two_ranks(run, heading, needs):
    pytest.importorskip(needs)
    code = code_under("docs/frameworks.md", heading)
    assert "at epoch 0, step 10>" in run(code)
    assert run(code, 2).count("at epoch 0, step 20>") == 2


@pytest.mark.parametrize(
    ("page", "heading"), [("docs/frameworks.md", "transformers"), ("README.md", "Train")]
)
def test_a_trainer_resumes(run, root, page, heading):
    pytest.importorskip("accelerate")
    run(code := code_under(page, heading))
    saved = root.path.parent / "out/checkpoint-10/stream_state.json"
    written = saved.stat().st_mtime_ns
    run(code.replace("max_steps=10,", "max_steps=15,"))
    assert saved.stat().st_mtime_ns == written
    state = json.loads((root.path.parent / "out/checkpoint-15/stream_state.json").read_text())
    assert state["cursor"]["step"] == 15


def test_lightning_resumes(run, root):
    pytest.importorskip("lightning")
    import torch

    run(code := code_under("docs/frameworks.md", "Lightning"))
    run(code.replace("max_steps=10,", "max_steps=15,"), 2)
    checkpoint = torch.load(root.path.parent / "out/last.ckpt")
    state = checkpoint["StreamDataModule"]["stream"]
    assert (checkpoint["global_step"], state["cursor"]["offset"]) == (15, 4 * (10 + 2 * 5))
