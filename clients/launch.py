"""A trainer's rank, and the check that a trainer of several processes has not forgotten to give it.

A launcher is recognised by the variables that it sets, or by the state of a framework that the
trainer has already imported. Nothing here imports a framework or starts one.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.streams.world import World

_SIZE_VARIABLES = (
    "WORLD_SIZE",  # torchrun, accelerate and DeepSpeed
    "OMPI_COMM_WORLD_SIZE",  # Open MPI
    "PMI_SIZE",  # MPICH and Intel MPI
    "MPI_LOCALNRANKS",  # the same two, also where they speak PMIx
    "MV2_COMM_WORLD_SIZE",  # MVAPICH
    "PALS_LOCAL_SIZE",  # Cray's mpiexec, which counts only this host's processes
    "MLX_WORLD_SIZE",  # mlx.launch with NCCL
)
_RANK_VARIABLES = "SLURM_PROCID", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "MLX_RANK"
"""Variables that hold a rank. Where a launcher gives no count, a rank above 0 shows that others run."""
_RANK_LIST_VARIABLES = "MLX_HOSTFILE", "MLX_IBV_DEVICES"
"""For its ring and JACCL backends, mlx.launch names a JSON file with one entry for each rank."""
_LAST_SRUN_STEP = 0xFFFFFFF0
"""The highest id of a real job step. Higher ids stand for a batch script, a shell and the like."""


def world_of(rank: int | None, world_size: int | None, settings: Settings) -> World:
    """Return the checked rank and world size. If neither is given, this process must be the only one."""
    if (rank is None) != (world_size is None):
        raise UsageError("Pass both rank and world_size, or neither.")
    if rank is not None:
        return World.checked(rank, world_size, settings)
    if sign := next(_signs_of_other_ranks(), None):
        raise UsageError(
            f"{sign}, but no rank was given, so every rank would get the same data. Pass rank, "
            "world_size and run; or rank=0, world_size=1 if this process is to read the whole stream."
        )
    return World()


def launched_world() -> World:
    """Return this process's place among those that torchrun, srun or MPI started, or else `World()`."""
    of_srun = [("SLURM_PROCID", size) for size in _srun_size_variables()]
    pairs = ("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), *of_srun
    for rank, size in (*pairs, ("PMI_RANK", "PMI_SIZE")):
        if rank in os.environ and _number(rank) < _number(size):
            return World(_number(rank), _number(size))
    return World()


def require_joined(processes: int, framework: str, remedy: str) -> None:
    """Refuse a training whose framework counts one process, where a launcher has started several."""
    if processes == 1 and (launched := launched_world().size) > 1:
        raise UsageError(
            f"A launcher has started {launched} processes, but {framework} has not joined them, so each "
            f"would train a model of its own on the same batches. {remedy}. If each process is meant "
            'to train alone, begin the program with: os.environ.update(RANK="0", WORLD_SIZE="1")'
        )


def _signs_of_other_ranks() -> Iterator[str]:
    """Yield each sign that this process is one of several, worded for an error message."""
    for name in (*_SIZE_VARIABLES, *_srun_size_variables()):
        if _number(name) > 1:
            yield f"{name} is {_number(name)}"
    for name in _RANK_LIST_VARIABLES:
        if (ranks := _listed_ranks(name)) > 1:
            yield f"{name} lists {ranks} ranks"
    for name in _RANK_VARIABLES:
        if _number(name) > 0:
            yield f"{name} is {_number(name)}"
    if (ranks := _torch_ranks()) > 1:
        yield f"A torch process group of {ranks} is running"
    if (ranks := _jax_processes()) > 1:
        yield f"JAX is running in {ranks} processes"


def _srun_size_variables() -> list[str]:
    """Return the Slurm variable that counts this job step's tasks, if srun started this process.

    SLURM_NTASKS is also set where one process holds the whole allocation, so it counts only in a step.
    """
    if _number("SLURM_STEP_ID") > _LAST_SRUN_STEP:
        return []
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return ["SLURM_STEP_NUM_TASKS"]
    return ["SLURM_NTASKS"] if os.environ.get("SLURM_STEP_ID", "").isdecimal() else []


def _listed_ranks(name: str) -> int:
    try:
        ranks = json.loads(Path(os.environ[name]).read_bytes())
    except (KeyError, OSError, ValueError):  # a launch of one process leaves the file empty
        return 1
    return len(ranks) if isinstance(ranks, list) else 1


def _torch_ranks() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return 1


def _jax_processes() -> int:
    """Return the number of JAX's processes, without starting its backends.

    `jax.process_count` would start them, after which `jax.distributed.initialize` fails. JAX has no other
    public way to ask, so this reads its private modules, and allows for their attributes to be missing.
    """
    bridge = sys.modules.get("jax._src.xla_bridge")
    if getattr(bridge, "backends_are_initialized", lambda: False)():
        return int(sys.modules["jax"].process_count())
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return getattr(state, "num_processes", None) or 1


def _number(name: str) -> int:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else 0
