"""A launch of several processes in which no rank is given."""

import pytest

from shardfeed import Client


@pytest.mark.parametrize(
    ("variables", "sign"),
    [
        ({"SLURM_NTASKS": "4"}, "SLURM_NTASKS is 4"),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "2"}, "SLURM_STEP_NUM_TASKS is 2"),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "OMPI_COMM_WORLD_SIZE is 2"),
        ({"PMI_SIZE": "3"}, "PMI_SIZE is 3"),
        ({"PMI_SIZE": "1"}, None),
        ({"MLX_RANK": "1"}, "MLX_RANK is 1"),
    ],
)
def test_it_gets_a_warning_unless_a_rank_is_given(monkeypatch, caplog, variables, sign):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Client("data").tokens(rank=0, world_size=1)
    assert not caplog.records
    Client("data").tokens()
    assert [sign in message for message in caplog.messages] == ([True] if sign else [])
