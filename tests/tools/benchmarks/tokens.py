"""Token windows a second, warm and cold: against a release, three peers and the limits."""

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
PEERS = "Megatron", "litdata", "nanoGPT", "nanoGPT, tuned"
BY_CHUNK = "litdata, chunk by chunk"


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
    disk = Contender(
        "bare", "from_disk", {**windows, "rows": COLD_BATCHES * BATCH_SIZE}, shards, DISK_SETTINGS
    )
    os.sync()
    results = contest.warm(options.runs, {**contenders, "memory": memory})
    warm = _show("Warm", results, "memory")
    results = contest.cold(options.runs, {**contenders, "disk": disk}, COLD_BATCHES)
    cold = _show("Cold", results, "disk")
    return {"Token windows, warm": warm, "Token windows, cold": cold}


def _peers(folder, shards):
    from tests.tools.benchmarks.loaders import (  # slow, and no other part needs them
        litdata,
        megatron,
    )

    indexed, chunked = {"folder": folder / "megatron"}, {"folder": folder / "litdata"}
    megatron.prepare(shards=shards, **indexed)
    litdata.prepare(shards=shards, **chunked)
    chunks = sorted(chunked["folder"].glob("*.bin"))
    workers = [{"workers": count} for count in WORKERS]
    either_way = [{"mmap": mmap, **how} for mmap in (True, False) for how in workers]
    return {
        "Megatron": Contender("megatron", "tokens", indexed, shards, either_way),
        "litdata": Contender("litdata", "tokens", chunked, chunks, workers),
        BY_CHUNK: Contender("litdata", "tokens_by_chunk", chunked, chunks),
        "nanoGPT": Contender("nanogpt", "tokens", {"paths": shards}, shards),
        "nanoGPT, tuned": Contender("nanogpt", "bare_slices", {"paths": shards}, shards),
    }


def _show(state, results, limit):
    rates = {name: result["rate"] for name, result in results.items()}
    for name, rate in rates.items():
        print(f"  {state}, {name}: {rate:,.0f} windows/s")
    for way in OURS:
        if released := rates.get(f"released, {way}"):
            show(f"{state} tokens / released, {way}", rates[way] / released, at_least=1)
        for peer in PEERS:
            # The peers read in the trainer's own host, so only that way has a target.
            target = 1 if way == "same host" else None
            show(f"{state} tokens, {way} / {peer}", rates[way] / rates[peer], at_least=target)
        show(f"{state} tokens, {way} / {BY_CHUNK}", rates[way] / rates[BY_CHUNK])
        show(f"{state} tokens, {way} / the limit of the {limit}", rates[way] / rates[limit])
    return rates
