"""What the index of the shards costs: CPU, disk and memory, and a run's wait for its first batch."""

import itertools
import os
import shutil
import time

import numpy as np
import psutil
import xxhash

from shardfeed import Client
from tests.support.daemon import COMMAND, Daemon
from tests.support.root import SEP, Root
from tests.tools.benchmarks.measuring import cost_of, medians, show
from tests.tools.benchmarks.page_cache import make_warm
from tests.tools.benchmarks.workloads import BATCH_SIZE, SEQ_LEN, shard_bytes

_runs = itertools.count()


def run(folder, options):
    large, small = _root(folder / "large", 20), _root(folder / "small", 2)
    _show_rate(small, large, options.runs)
    _show_size_and_restart(large)
    _show_first_batch(small, large, options.runs)
    shutil.rmtree(large)
    _show_memory(Root(folder / "one shard"))


def _root(path, shards):
    """Each shard has 100,000 documents of about 1,000 tokens, in 200 MB."""
    root = Root(path)
    for number in range(shards):
        root.land(f"tokenized/{number:02}.bin", shard_bytes(number, 100_000))
    os.sync()
    return root


def _shards_of(root):
    return sorted(root.path.glob("tokenized/*"))


def _show_rate(small, large, runs):
    """The rate is that of the shards which `large` has more. So starting processes does not count."""

    def build(root):
        shutil.rmtree(root / ".shardfeed", ignore_errors=True)
        make_warm(_shards_of(root))
        return cost_of([*COMMAND, "build", root])["cpu"]

    more = _shards_of(large)[len(_shards_of(small)) :]
    cpu = medians(runs, ours=lambda: build(large) - build(small), bare=lambda: _bare_pass(more))
    size = sum(path.stat().st_size for path in more)
    detail = f"{size / cpu['ours'] / 1e9:.2f} against {size / cpu['bare'] / 1e9:.2f} GB"
    show("Indexed a CPU second / a bare pass", cpu["bare"] / cpu["ours"], detail, at_least=0.5)


def _show_size_and_restart(root):
    shards = _shards_of(root)
    size = sum(path.stat().st_size for path in shards)
    stored = sum(path.stat().st_size for path in root.stored("index"))
    show("The index, % of the shards", 100 * stored / size, at_most=2)
    with Daemon(root) as daemon:
        supervisor = psutil.Process(daemon.process.pid)
        # A process's count includes those of its children that have ended.
        read = sum(one.io_counters().read_chars for one in [supervisor, *supervisor.children()])
    show("Bytes that a restart reads / one shard", read * len(shards) / size, at_most=1)


def _bare_pass(shards):
    """The CPU seconds that it takes to find and hash the documents, and to hash each file."""
    started = time.process_time()
    for path in shards:
        whole = xxhash.xxh3_128()
        with open(path, "rb", buffering=0) as file:
            while block := file.read(1 << 20):
                whole.update(block)
                ends = 2 * (np.flatnonzero(np.frombuffer(block, np.uint16) == SEP) + 1)
                view = memoryview(block)
                for start, stop in itertools.pairwise(ends.tolist()):
                    xxhash.xxh3_64_intdigest(view[start:stop])
    return time.process_time() - started


def _show_first_batch(small, large, runs):
    def first_batch(root, pack):
        """The daemon is new, and has neither searched an index nor packed a row."""
        shutil.rmtree(root / ".shardfeed/store/cache", ignore_errors=True)
        with Daemon(root):
            next(Client(root).validation(SEQ_LEN))  # so that the feeders have started
            started, name = time.perf_counter(), f"run-{next(_runs)}"
            with Client(root).tokens(SEQ_LEN, BATCH_SIZE, run=name, pack=pack) as stream:
                next(stream)
                return time.perf_counter() - started

    for rows, pack in (("windows", False), ("packed", True)):
        seconds = medians(
            runs,
            small=lambda pack=pack: first_batch(small, pack),
            large=lambda pack=pack: first_batch(large, pack),
        )
        detail = "{large:.3f} against {small:.3f} s".format(**seconds)
        ratio = seconds["large"] / seconds["small"]
        show(f"First batch, 2 million documents / 200,000, {rows}", ratio, detail, at_most=10)


def _show_memory(root):
    part = shard_bytes(0, 100_000)
    with open(root / "tokenized/large.bin", "wb") as file:
        while file.tell() < 10**10:
            file.write(part)
    memory = cost_of([*COMMAND, "build", root])["memory"]
    show("The builder's memory on a shard of 10 GB, in MB", memory / 1e6, at_most=500)
