"""A launch of several processes in which no rank is given."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from shardfeed import Client, UsageError
from tests.support.daemon import free_port

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
OPENS_A_STREAM = """
import shardfeed
try:
    shardfeed.Client("data").tokens()
    print("opened")
except shardfeed.UsageError as refusal:
    print(refusal)
"""


def assert_refused_without_a_rank(sign):
    client = Client("data")
    for stream in (client.tokens, client.validation, lambda **how: client.calibration("v6", **how)):
        with pytest.raises(UsageError, match=f"{sign}, but no rank .* rank=0, world_size=1"):
            stream()
        assert stream(rank=0, world_size=1).options.world.size == 1


def printed_by(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("variables", "sign"),
    [
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE is 2"),
        (
            ALLOCATION | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"},
            "SLURM_STEP_NUM_TASKS is 2",
        ),
        (ALLOCATION | {"SLURM_STEP_ID": "3"}, "SLURM_NTASKS is 4"),
        (ALLOCATION | {"SLURM_PROCID": "1"}, "SLURM_PROCID is 1"),
        ({"WORLD_SIZE": "1", "OMPI_COMM_WORLD_SIZE": "2"}, "OMPI_COMM_WORLD_SIZE is 2"),
        ({"PMI_SIZE": "3"}, "PMI_SIZE is 3"),
        ({"PMIX_RANK": "0", "MPI_LOCALNRANKS": "2"}, "MPI_LOCALNRANKS is 2"),
        ({"PMIX_RANK": "1"}, "PMIX_RANK is 1"),
        ({"MV2_COMM_WORLD_SIZE": "2"}, "MV2_COMM_WORLD_SIZE is 2"),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4"}, "PALS_LOCAL_SIZE is 4"),
        ({"MLX_RANK": "0", "MLX_WORLD_SIZE": "2"}, "MLX_WORLD_SIZE is 2"),
        ({"MLX_RANK": "1"}, "MLX_RANK is 1"),
    ],
)
def test_a_launchers_variables(monkeypatch, variables, sign):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_refused_without_a_rank(sign)


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param(ALLOCATION, id="sbatch"),
        pytest.param({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}, id="salloc"),
        pytest.param(ALLOCATION | {"SLURM_STEP_ID": "4294967290"}, id="interactive step"),
        pytest.param(ALLOCATION | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}, id="srun"),
        pytest.param({"WORLD_SIZE": "1", "PMI_SIZE": "1", "PMI_RANK": "0"}, id="one rank"),
        pytest.param({"MLX_RANK": "0", "MLX_HOSTFILE": "/dev/null"}, id="one mlx rank"),
    ],
)
def test_one_process_needs_no_rank(monkeypatch, caplog, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Client("data").tokens().options.world.size == 1
    assert not caplog.records


def test_rank_0_of_mlx_over_rdma(monkeypatch, tmp_path):
    (devices := tmp_path / "devices").write_text(json.dumps([[None, "en2"], ["en3", None]]))
    monkeypatch.setenv("MLX_RANK", "0")
    monkeypatch.setenv("MLX_IBV_DEVICES", str(devices))
    assert_refused_without_a_rank("MLX_IBV_DEVICES lists 2 ranks")


@pytest.mark.slow
def test_every_rank_of_mlx_launch(tmp_path):
    pytest.importorskip("mlx")
    (script := tmp_path / "train.py").write_text(OPENS_A_STREAM)
    launch = Path(sys.executable).with_name("mlx.launch"), "-n", "2", "-p", str(free_port())
    printed = printed_by(*launch, sys.executable, script)
    assert printed.count("MLX_HOSTFILE lists 2 ranks") == 2


@pytest.mark.slow
def test_a_torch_process_group():
    distributed = pytest.importorskip("torch.distributed")
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    distributed.init_process_group("fake", rank=0, world_size=2, store=fake.FakeStore())
    try:
        assert_refused_without_a_rank("A torch process group of 2 is running")
    finally:
        distributed.destroy_process_group()


@pytest.mark.slow
def test_jax_before_and_after_its_backends_start():
    pytest.importorskip("jax")
    # The first stream is opened before `initialize`, which fails if that has started the backends.
    joins = f"jax.distributed.initialize('127.0.0.1:{free_port()}', 2, int(sys.argv[1]))"
    program = OPENS_A_STREAM.join(["import sys, jax", joins, "jax.devices()", ""])
    ranks = [
        subprocess.Popen([sys.executable, "-c", program, rank], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        for rank in ranks:
            printed, _ = rank.communicate(timeout=180)
            assert (printed.count("opened"), printed.count("JAX is running in 2")) == (1, 2)
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.slow
def test_the_check_imports_no_framework():
    loaded = "import sys; print({'torch', 'jax', 'mlx', 'mpi4py'} & sys.modules.keys())"
    assert printed_by(sys.executable, "-c", OPENS_A_STREAM + loaded).split() == ["opened", "set()"]
