"""A huge corpus at rest: 10,000 sparse shards of 100 million tokens each."""

import time

from shardfeed import Client
from tests.support.daemon import Daemon
from tests.tools.benchmarks.measuring import cpu_seconds, show
from tests.tools.benchmarks.workloads import sparse_root


def run(folder, options):
    root = sparse_root(folder, 10_000)
    started = time.perf_counter()
    with Daemon(root) as daemon:
        show("A trillion tokens: seconds to survey the shards", time.perf_counter() - started)
        started = time.perf_counter()
        with Client(root).tokens(1024, 8) as stream:
            next(stream)
            show("A trillion tokens: seconds to the first batch", time.perf_counter() - started)
        time.sleep(5)
        before = cpu_seconds(daemon)
        time.sleep(60)
        idle = (cpu_seconds(daemon) - before) / 0.6
        show("Idle over 10,000 shards, % of one core", idle, at_most=2)
