"""Hundreds of ranks over TCP: what they cost the daemon, and whether a burst of them is served.

Each turn has a new daemon, so that it meets no memory or backlog of the turn before.
"""

import threading
from contextlib import contextmanager, suppress
from functools import partial

from tests.support.daemon import Daemon, memory_of
from tests.tools.benchmarks import table
from tests.tools.benchmarks.jobs import job, round_steps
from tests.tools.benchmarks.measuring import cpu_seconds, medians, show, turns
from tests.tools.benchmarks.workloads import BATCH_SIZE, SEQ_LEN, bind_tcp, sparse_root

FEW = 8
ROUNDS = 3
PATIENCE = 600  # seconds: only the burst is held to the default timeout


def run(folder, options):
    many, runs = options.ranks, options.runs
    root = sparse_root(folder / "tokens", 10_000)
    # A job that takes longer would otherwise be charged for more scans.
    root.configure(watch={"rescan_seconds": 3600})
    small, large = medians(
        runs, few=partial(_cost, root, FEW), many=partial(_cost, root, many)
    ).values()
    detail = f"{large['cpu'] * 1000:.3f} ms against {small['cpu'] * 1000:.3f} ms"
    ratio = large["cpu"] / small["cpu"]
    show(f"Daemon CPU a batch on 10,000 shards, {many} ranks / {FEW}", ratio, detail, at_most=2)
    for ranks, cost in ((FEW, small), (many, large)):
        millions = BATCH_SIZE * SEQ_LEN / cost["cpu"] / 1e6
        show(f"Millions of tokens for a second of daemon CPU, {ranks} ranks", millions)
    detail = f"{large['memory'] / 1e6:.0f} MB against {small['memory'] / 1e6:.0f} MB"
    ratio = large["memory"] / small["memory"]
    show(f"A feeder's peak private memory, {many} ranks / {FEW}", ratio, detail)

    bursts = turns(runs, burst=partial(_burst, root, many))["burst"]
    detail = "; ".join("{served} in {seconds:.1f} s".format(**burst) for burst in bursts)
    detail += f"; a feeder's peak: {max(burst['memory'] for burst in bursts) / 1e6:.0f} MB"
    fewest = min(burst["served"] for burst in bursts)
    show(f"Served in time, of a burst of {many} ranks", fewest / many, detail, at_least=1)

    table.show_round(folder, root, many, runs)
    table.show_state_dict(folder, many, runs, options.release)


def _cost(root, ranks):
    """The daemon's CPU seconds a batch, over whole rounds. The first round is left out."""
    tcp, steps = bind_tcp(root), round_steps(ranks)
    with (
        Daemon(root) as daemon,
        _feeder_memory(daemon) as memory,
        job(tcp, ranks, timeout=PATIENCE) as tell,
    ):
        for _ in range(steps):
            tell("steps 1")
        before = cpu_seconds(daemon)
        for _ in range(ROUNDS * steps):
            tell("steps 1")
        spent = cpu_seconds(daemon) - before
    return {"cpu": spent / (ROUNDS * steps * ranks), "memory": max(memory)}


def _burst(root, ranks):
    tcp = bind_tcp(root)
    with Daemon(root) as daemon, _feeder_memory(daemon) as memory, job(tcp, ranks) as tell:
        served = [seconds for reply in tell("burst") for seconds in reply]
    return {"served": len(served), "seconds": max(served, default=0), "memory": max(memory)}


@contextmanager
def _feeder_memory(daemon):
    """Yields a list that gets each feeder's private memory, 50 times a second."""
    feeders, samples, ended = daemon.workers("feeder"), [], threading.Event()

    def sample():
        while not ended.wait(0.02):
            for pid in feeders:
                with suppress(OSError):
                    samples.append(memory_of(pid))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        ended.set()
        thread.join()
