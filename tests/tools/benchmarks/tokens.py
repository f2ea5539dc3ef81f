"""Token windows a second, warm and cold: against four peers, the limits and a release."""

import os

from tests.support.root import Root
from tests.tools.benchmarks import contest
from tests.tools.benchmarks.contest import Contender
from tests.tools.benchmarks.loaders.bare import DISK_SETTINGS
from tests.tools.benchmarks.measuring import show
from tests.tools.benchmarks.ways import OURS, ways_to
from tests.tools.benchmarks.workloads import BATCH_SIZE, SEQ_LEN, shard_bytes

COLD_BATCHES = 1000
WORKERS = 0, os.cpu_count(), 4 * os.cpu_count()  # on cold files, most of them wait for the disk
TUNED, ONE_THREAD = "nanoGPT, tuned", "disk, one thread"
LARGE_BATCH = 32
TARGETS = {
    ("Warm", "same host", TUNED): 0.7,
    ("Warm", "TCP", "released, TCP"): 2,
    ("Cold", "same host", ONE_THREAD): 0.8,
    (f"In batches of {LARGE_BATCH}", "same host", TUNED): 1.1,
}


def run(folder, options):
    root = Root(folder / "current")
    # In 16 shards of 100 million tokens, a cold turn's windows lie in under 2% of the pages.
    shards = [
        root.land(f"tokenized/{number:02}.bin", shard_bytes(number, 100_000))
        for number in range(options.shards)
    ]
    ways = ways_to(root, options.release)
    contenders = {name: contest.stream("tokens", way, shards) for name, way in ways.items()}
    contenders |= _peers(folder, shards)
    windows = {"paths": shards, "size": 2 * (SEQ_LEN + 1)}
    memory = Contender("bare", "from_memory", windows, shards)
    reads = {**windows, "rows": COLD_BATCHES * BATCH_SIZE}
    disks = {
        "disk": Contender("bare", "from_disk", reads, shards, DISK_SETTINGS),
        ONE_THREAD: Contender("bare", "from_disk", {**reads, "depth": 512, "threads": 1}, shards),
    }
    large = {
        name: one._replace(arguments={**one.arguments, "batch_size": LARGE_BATCH})
        for name, one in contenders.items()
        if name in (*OURS, TUNED)
    }
    os.sync()
    warm = _show("Warm", contest.warm(options.runs, {**contenders, "memory": memory}))
    _show(f"In batches of {LARGE_BATCH}", contest.warm(options.runs, large))
    results = contest.cold(options.runs, contenders | disks, COLD_BATCHES)
    cold = _show("Cold", results)
    for name in ways:
        first, whole = results[name]["first"], results[name]["seconds"]
        ratio, detail = (
            results[ONE_THREAD]["seconds"] / (whole - first),
            f"the first takes {first * 1000:.0f} ms",
        )
        show(f"Cold after the first batch, {name} / {ONE_THREAD}", ratio, detail)
    return {"Token windows, warm": warm, "Token windows, cold": cold}


def _peers(folder, shards):
    from tests.tools.benchmarks.loaders import (  # slow, and no other part needs them
        litdata,
        megatron,
        zephon,
    )

    indexed, chunked = {"folder": folder / "megatron"}, {"folder": folder / "litdata"}
    megatron.prepare(shards=shards, **indexed)
    litdata.prepare(shards=shards, **chunked)
    zephon.prepare(by_window := folder / "zephon", shards)
    chunks = sorted(chunked["folder"].glob("*.bin"))
    workers = [{"workers": count} for count in WORKERS]
    either_way = [{"mmap": mmap, **how} for mmap in (True, False) for how in workers]
    return {
        "Megatron": Contender("megatron", "tokens", indexed, shards, either_way),
        "litdata": Contender("litdata", "tokens", chunked, chunks, workers),
        "Zephon": Contender(
            "zephon",
            "tokens",
            {"folder": by_window},
            sorted(by_window.glob("*.bin")),
            zephon.SETTINGS,
        ),
        "litdata, chunk by chunk": Contender("litdata", "tokens_by_chunk", chunked, chunks),
        "nanoGPT": Contender("nanogpt", "tokens", {"paths": shards}, shards),
        TUNED: Contender("nanogpt", "bare_slices", {"paths": shards}, shards),
    }


def _show(state, results):
    rates = {name: result["rate"] for name, result in results.items()}
    for name, rate in rates.items():
        print(f"  {state}, {name}: {rate:,.0f} windows/s")
    for way in OURS:
        for other in rates:
            if other == f"released, {way}" or not other.endswith(OURS):
                target = TARGETS.get((state, way, other))
                show(f"{state}, {way} / {other}", rates[way] / rates[other], at_least=target)
    return rates
