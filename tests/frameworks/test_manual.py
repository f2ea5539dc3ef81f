"""The programs of docs/3-guides/frameworks.md and of the README, as they are written there.

Each program is run alone with `python`, and then again on two ranks with torchrun, where it must resume.
"""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support import torchrun
from tests.support.autostarted import stop_daemons_on
from tests.support.daemon import shardfeed
from tests.support.manual import code_under
from tests.support.repository import REPOSITORY
from tests.support.root import Root, documents

pytest.importorskip("accelerate")
pytest.importorskip("lightning")

import torch

pytestmark = pytest.mark.slow

RUNNER = REPOSITORY / "tests/frameworks/run_programs.py"
# The bare loop comes first, since it sets up a process group whether or not there is one.
PROGRAMS = {
    "bare": ("docs/3-guides/frameworks.md", "A bare loop"),
    "accelerate": ("docs/3-guides/frameworks.md", "accelerate"),
    "transformers": ("docs/3-guides/frameworks.md", "transformers"),
    "readme": ("README.md", "From text to a model that resumes"),
    "lightning": ("docs/3-guides/frameworks.md", "Lightning"),
}
SECOND_RUN = {
    "max_steps=10,": "max_steps=15,",
    "zip(range(10), loader)": "zip(range(2), loader)",
    "zip(range(5), loader.steps(2))": "zip(range(1), loader.steps(2))",
}
"""The only changes for the second run: the trainers go on to step 15, and the loops take two batches."""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A folder for each program, whose `data` is a link to one new root on which `init` was run."""
    top = tmp_path_factory.mktemp("manual")
    root = Root(top / "data")
    root.shard("train_0.bin", documents(0, count=3000, longest=12))
    assert shardfeed("init", root).returncode == 0
    folders = {name: top / name for name in PROGRAMS}
    for name, folder in folders.items():
        folder.mkdir()
        (folder / "data").symlink_to(root)
        (folder / "train.py").write_text(code_under(*PROGRAMS[name]))
    yield folders
    for folder in folders.values():
        stop_daemons_on(folder / "data")


@pytest.fixture(scope="module")
def runs(folders):
    """Run every program twice. Return the folders, and when the first run wrote each checkpoint."""
    arguments = [RUNNER, *folders.values()]
    done = subprocess.run([sys.executable, "-P", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    written_at = {}
    for folder in folders.values():
        written_at |= {file: file.stat().st_mtime_ns for file in folder.glob("out/*/*")}
        code = (folder / "train.py").read_text()
        for printed, changed in SECOND_RUN.items():
            code = code.replace(printed, changed)
        (folder / "train.py").write_text(code)
    torchrun.run(arguments, 2, ACCELERATE_USE_CPU="true")
    return SimpleNamespace(folders=folders, written_at=written_at)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_needs_no_running_daemon(name):
    """The programs share a root here, so only the first of them really starts the daemon."""
    assert 'Client("data", autostart=True)' in code_under(*PROGRAMS[name])


@pytest.mark.parametrize("name", ["bare", "accelerate"])
def test_a_loop_resumes_on_two_ranks(runs, name):
    folder = runs.folders[name]
    assert "at epoch 0, step 10>" in (folder / "alone.txt").read_text()
    for rank in range(2):
        assert "at epoch 0, step 12>" in (folder / f"{rank}.txt").read_text()


@pytest.mark.parametrize("name", ["transformers", "readme"])
def test_a_trainer_resumes_on_two_ranks(runs, name):
    first, last = (
        runs.folders[name] / f"out/checkpoint-{step}/stream_state.json" for step in (10, 15)
    )
    assert first.stat().st_mtime_ns == runs.written_at[first]
    cursor = json.loads(last.read_text())["cursor"]
    assert (cursor["step"], cursor["offset"]) == (15, 4 * (10 + 2 * 5))


def test_lightning_resumes_on_two_ranks(runs):
    checkpoint = torch.load(runs.folders["lightning"] / "out/last.ckpt")
    state = checkpoint["StreamDataModule"]["stream"]
    assert (checkpoint["global_step"], state["cursor"]["offset"]) == (15, 4 * (10 + 2 * 5))
