"""How the peers that are torch datasets are read."""

import warnings

import numpy as np
import torch
from torch.utils.data import DataLoader

from tests.tools.benchmarks.workloads import BATCH_SIZE

_HANDED_OVER = 32 * BATCH_SIZE


def shuffled(dataset, seed, workers, collate):
    """Batches of windows from anywhere in `dataset`.

    To be kind, they are drawn with replacement, and workers hand over 32 batches at a time.
    """
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    torch.set_num_threads(1)
    random, size = np.random.default_rng(seed), len(dataset)
    draws = iter(lambda: random.integers(size, size=_HANDED_OVER).tolist(), None)
    for rows in DataLoader(dataset, batch_sampler=draws, num_workers=workers, collate_fn=collate):
        yield from rows.split(BATCH_SIZE)
