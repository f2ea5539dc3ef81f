"""Arrays that lie among shards and could be read as tokens: loss masks, and arrays of floats.

Each check looks at a few blocks that are spread over the array, and raises `NotAShardError` only
on a sign that the ids of a text cannot show.
"""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.shards.contents.layout import NotAShardError, ShardFile, ShardLayout
from shardfeed.daemon.problems import InputError

LOSS_MASK = "a loss mask"
FLOATS = "an array of floats"
IGNORED_LABEL = -100
"""What torch and GPT-NeoX write in place of a token that is not trained on."""
_BLOCKS, _BLOCK_BYTES, _WIDEST_ITEM = 4, 1 << 13, 16
_FEWEST_VALUES, _FEWEST_HALF_FLOATS = 32, 512
_WITHOUT_SIGN = 0x7FFF
_USUAL_TOP_BITS = 0x2B80, 0x4980
"""The first 16 bits of the float32 values 1e-12 and 1e6. The same values in float64 lie between."""
_USUAL_HALF_FLOATS = 0x0400, 0x5C00
"""The bits of the float16 values 0.00006 and 256. The same values in bfloat16 lie between."""


def check_headerless(file: ShardFile) -> None:
    """Raise if the bytes of a file with no header and no index show that it holds no tokens."""
    data = _sample(file, 0, file.size)
    if (
        _are_flags(_view(data, "u1"))
        or IGNORED_LABEL in _view(data, "<i4")
        or _has_narrow_labels(data)
    ):
        raise NotAShardError(LOSS_MASK)
    for width in (4, 8):
        if file.size % width == 0 and _are_wide_floats(data, width):
            refuse_floats(file, 0, f"<f{width}")
    if file.size % 2 == 0 and _are_half_floats(data):
        raise NotAShardError(FLOATS)


def check_integers(file: ShardFile, layout: ShardLayout) -> None:
    """Raise if the integers that a header or an index describes are a loss mask."""
    data = _sample(file, layout.start, layout.start + layout.tokens * layout.dtype.itemsize)
    values = _view(data, layout.dtype)
    if (
        _are_flags(values)
        or (layout.dtype.kind == "i" and IGNORED_LABEL in values)
        or _has_narrow_labels(data)
    ):
        raise NotAShardError(LOSS_MASK)


def refuse_floats(file: ShardFile, start: int, *dtypes: str | np.dtype[Any]) -> NoReturn:
    """Raise for an array of floats of one of these types, which begins at byte `start`.

    Such a file is passed over. But if its values are whole numbers it is rejected, since they were
    meant as tokens.
    """
    data = _sample(file, start, file.size)
    for dtype in dtypes:
        values = _view(data, dtype)
        with np.errstate(invalid="ignore"):
            are_whole = ((values >= 0) & (values % 1 == 0)).all()
        if are_whole and (values > 1).any():
            remedy = "Save token ids as integers, or list the file in shards.exclude"
            raise InputError(file.path, f"it holds whole numbers as {values.dtype.name}", remedy)
    raise NotAShardError(FLOATS)


def _sample(file: ShardFile, start: int, stop: int) -> bytes:
    """Return a few blocks that are spread evenly over this range of bytes."""
    if stop - start <= _BLOCKS * _BLOCK_BYTES:
        return file.read_bytes(start, stop)
    step = (stop - start - _BLOCK_BYTES) // (_BLOCKS - 1) // _WIDEST_ITEM * _WIDEST_ITEM
    firsts = (start + block * step for block in range(_BLOCKS))
    return b"".join(file.read_bytes(first, first + _BLOCK_BYTES) for first in firsts)


def _view(data: bytes, dtype: str | np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize)


def _has_narrow_labels(data: bytes) -> bool:
    """Return whether the bytes are 16-bit labels with runs of -100.

    In 16 bits, -100 is also the id 65436. But no text is full of runs of one rare id.
    """
    is_ignored = _view(data, "<i2") == IGNORED_LABEL
    in_runs = np.count_nonzero(is_ignored[1:] & is_ignored[:-1])
    return bool(in_runs > max(_FEWEST_VALUES, len(is_ignored) // 100))


def _are_flags(values: NDArray[Any]) -> bool:
    """Return whether the values are zeros and ones. Zeros alone are a shard that has yet to be filled."""
    return len(values) >= _FEWEST_VALUES and bool(values.max() == 1 and values.min() >= 0)


def _are_wide_floats(data: bytes, width: int) -> bool:
    """Return whether the bytes look like floats of `width` bytes.

    A float's first 16 bits keep to a narrow band, and its last 16 do not. Ids have no such rhythm.
    """
    parts = _view(data[: len(data) // width * width], "<u2").reshape(-1, width // 2)
    parts = parts[parts[:, -1] != 0] & _WITHOUT_SIGN
    if len(parts) < _FEWEST_VALUES:
        return False
    lowest, highest = _USUAL_TOP_BITS
    first, last = (((part >= lowest) & (part <= highest)).mean() for part in parts.T[[-1, 0]])
    return bool(first >= 0.98 and last < 0.6)


def _are_half_floats(data: bytes) -> bool:
    """Return whether the bytes look like 16-bit floats.

    Floats thin out towards zero, and none is frequent. In a text, the low ids are the frequent ones.
    """
    sizes = _view(data, "<u2") & _WITHOUT_SIGN
    sizes = np.sort(sizes[sizes != 0])
    if len(sizes) < _FEWEST_HALF_FLOATS:
        return False
    low, middle, high = (int(sizes[int(share * len(sizes))]) for share in (0.05, 0.5, 0.95))
    lowest, highest = _USUAL_HALF_FLOATS
    if low < lowest or high > highest or middle - low < 1.6 * (high - middle):
        return False
    return bool(np.bincount(sizes).max() < 0.02 * len(sizes))
