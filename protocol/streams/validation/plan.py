"""Which rows of val.bin make up each step, and which rank takes them. There is no I/O here.

Every target comes once, in a fixed order, and no row spans two sources. A cursor's `offset` counts
the rows that were served.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed.protocol.errors import StateError
from shardfeed.protocol.streams.validation.settings import ValidationSettings
from shardfeed.protocol.streams.world import World


class Row(NamedTuple):
    source: int
    start: int
    """The offset of the row's first token in its source."""
    targets: int


class PlannedRows(NamedTuple):
    rows: list[Row]
    """The rank's rows. A rank with none of its own gets another's row, with no targets."""
    weight: float
    offset: int
    last: bool


class PassPlan:
    def __init__(self, settings: ValidationSettings, source_tokens: Sequence[int]) -> None:
        self._settings = settings
        self._targets = np.array(source_tokens) - 1
        self._first_row = np.concatenate([[0], np.cumsum(-(-self._targets // settings.seq_len))])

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

    def deal(self, offset: int, world: World) -> Iterator[PlannedRows]:
        """Yield one rank's part of every step from `offset` to the end."""
        total = offset + self.rows_left(offset)
        seq_len, stride = self._settings.seq_len, self._settings.batch_size * world.size
        for first in range(offset, total, stride):
            stop = min(first + stride, total)
            numbers = np.arange(first, stop)
            sources = np.searchsorted(self._first_row, numbers, side="right") - 1
            starts = (numbers - self._first_row[sources]) * seq_len
            targets = np.minimum(self._targets[sources] - starts, seq_len)
            # The rows are split evenly, so that a short last step leaves few ranks without one.
            low, high = (
                -(-len(numbers) * rank // world.size) for rank in (world.rank, world.rank + 1)
            )
            columns = (column[low:high].tolist() for column in (sources, starts, targets))
            rows = list(map(Row, *columns)) or [Row(sources.item(0), starts.item(0), 0)]
            weight = sum([row.targets for row in rows]) * world.size / int(targets.sum())
            yield PlannedRows(rows, weight, stop, stop == total)
