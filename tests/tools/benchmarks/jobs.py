"""A job of many ranks, held by a few `trainer` processes."""

import inspect
import itertools
import sys
from contextlib import ExitStack, contextmanager

from shardfeed import Client
from tests.tools.benchmarks.measuring import launch, reply_of
from tests.tools.benchmarks.workloads import BATCH_SIZE

PROCESSES = 8
ROUND_WINDOWS = inspect.signature(Client.tokens).parameters["refresh_windows"].default

_seeds = itertools.count(1)  # no job gains from a plan, or pages, that another has left


def round_steps(world_size):
    return ROUND_WINDOWS // (BATCH_SIZE * world_size)


@contextmanager
def job(target, world_size, ranks=None, python=sys.executable, **options):
    """Start a new run's first `ranks`, or all. Yields a function that gives each process a command."""
    ranks, seed = range(ranks or world_size), next(_seeds)
    options |= {"target": target, "world_size": world_size}
    options |= {"seed": seed, "run": f"job-{seed}"}

    def tell(command):
        for process in processes:
            print(command, file=process.stdin, flush=True)
        return list(map(reply_of, processes))

    with ExitStack() as stack:
        shares = [list(ranks[first::PROCESSES]) for first in ranks[:PROCESSES]]
        processes = [
            stack.enter_context(launch("trainer", {**options, "ranks": share}, python))
            for share in shares
        ]
        for process in processes:
            reply_of(process)
        yield tell
