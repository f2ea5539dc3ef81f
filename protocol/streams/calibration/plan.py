"""Which samples make up each batch of a calibration epoch, and which rank takes it.

The epoch's order comes in equal sort windows. Each window is planned on its own: sorted
by length, cut into batches, and its batches shuffled. So the first batch of an epoch, or after a
resume, costs one window however large the set. A cursor's `block` is the window, and its `offset`
the number of that window's batches already served. There is no I/O here.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import StateError
from shardfeed.protocol.streams.calibration.order import EpochOrder
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.interface import Cache, uncached
from shardfeed.protocol.streams.shuffle import Ints, permutation
from shardfeed.protocol.streams.world import World

_BATCH_BYTES = 160  # the memory that Python takes for a batch's three numbers
Measure = Callable[[Ints, NDArray[np.bool_]], tuple[Ints, Ints]]
"""The type of `Samples.measure`, which gives samples' unpadded lengths and their details."""


@dataclass(frozen=True, eq=False)
class SortWindow:
    """A sort window's samples, longest first, and its batches as ranges of them."""

    details: Ints
    is_query: NDArray[np.bool_]
    lengths: Ints
    batches: list[tuple[int, int]]
    rows_before: list[int]
    """For each batch, the rows in the batches before it. A last entry has the total."""

    @property
    def nbytes(self) -> int:
        arrays = self.details, self.is_query, self.lengths
        return sum([array.nbytes for array in arrays]) + _BATCH_BYTES * len(self.batches)


class _Batches(NamedTuple):
    """The batches that a step takes from one window."""

    window: SortWindow
    first: int
    stop: int


class Rows(NamedTuple):
    """One batch, as a range of a window's samples."""

    window: SortWindow
    start: int
    stop: int


class PlannedBatch(NamedTuple):
    """One rank's batch, and the position after its step."""

    rows: Rows
    weight: float
    block: int
    offset: int
    last: bool


def padded(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


class EpochPlan:
    def __init__(
        self,
        settings: CalibrationSettings,
        order: EpochOrder,
        measure: Measure,
        cache: Cache = uncached,
    ) -> None:
        self._settings, self.order, self._cache = settings, order, cache
        self._measure = measure
        self._windows = order.windows

    def deal(self, block: int, offset: int, world: World) -> Iterator[PlannedBatch]:
        """Yield one rank's part of every step from the given position to the epoch's end."""
        step: list[_Batches] = []
        lacking = world.size
        if block >= self._windows:
            raise _outside_epoch()
        for index in range(block, self._windows):
            window = self._cache(index, partial(self._window, index))
            total = len(window.batches)
            if offset > total:
                raise _outside_epoch()
            while offset < total:
                stop = min(total, offset + lacking)
                step.append(_Batches(window, offset, stop))
                offset, lacking = stop, lacking - (stop - offset)
                last = stop == total and index + 1 == self._windows
                if last or not lacking:
                    take = _take_from_short_step if lacking else _take
                    yield PlannedBatch(*take(step, world), index, stop, last)
                    if last:
                        return
                    step, lacking = [], world.size
            offset = 0
        raise _outside_epoch()

    def undealt(self, block: int, offset: int) -> Ints:
        """Return the indexes, in the order's window, of the samples in the batches from `offset` on."""
        if block >= self._windows:
            raise _outside_epoch()
        window, indexes = self._arranged(block)
        if offset > len(window.batches):
            raise _outside_epoch()
        return np.concatenate(
            [indexes[:0], *(indexes[slice(*cut)] for cut in window.batches[offset:])]
        )

    def _window(self, index: int) -> SortWindow:
        return self._arranged(index)[0]

    def _arranged(self, index: int) -> tuple[SortWindow, Ints]:
        """Return a sorted window, and the index that each of its samples has in the order's window."""
        samples, is_query = self.order.window(index)
        lengths, details = self._measure(samples, is_query)
        shortfall = lengths.max() - lengths
        # numpy sorts narrow integers by radix. A stable sort has one result whatever the method.
        indexes = np.argsort(shortfall.astype(np.min_scalar_type(shortfall.max())), kind="stable")
        for column in (*details, is_query, lengths):  # one by one, to spare memory
            column[:] = column.take(indexes)
        cuts = self._cut(lengths, self.order.key("cut", index))
        shuffled = permutation(len(cuts), self.order.key("batches", index)).tolist()
        batches = [cuts[i] for i in shuffled]
        rows_before = list(accumulate([stop - start for start, stop in batches], initial=0))
        return SortWindow(details, is_query, lengths, batches, rows_before), indexes

    def _cut(self, lengths: Ints, key: int) -> list[tuple[int, int]]:
        """Cut a window into full batches, from the longest sample down.

        One early batch is cut short at random. That moves all later cuts, so batches differ
        between epochs even where no two samples have the same length.
        """
        budget, multiple = self._settings.batch_tokens, self._settings.pad_to_multiple
        cuts: list[tuple[int, int]] = []
        start, total, shifted = 0, len(lengths), False
        while start < total:
            rows = max(1, budget // padded(lengths.item(start), multiple))
            if not shifted and 1 < rows < total - start:
                rows, shifted = 1 + key % rows, True
            cuts.append((start, min(start + rows, total)))
            start += rows
        return cuts


def _take(step: list[_Batches], world: World) -> tuple[Rows, float]:
    """Return a rank's rows and their weight, in a step that has one batch for each rank."""
    total, ahead = 0, world.rank
    for window, first, stop in step:
        if 0 <= ahead < stop - first:
            own = Rows(window, *window.batches[first + ahead])
        total += window.rows_before[stop] - window.rows_before[first]
        ahead -= stop - first
    return own, (own.stop - own.start) * world.size / total


def _take_from_short_step(step: list[_Batches], world: World) -> tuple[Rows, float]:
    """Return a rank's rows and their weight, in an epoch's last step, which has too few batches.

    A rank that is left without rows repeats another's, with a weight of 0.
    """
    whole = [
        Rows(one.window, *cut) for one in step for cut in one.window.batches[one.first : one.stop]
    ]
    parts = _halved(whole, world.size)
    if world.rank >= len(parts):
        return parts[world.rank % len(parts)], 0.0
    own, total = parts[world.rank], sum([rows.stop - rows.start for rows in parts])
    return own, (own.stop - own.start) * world.size / total


def _halved(step: list[Rows], world_size: int) -> list[Rows]:
    """Halve the batch with the most rows until each rank has one, or all are single rows."""
    parts = list(step)
    largest = [(rows.start - rows.stop, index) for index, rows in enumerate(parts)]
    heapq.heapify(largest)
    while len(parts) < world_size and largest[0][0] < -1:
        _, index = heapq.heappop(largest)
        window, start, stop = parts[index]
        middle = (start + stop + 1) // 2
        parts[index] = Rows(window, start, middle)
        heapq.heappush(largest, (start - middle, index))
        heapq.heappush(largest, (middle - stop, len(parts)))
        parts.append(Rows(window, middle, stop))
    return parts


def _outside_epoch() -> StateError:
    return StateError("The cursor lies past the end of its epoch. Use a state from state_dict().")
