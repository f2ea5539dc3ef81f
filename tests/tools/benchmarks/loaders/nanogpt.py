"""nanoGPT's way: slices of an `np.memmap` at random offsets.

It widens to int64, where we give int32. It draws with replacement, so it has no epochs and no
position to resume from, and a file that is cut under its map kills the process.
"""

import numpy as np

from tests.tools.benchmarks.workloads import BATCH_SIZE, SEQ_LEN


def tokens(paths, seed):
    """It has no settings. To be kind, inputs and targets are one slice, and the maps are kept."""
    yield from _slices([np.memmap(path, np.uint16, "r") for path in paths], seed, BATCH_SIZE)


def bare_slices(paths, seed, batch_size=BATCH_SIZE):
    """The fastest that we can make of that idea: slicing a plain array skips `np.memmap`'s Python."""
    shards = [np.memmap(path, np.uint16, "r").view(np.ndarray) for path in paths]
    yield from _slices(shards, seed, batch_size)


def _slices(shards, seed, batch_size):
    ends = len(shards), min(map(len, shards)) - SEQ_LEN
    random = np.random.default_rng(seed)
    while True:
        for places in random.integers(ends, size=(64, batch_size, 2)).tolist():
            rows = [shards[shard][at : at + SEQ_LEN + 1] for shard, at in places]
            yield np.array(rows, np.int64)
