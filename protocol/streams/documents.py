"""Where documents begin within rows of tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Separator(NamedTuple):
    token: int
    is_before: bool
    """Whether it opens a document, and does not close one."""


def position_ids(tokens: NDArray[np.integer], separator: Separator) -> NDArray[np.int32]:
    """Each input's place in its document, which a row's start cuts. A row's last token is no input."""
    inputs = tokens[:, :-1]
    begins = np.ones(inputs.shape, bool)
    marks = inputs[:, 1:] if separator.is_before else inputs[:, :-1]
    np.equal(marks, separator.token, out=begins[:, 1:])
    starts = np.flatnonzero(begins).astype(np.int32)
    positions = np.arange(begins.size, dtype=np.int32)
    positions -= np.repeat(starts, np.diff(starts, append=begins.size))
    return positions.reshape(begins.shape)
