"""Where documents begin within rows of tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Separator(NamedTuple):
    token: int
    is_before: bool
    """Whether the separator comes before each document. Otherwise it comes after."""


def position_ids(tokens: NDArray[np.integer], separator: Separator) -> NDArray[np.integer]:
    """Return each input token's position in its document. A row's start also starts a document.

    A row's last token is only a target, so it has no position. The result has the narrowest integer type
    that fits, because the time taken grows with its size in bytes.
    """
    inputs = tokens[:, :-1]
    seq_len = inputs.shape[1]
    begins = np.empty(inputs.shape, bool)
    begins[:, 0] = True
    candidates = inputs[:, 1:] if separator.is_before else inputs[:, :-1]
    np.equal(candidates, separator.token, out=begins[:, 1:])
    starts = np.flatnonzero(begins)
    columns = np.arange(seq_len, dtype=np.min_scalar_type(seq_len))
    first_columns = columns[starts % seq_len].repeat(np.diff(starts, append=begins.size))
    positions: NDArray[np.integer] = first_columns.reshape(inputs.shape)
    np.subtract(columns, positions, out=positions)
    return positions
