"""The recipes of the guides, as they are written there."""

import ast
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.daemon import serving, shardfeed
from tests.support.manual import code_under
from tests.support.root import Root, documents, val_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The root `data`, with one daemon for all the recipes. None of them changes its files."""
    root = Root(tmp_path_factory.mktemp("recipes") / "data").configure(val={"docs_per_source": 2})
    for number, name in enumerate(["web__0", "web__1", "code__0", "math__0"]):
        root.shard(f"{name}.bin", documents(number, 2000))
    with serving(root):
        yield root


def run_recipe(root, page, heading):
    command = [sys.executable, "-c", code_under(f"docs/3-guides/{page}.md", heading)]
    done = subprocess.run(command, cwd=root.path.parent, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def rows_in(progress):
    return {key: source["tokens"] // 64 for key, source in ast.literal_eval(progress).items()}


def test_annealing(root):
    rows = rows_in(run_recipe(root, "mix-sources", "Anneal onto better data"))
    assert rows == pytest.approx({"web": 840, "code": 160, "math": 200}, abs=2)


def test_adding_a_source(root):
    rows = rows_in(run_recipe(root, "mix-sources", "Change the weights, or add a source"))
    assert rows == pytest.approx({"web": 700, "code": 100}, abs=2)


def test_fewer_gpus(root):
    before, after = map(int, run_recipe(root, "resume-and-scale", "Resume on fewer GPUs").split())
    assert before == after > 100


def test_finding_a_spike(root):
    heading = "Find the batch behind a spike"
    origins = ast.literal_eval(run_recipe(root, "watch-a-run", heading))
    _, *arguments = shlex.split(code_under("docs/3-guides/watch-a-run.md", heading, "sh"))
    shown = shardfeed(*arguments, cwd=root.path.parent).stdout
    for row, (name, offset) in enumerate(origins):
        assert f"Rank 0, row {row}: {name}, offset {offset}\n" in shown
    assert shown.count("Rank 1") == len(origins) == 2


def test_validating_on_ones_own_shards(tmp_path):
    root = Root(tmp_path / "data")
    root.shard("web/train.bin", documents(0, 2000))
    own = root.shard("web/val.bin", documents(1, 300))
    assert shardfeed("init", root).returncode == 0
    heading = "Validate on your own validation shards"
    recipe = code_under("docs/3-guides/add-data.md", heading, "toml")
    config = re.sub(r"(?m)^docs_per_source = .*", "", (root / "shardfeed.toml").read_text())
    (root / "shardfeed.toml").write_text(config.replace("[val]\n", f"[val]\n{recipe}"))
    assert shardfeed("build", root).returncode == 0
    assert (root / "val.bin").read_bytes() == val_of(own, per_source=300)
