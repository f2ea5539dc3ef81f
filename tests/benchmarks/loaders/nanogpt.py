"""nanoGPT's `get_batch`: slices of an `np.memmap` at random offsets.

It widens to int64, where we give int32. It draws with replacement, so it has no epochs and no
position to resume from. This is kinder than the original, which has no settings: the maps are made
once and not for each batch, inputs and targets are one slice, and no tensor is made.
"""

import numpy as np

from tests.benchmarks.workloads import BATCH_SIZE, SEQ_LEN


def tokens(paths, seed):
    shards = [np.memmap(path, np.uint16, "r").view(np.ndarray) for path in paths]
    ends = len(shards), min(map(len, shards)) - SEQ_LEN
    random = np.random.default_rng(seed)
    while True:
        for places in random.integers(ends, size=(64, BATCH_SIZE, 2)).tolist():
            rows = [shards[shard][at : at + SEQ_LEN + 1] for shard, at in places]
            yield np.array(rows, np.int64)
