"""The longest wait of a paced trainer, across epochs' ends and a rebuild."""

import itertools
import os
import time

from shardfeed import Client
from tests.support.daemon import Daemon
from tests.support.root import Root
from tests.tools.benchmarks.consumer import BATCH_TOKENS
from tests.tools.benchmarks.measuring import show, turns
from tests.tools.benchmarks.page_cache import make_warm
from tests.tools.benchmarks.workloads import bind_tcp, write_set

STEP_SECONDS = 0.05
RUNS = 5  # the target is for five runs of five, whatever --runs is


def run(folder, options):
    root = Root(folder)
    write_set(root, options.samples)
    tcp, seeds = bind_tcp(root), itertools.count(1)
    ways = {
        "same host": lambda: _longest(root, root, options.samples, next(seeds)),
        "TCP": lambda: _longest(root, tcp, options.samples, next(seeds)),
    }
    with Daemon(root):
        results = turns(RUNS, **ways)
    for way, waits in results.items():
        detail = ", ".join(f"{wait * 1000:.1f}" for wait in waits) + " ms"
        show(f"Longest wait / one step, {way}", max(waits) / STEP_SECONDS, detail, at_most=1)


def _longest(root, target, samples, seed):
    """Take paced steps while the set is rebuilt, until an epoch on the new snapshot has begun.

    The trainer is one rank of 64, so that epochs end often, and it pins each of them.
    """
    write_set(Root(root / "next"), samples, seed=seed)
    make_warm([max(root.stored("calibration"), key=os.path.getmtime)])
    stream = Client(target).calibration(
        "v6", BATCH_TOKENS, epochs=None, rank=0, world_size=64, run=f"pace-{seed}"
    )
    first = next(stream).info
    for file in (root / "next").glob("*v6*"):
        os.replace(file, root / file.name)
    longest, steps_on_new = 0, 0
    while steps_on_new < 40:
        time.sleep(STEP_SECONDS)
        asked = time.perf_counter()
        batch = next(stream)
        longest = max(longest, time.perf_counter() - asked)
        steps_on_new += batch.info.snapshot != first.snapshot
    stream.close()
    return longest
