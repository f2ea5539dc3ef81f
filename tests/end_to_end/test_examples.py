"""The examples, small, under their real launchers."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.support.daemon import free_port
from tests.support.repository import REPOSITORY
from tests.support.root import BOS, SampleSet

pytestmark = pytest.mark.slow

EXAMPLES = REPOSITORY / "docs" / "examples"
PROGRAMS = Path(sys.executable).parent


def launcher(framework):
    if framework == "torch":
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        return [PROGRAMS / "torchrun", *address, "--nproc-per-node", "2"]
    return [PROGRAMS / "mlx.launch", "-n", "2", "-p", str(free_port()), sys.executable]


def learnable_set():
    """The teacher is the mean of fixed vectors for the tokens."""
    random = np.random.default_rng(0)
    vectors = random.standard_normal((60, 16), np.float32)
    texts = [random.integers(10, 60, length) for length in random.integers(2, 12, 400)]
    teacher = np.stack([vectors[text].mean(0) for text in texts])
    return SampleSet([[BOS, *text.tolist()] for text in texts], teacher, teacher)


@pytest.mark.parametrize(("framework", "suffix"), [("torch", "pt"), ("mlx", "safetensors")])
def test_a_run_resumes_to_the_same_weights(shared, run, tmp_path, framework, suffix):
    """A checkpoint that is copied in mid-run is all that killing the job at that moment would leave."""
    if not find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    shared.root.calibration(data=learnable_set())
    shared.serve()
    script = EXAMPLES / f"distill_{framework}.py"
    options = ["--set", "v6", "--name", run, "--batch-tokens", "150", "--epochs", "2"]
    checkpoint, copy = tmp_path / f"{run}.{suffix}", tmp_path / "copy"

    def train():
        command, output = [*launcher(framework), script, shared.root, *options], ""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=tmp_path, **pipes) as job:
            for line in job.stdout:
                output += line
                if "epoch 0 step 10" in line:
                    copy.hardlink_to(checkpoint)
        assert job.returncode == 0
        return output

    whole = train()
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", whole)]
    assert losses[-1] < losses[0] / 2
    copy.replace(checkpoint)
    resumed = train()
    assert "epoch 0" not in resumed
    assert re.findall(r"weights \w{64}", resumed) == re.findall(r"weights \w{64}", whole) != []
