"""litdata's `TokensLoader`, on a copy of the tokens in its own format: one chunk for each shard.

It looks up each window's chunk and copies the window by itself, and it can read from object
stores, which we cannot. It skips what `ours` lists, and leaves the tokens as uint16.
"""

import os

import numpy as np
import torch
from litdata import StreamingDataset, TokensLoader
from litdata.streaming import Cache

from tests.tools.benchmarks.loaders.torch_loading import shuffled
from tests.tools.benchmarks.workloads import BATCH_SIZE, SEQ_LEN


def prepare(folder, shards):
    folder.mkdir()
    room = shards[0].stat().st_size * 3 // 2  # for one shard and a header, but not for two
    cache = Cache(str(folder), chunk_bytes=room, item_loader=TokensLoader())
    for number, shard in enumerate(shards):
        cache[number] = np.fromfile(shard, np.uint16)
    cache.done()
    cache.merge()


def tokens(folder, seed, workers):
    """Windows from anywhere, as the others give. Every chunk stays mapped."""
    dataset = _dataset(folder, max_pre_download=len(os.listdir(folder)))
    yield from shuffled(_ByIndex(dataset), seed, workers, _collate)


def tokens_by_chunk(folder, seed):
    """Its own `shuffle=True`, which is no match for the others' order, and so has no target.

    It finishes one chunk before the next, in runs of 256 neighbouring windows, which the disk reads
    in order. All the rows of a batch thus come from the same half a megabyte.
    """
    dataset = _dataset(folder, shuffle=True, seed=seed)
    while True:
        yield from map(_collate, zip(*[(row for row in dataset)] * BATCH_SIZE, strict=False))


def _dataset(folder, **settings):
    return StreamingDataset(folder, item_loader=TokensLoader(SEQ_LEN + 1), **settings)


def _collate(rows):
    return torch.from_numpy(np.array(rows))


class _ByIndex:
    """A `DataLoader` takes no sampler for an `IterableDataset`, so this hides that it is one."""

    def __init__(self, dataset):
        self._dataset = dataset

    def __len__(self):
        return len(self._dataset)

    def __getitem__(self, index):
        return self._dataset[index]
