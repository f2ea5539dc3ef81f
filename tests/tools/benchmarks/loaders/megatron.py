"""megatron-core's `GPTDataset`, on the very files that we read.

For each window it makes int64 tokens and labels and a loss mask, and replaces padding: we do none
of that. It skips what `ours` lists, and its index caches are built beforehand and stay in memory.
To be kind, attention masks and resets are off, the shards are joined with no `BlendedDataset`, and
only the tokens are collated. A shard is also indexed as one document, so a window is one read, as
ours is. With real bounds it would shuffle the documents too, and read twice for most windows.
"""

import os
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tests.support.root import SEP
from tests.tools.benchmarks.loaders.torch_loading import shuffled
from tests.tools.benchmarks.workloads import SEQ_LEN

with warnings.catch_warnings(action="ignore"):  # of the GPU libraries that are missing
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
    from megatron.core.datasets.utils import Split


def prepare(folder, shards):
    folder.mkdir()
    for shard in shards:
        (folder / shard.name).symlink_to(shard)
        builder = IndexedDatasetBuilder(os.devnull, np.uint16)
        builder.add_document([], [shard.stat().st_size // 2])
        builder.finalize(str(folder / f"{shard.stem}.idx"))
    _dataset(folder, mmap=True)


def tokens(folder, seed, mmap, workers):
    yield from shuffled(_dataset(folder, mmap), seed, workers, _collate)


def _collate(samples):
    return torch.stack([sample["tokens"] for sample in samples])


def _dataset(folder, mmap):
    prefixes = [str(index.with_suffix("")) for index in sorted(Path(folder).glob("*.idx"))]
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=SEQ_LEN,
        blend=(prefixes, None),
        split="1,0,0",
        path_to_cache=f"{folder}/cache",
        mmap_bin_files=mmap,
        tokenizer=SimpleNamespace(vocab_size=50_000, eod=SEP, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    documents, shards = np.zeros(1, np.int32), []
    for prefix in prefixes:
        indexed = GPTDataset.build_low_level_dataset(prefix, config)
        shards.append(GPTDataset(indexed, prefix, documents, None, Split.train, config))
    return torch.utils.data.ConcatDataset(shards)
