"""What a shard's own tokens suggest about it, for error messages and `inspect`."""

import numpy as np

from shardfeed.daemon.jobs.shards.layout import ShardFile, ShardLayout

_SAMPLE_TOKENS = 1 << 18
_DTYPE_SAMPLE_BYTES = 1 << 15
# End-of-text in GPT-2, cl100k, o200k, Llama 3 and Qwen.
_WELL_KNOWN_SEPARATORS = (50256, 100257, 199999, 128001, 128000, 151643)
_ZERO_TAIL_TOKENS = 4096


def likely_separator(file: ShardFile, layout: ShardLayout) -> int | None:
    """A shard mostly ends or starts with its separator, and has no two of them close together."""
    if not layout.tokens:
        return None
    sample = file.read(layout, 0, _SAMPLE_TOKENS)
    last, first = int(file.read(layout, layout.tokens - 1, layout.tokens)[0]), int(sample[0])
    values, counts = np.unique(sample, return_counts=True)
    seen = dict(zip(values.tolist(), counts.tolist(), strict=True))
    known = [token for token in _WELL_KNOWN_SEPARATORS if seen.get(token, 0) > 1]
    recurring = [token for token in (last, first) if seen.get(token, 0) > 1]
    # Tokenizers that put their special tokens first give them the lowest ids.
    lowest = [token for token in range(5) if 1 < seen.get(token, 0) <= len(sample) // 4]
    special = [token for token in recurring if token in known or token < 5]
    return next(iter(special + known + recurring + lowest), last)


def other_dtype(file: ShardFile, layout: ShardLayout, separator: int | None) -> str | None:
    """The dtype that a headerless shard really has, if it is plainly not the assumed one."""
    if not layout.assumed:
        return None
    data = file.copy(0, _DTYPE_SAMPLE_BYTES)
    halves = np.frombuffer(data[: len(data) // 4 * 4], "<u2").reshape(-1, 2)
    halves = halves[halves.view("<u4")[:, 0] != 0]
    if len(halves) < 4:
        return None
    low, high = halves.T
    if layout.dtype.itemsize == 2:
        # The upper half of a uint32 id is 0, or at most 15 for a vocabulary of a million.
        wide = high.max() < 16 and (high == 0).mean() >= 0.25 and (low > high).mean() > 0.75
        narrow_vocabulary = low.max() < 16 and high.any()
        return "uint32" if wide and not narrow_vocabulary and file.size % 4 == 0 else None
    huge = (high >= 16).mean() > 0.5
    whole_separator = separator is not None and (low + (high.astype(int) << 16) == separator).any()
    return "uint16" if huge and not whole_separator and (halves == separator).any() else None


def ends_in_zeros(file: ShardFile, layout: ShardLayout) -> bool:
    """nanoGPT creates a shard at full size and then fills it, so this one is not finished."""
    tail = file.read(layout, layout.tokens - _ZERO_TAIL_TOKENS, layout.tokens)
    return len(tail) >= _ZERO_TAIL_TOKENS // 4 and not tail.any()
