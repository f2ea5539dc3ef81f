"""Zephon, on a copy of the tokens in litdata's format, in which each window is one sample.

It is built to tokenize, mix and pack as it reads, from object stores too, and each sample carries a
record of where it came from. Windows that need no work are therefore not what it is made for.
"""

import json

import numpy as np
from litdata import TokensLoader
from litdata.streaming import Cache
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from tests.tools.benchmarks.workloads import BATCH_SIZE, SEQ_LEN

SETTINGS = [{"runner": "inline"}, {"runner": "threads"}]


def prepare(folder, shards):
    folder.mkdir()
    width, cache = SEQ_LEN + 1, Cache(str(folder), chunk_bytes="200MB", item_loader=TokensLoader())
    tokens = (np.fromfile(shard, np.uint16) for shard in shards)
    windows = (row for own in tokens for row in own[: len(own) // width * width].reshape(-1, width))
    for number, window in enumerate(windows):
        cache[number] = window
    cache.done()
    cache.merge()
    index = json.loads((folder / "index.json").read_text())
    index["config"]["block_size"] = width  # litdata takes this when reading, and Zephon from here
    (folder / "index.json").write_text(json.dumps(index))


def tokens(folder, seed, runner):
    """Windows from anywhere, as the others give."""
    order = StaticMixtureWorkSource(
        [Dataset.from_path("tokens", str(folder))],
        {"tokens": 1},
        seed=seed,
        shuffle_block_size="global",
    )
    while True:
        for batch in Pipeline(order).batch(BATCH_SIZE).options(runner=runner):
            yield np.array([record.payload for record in batch.records])
