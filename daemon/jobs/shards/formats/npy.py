"""numpy's .npy, of any integer dtype. An array of rows is read as one run of tokens."""

import io
import math

from shardfeed.daemon.jobs.shards.contents.layout import (
    Format,
    NotAShardError,
    ShardFile,
    ShardLayout,
)
from shardfeed.daemon.jobs.shards.contents.lookalikes import FLOATS, LOSS_MASK, refuse_floats
from shardfeed.daemon.npy import MAGIC, read_npy_header
from shardfeed.daemon.problems import InputError


def _recognise(file: ShardFile) -> ShardLayout | None:
    if file.read_bytes(0, len(MAGIC)) != MAGIC:
        return None
    stream = io.BytesIO(file.read_bytes(0, 1 << 14))
    try:
        shape, fortran_order, dtype = read_npy_header(stream)
    except ValueError as failure:
        raise InputError(file.path, str(failure), "Finish the copy, or save it again") from None
    if dtype.kind == "b":
        raise NotAShardError(LOSS_MASK)
    if dtype.kind == "f":
        refuse_floats(file, stream.tell(), dtype)
    if dtype.kind == "c" or dtype == "V2":  # mlx and ml_dtypes save bfloat16 as V2
        raise NotAShardError(FLOATS)
    if dtype.kind not in "iu":
        remedy = "Save token ids as integers, or move it out of shards.dir"
        raise InputError(file.path, f"it holds {dtype.name}, not token ids", remedy)
    if fortran_order and sum(length > 1 for length in shape) > 1:
        raise InputError(file.path, "its rows are in Fortran order", "Save `array.ravel()` instead")
    return file.layout_after_header("npy", dtype, stream.tell(), math.prod(shape))


FORMAT = Format(priority=20, recognise=_recognise)
