"""Where documents begin within rows of tokens, and each token's position in its document."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.streams.shuffle import Ints

Flags = NDArray[np.bool_]


class Separator(NamedTuple):
    token: int
    is_before: bool
    """Whether the separator comes before each document. Otherwise it comes after."""


def beginnings_by_separator(tokens: NDArray[np.integer], separator: Separator) -> Flags:
    """Return which of each row's inputs begin a document. A row's last token is only a target."""
    inputs = tokens[:, :-1]
    begins = np.empty(inputs.shape, bool)
    candidates = inputs[:, 1:] if separator.is_before else inputs[:, :-1]
    np.equal(candidates, separator.token, out=begins[:, 1:])
    return begins


def position_ids(begins: Flags) -> NDArray[np.integer]:
    """Return each token's position in its document. A row's start is marked as a beginning too."""
    begins[:, 0] = True
    return positions_after(np.flatnonzero(begins), *begins.shape)


def positions_after(starts: Ints, rows: int, width: int) -> NDArray[np.integer]:
    """Return the positions for documents that begin at `starts`, which are offsets in the flat rows.

    Each row's own start must be among them. The result has the narrowest integer type that fits, because
    the time taken grows with its size in bytes.
    """
    columns = np.arange(width, dtype=np.min_scalar_type(width))
    first_columns = columns[starts % width].repeat(np.diff(starts, append=rows * width))
    positions: NDArray[np.integer] = first_columns.reshape(rows, width)
    np.subtract(columns, positions, out=positions)
    return positions
