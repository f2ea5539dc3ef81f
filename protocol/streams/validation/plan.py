"""Which rows of val.bin make up each step, and which rank takes them. No I/O.

Every target comes once, in a fixed order, and no row spans two sources. A cursor's `offset` counts
the rows dealt.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed.protocol.errors import StateError
from shardfeed.protocol.settings import Share
from shardfeed.protocol.streams.validation.settings import ValidationSettings


class Row(NamedTuple):
    source: int
    start: int
    """Its first token's place in the source."""
    targets: int


class Dealt(NamedTuple):
    rows: list[Row]
    """Never empty: a rank with no row of its own gets another's, with no targets."""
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
        """Those that are dealt in whole passes and `offset` more, and those that it has."""
        sizes = np.diff(self._first_row)
        dealt = passes * sizes + np.clip(offset - self._first_row[:-1], 0, sizes)
        return list(zip(dealt.tolist(), sizes.tolist(), strict=True))

    def deal(self, offset: int, share: Share) -> Iterator[Dealt]:
        """One rank's part of every step from `offset` to the end."""
        total, world = offset + self.rows_left(offset), share.world_size
        seq_len, stride = self._settings.seq_len, self._settings.batch_size * world
        for first in range(offset, total, stride):
            stop = min(first + stride, total)
            numbers = np.arange(first, stop)
            sources = np.searchsorted(self._first_row, numbers, side="right") - 1
            starts = (numbers - self._first_row[sources]) * seq_len
            targets = np.minimum(self._targets[sources] - starts, seq_len)
            # Even shares, so that a short last step leaves as few ranks as can be without a row.
            low, high = (-(-len(numbers) * rank // world) for rank in (share.rank, share.rank + 1))
            columns = (column[low:high].tolist() for column in (sources, starts, targets))
            rows = list(map(Row, *columns)) or [Row(sources.item(0), starts.item(0), 0)]
            weight = sum([row.targets for row in rows]) * world / int(targets.sum())
            yield Dealt(rows, weight, stop, stop == total)
