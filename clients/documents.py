"""The bounds of a batch's documents, in the form that variable-length attention takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.checks import whole_number
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.settings import MAX_BATCH_TOKENS


def cu_seqlens(batch: Mapping[str, Any], pad_to: int | None = None) -> NDArray[np.int32]:
    """Return the offset of each document in the flattened batch, followed by the batch's length.

    With `pad_to`, the last value is repeated until there are that many, so that a compiled model sees
    one shape.
    """
    if not isinstance(batch, Mapping):
        raise UsageError(f"cu_seqlens takes a batch, not {batch!r:.60}.")
    if "position_ids" not in batch:
        raise UsageError(
            "The batch has no position_ids. Open its stream with documents=True or pack=True."
        )
    positions = batch["position_ids"]
    positions = np.asarray(positions.cpu() if hasattr(positions, "cpu") else positions)
    starts = np.flatnonzero(positions == 0)
    length = len(starts) + 1
    if pad_to is not None and whole_number("pad_to", pad_to, 0, 2 * MAX_BATCH_TOKENS) < length:
        raise UsageError(
            f"pad_to is {pad_to:,}, and this batch's {len(starts):,} documents need {length:,}. Raise "
            f"it; {positions.size + 1:,} is always enough."
        )
    bounds = np.full(pad_to or length, positions.size, np.int32)
    bounds[: len(starts)] = starts
    return bounds
