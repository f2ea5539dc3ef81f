"""A trainer's share of the job, and noticing a launch of several that was given none."""

import os
import sys

from shardfeed.clients.log import warn
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.settings import Settings, Share

_REMEDY = "Pass rank, world_size and run; or rank=0, world_size=1 if that is meant."
_MPI_SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"


def share_of(rank: int | None, world_size: int | None, settings: Settings) -> Share:
    if (rank is None) != (world_size is None):
        raise UsageError("Pass both rank and world_size, or neither.")
    if rank is not None:
        return Share.checked(rank, world_size, settings)
    if _number("WORLD_SIZE") > 1:
        raise UsageError(
            f"WORLD_SIZE is {_number('WORLD_SIZE')}, but no rank was given, so every rank would "
            f"get the same data. {_REMEDY}"
        )
    # These launchers also start processes that have nothing to do with each other.
    if sign := _sign_of_other_ranks():
        warn(f"{sign}, but no rank was given, so every process gets the same data. {_REMEDY}")
    return Share()


def _sign_of_other_ranks() -> str | None:
    # Within `srun`, the step's count holds, and not the whole job's.
    slurm = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
    for name in (slurm, *_MPI_SIZES, "MLX_WORLD_SIZE"):
        if _number(name) > 1:
            return f"{name} is {_number(name)}"
    if _number("MLX_RANK") > 0:  # most of mlx's backends give no count
        return f"MLX_RANK is {_number('MLX_RANK')}"
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized() and torch.get_world_size() > 1:
        return f"A torch process group of {torch.get_world_size()} is running"
    return None


def _number(name: str) -> int:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else 0
