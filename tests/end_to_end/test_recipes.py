"""The recipes of docs/mixing.md, as they are written there."""

import ast
import shlex
import subprocess
import sys

import pytest

from tests.support.daemon import serving, shardfeed
from tests.support.manual import code_under
from tests.support.root import Root, documents

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The root `data`, with one daemon for all the recipes. None of them changes its files."""
    root = Root(tmp_path_factory.mktemp("recipes") / "data").configure(val={"docs_per_source": 2})
    for number, name in enumerate(["web__0", "web__1", "code__0", "math__0"]):
        root.shard(f"{name}.bin", documents(number, 2000))
    with serving(root):
        yield root


def run_recipe(root, heading):
    command = [sys.executable, "-c", code_under("docs/mixing.md", heading)]
    done = subprocess.run(command, cwd=root.path.parent, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def rows_in(progress):
    return {key: source["tokens"] // 64 for key, source in ast.literal_eval(progress).items()}


def test_annealing(root):
    rows = rows_in(run_recipe(root, "Anneal onto better data"))
    assert rows == pytest.approx({"web__*": 840, "code__*": 160, "math__*": 200}, abs=2)


def test_adding_a_source(root):
    rows = rows_in(run_recipe(root, "Add a source in mid-run"))
    assert rows == pytest.approx({"web__*": 700, "code__*": 100}, abs=2)


def test_fewer_gpus(root):
    before, after = map(int, run_recipe(root, "Resume on fewer GPUs").split())
    assert before == after > 100


def test_finding_a_spike(root):
    heading = "Find the batch behind a spike"
    origins = ast.literal_eval(run_recipe(root, heading))
    _, *arguments = shlex.split(code_under("docs/mixing.md", heading, "sh"))
    shown = shardfeed(*arguments, cwd=root.path.parent).stdout
    for row, (name, offset) in enumerate(origins):
        assert f"Rank 0, row {row}: {name}, offset {offset}\n" in shown
    assert shown.count("Rank 1") == len(origins) == 2
