"""What a shard's own tokens suggest about their width, and about whether the shard is finished."""

from dataclasses import replace

import numpy as np

from shardfeed.daemon.jobs.shards.contents.layout import ShardFile, ShardLayout, Tokens
from shardfeed.daemon.problems import InputError

_DTYPE_SAMPLE_BYTES = 1 << 15
_ZERO_TAIL_TOKENS = 4096
_WRITTEN_SAMPLE_TOKENS = 1 << 18
_MANY_VALUES = 16


def other_dtype(file: ShardFile, separator: int | None) -> str | None:
    """Return the dtype that a headerless shard really has, if it is plainly not the assumed one."""
    data = file.read_bytes(0, _DTYPE_SAMPLE_BYTES)
    if file.size % 8 == 0 and _is_64_bit(data):
        return "int64"
    halves = np.frombuffer(data[: len(data) // 4 * 4], "<u2").reshape(-1, 2)
    halves = halves[halves.view("<u4")[:, 0] != 0]
    if len(halves) < 4:
        return None
    low, high = halves.T
    if file.default_dtype == "uint16":
        return "uint32" if file.size % 4 == 0 and _are_halves(low, high) else None
    return "uint16" if _are_whole_ids(low, high, separator) else None


def wrong_width_error(file: ShardFile, dtype: str) -> InputError:
    cause = f'its tokens look like {dtype}, but shards.dtype is "{file.default_dtype}"'
    if dtype == "int64":
        remedy = "Save it with `numpy.save`, whose header gives the dtype, or with narrower ids"
    else:
        remedy = f'Set shards.dtype = "{dtype}", or write the shard again'
    return InputError(file.path, cause, remedy)


def ends_in_zeros(file: ShardFile, layout: ShardLayout) -> bool:
    """Return whether the shard looks unfinished. nanoGPT creates one at full size, and then fills it."""
    tail = file.read(layout, layout.tokens - _ZERO_TAIL_TOKENS, layout.tokens)
    return len(tail) >= _ZERO_TAIL_TOKENS // 4 and not tail.any()


def written_part(file: ShardFile, layout: ShardLayout) -> ShardLayout:
    """Return the layout of an unfinished shard's start, without zeros that could pass for separators."""
    if layout.documents:
        return layout
    start = file.read(layout, 0, _WRITTEN_SAMPLE_TOKENS)
    return replace(layout, tokens=len(np.trim_zeros(start, "b")))


def _is_64_bit(data: bytes) -> bool:
    words = np.frombuffer(data[: len(data) // 8 * 8], "<u4")
    return not words[1::2].any() and int(np.count_nonzero(words)) >= _MANY_VALUES


def _are_halves(low: Tokens, high: Tokens) -> bool:
    """Return whether these pairs of uint16 values look like the two halves of uint32 ids.

    The upper half of such an id is mostly 0, and at most 15 for a vocabulary of a million.
    """
    is_narrow_vocabulary = low.max() < 16 and high.any()
    if high.max() >= 16 or is_narrow_vocabulary or (low > high).mean() <= 0.75:
        return False
    # Text in some scripts has few low ids.
    return bool((high == 0).mean() >= 0.25 or (len(high) >= 256 and high.min() < high.max()))


def _are_whole_ids(low: Tokens, high: Tokens, separator: int | None) -> bool:
    """Return whether the halves of these uint32 values look like uint16 ids in their own right.

    Two uint16 ids, read as one, mostly make an id of over a million.
    """
    if (high >= 16).mean() <= 0.5:
        return False
    whole = separator is not None and (low + (high.astype(int) << 16) == separator).any()
    if not whole and ((low == separator) | (high == separator)).any():
        return True
    if len(np.unique(high[:1024])) < _MANY_VALUES:
        return False
    # A separator before the id 0 reads as a whole one. But text has the same ids in both halves.
    return not whole or bool(np.isin(high[:1024], low[:1024]).mean() > 0.25)
