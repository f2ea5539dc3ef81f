"""Which rows of val.bin make up each step, and which rank takes them. There is no I/O here.

Every row comes once, in a fixed order, and no row spans two sources. A cursor's `offset` counts the rows
that were served.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardfeed.protocol.errors import StateError
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.world import World


class PlannedStep(NamedTuple):
    """The rows that all ranks take in one step."""

    sources: Ints
    rows: Ints
    """The number of each row within its source."""
    own: range
    """Which of them are this rank's. A short last step may leave a rank none."""
    offset: int
    is_last: bool

    def filled(self, batch_size: int) -> Ints:
        """Return which rows make up the rank's batch: its own, and then a real one as often as needed."""
        own = self.own or range(1)
        return np.minimum(own.start + np.arange(batch_size), own[-1])


class PassPlan:
    def __init__(self, batch_size: int, rows_by_source: Ints) -> None:
        self._batch_size = batch_size
        self._first_row = np.concatenate([[0], np.cumsum(rows_by_source)])

    def rows_left(self, offset: int) -> int:
        if offset >= self._first_row[-1]:
            raise StateError(
                "The cursor lies past the end of val.bin. Use a state from state_dict()."
            )
        return int(self._first_row[-1]) - offset

    def rows_by_source(self, passes: int, offset: int) -> list[tuple[int, int]]:
        """Return, for each source, the rows served in `passes` and `offset` more, and the rows it has."""
        sizes = np.diff(self._first_row)
        dealt = passes * sizes + np.clip(offset - self._first_row[:-1], 0, sizes)
        return list(zip(dealt.tolist(), sizes.tolist(), strict=True))

    def deal(self, offset: int, world: World) -> Iterator[PlannedStep]:
        """Yield every step from `offset` to the end."""
        total, stride = offset + self.rows_left(offset), self._batch_size * world.size
        for first in range(offset, total, stride):
            stop = min(first + stride, total)
            numbers = np.arange(first, stop)
            sources = np.searchsorted(self._first_row, numbers, side="right") - 1
            # The rows are split evenly, so that a short last step leaves few ranks without one.
            own = (-(-len(numbers) * rank // world.size) for rank in (world.rank, world.rank + 1))
            rows = numbers - self._first_row[sources]
            yield PlannedStep(sources, rows, range(*own), stop, stop == total)
