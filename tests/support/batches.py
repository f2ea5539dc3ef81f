"""Comparing batches."""

import hashlib

import numpy as np


def digest(batch):
    """Return a digest of a batch's arrays and info, whatever the order of its keys."""
    result = hashlib.sha256(repr(tuple(batch.info)).encode())
    for name, array in sorted(batch.items()):
        result.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
    return result.hexdigest()[:20]


def digests(batches):
    return [digest(batch) for batch in batches]


def indices(batches):
    """Return the sorted `idx` values of the batches that have any weight."""
    return sorted(i for batch in batches if batch.info.weight for i in batch["idx"].tolist())


def assert_rows(batch, data, first_idx=0, **recipe):
    """Each row of `batch` that belongs to `data` is what the original loader gives."""
    for at, index in enumerate(batch["idx"] - first_idx):
        if 0 <= index < len(data.lines):
            tokens, embedding = data.row(index, batch["is_query"][at], **recipe)
            padding = [0] * (batch["tokenized"].shape[1] - len(tokens))
            assert batch["tokenized"][at].tolist() == tokens + padding
            assert batch["eos_pos"][at] == len(tokens) - 1
            np.testing.assert_array_equal(batch["embedding"][at], embedding)


def window_starts(batches):
    """Return where each window of numbered shards begins, as its shard's number and a position."""
    rows = [row for batch in batches for row in batch["tokens"][:, :2].tolist()]
    return [divmod((first if first > 4 else second - 1) - 100, 100_000) for first, second in rows]
