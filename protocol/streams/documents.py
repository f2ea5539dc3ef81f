"""Where documents begin within rows of tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Separator(NamedTuple):
    token: int
    is_before: bool
    """Whether it opens a document, and does not close one."""


def position_ids(tokens: NDArray[np.integer], separator: Separator) -> NDArray[np.integer]:
    """Each input's place in its document, which a row's start cuts. A row's last token is no input.

    The result has the narrowest type that holds them, since the time goes with its bytes.
    """
    inputs = tokens[:, :-1]
    seq_len = inputs.shape[1]
    begins = np.empty(inputs.shape, bool)
    begins[:, 0] = True
    marks = inputs[:, 1:] if separator.is_before else inputs[:, :-1]
    np.equal(marks, separator.token, out=begins[:, 1:])
    starts = np.flatnonzero(begins)
    columns = np.arange(seq_len, dtype=np.min_scalar_type(seq_len))
    first_columns = columns[starts % seq_len].repeat(np.diff(starts, append=begins.size))
    positions: NDArray[np.integer] = first_columns.reshape(inputs.shape)
    np.subtract(columns, positions, out=positions)
    return positions
