"""What a round's slots stand for: windows, or packed rows.

The `draws` that a plan gives are an array with a ledger's entry and the number of one of its rows for each
slot. Each class here turns a rank's draws into groups of batches that are ready to be read.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.streams.cursor import StepTotals
from shardfeed.protocol.streams.documents import beginnings_by_separator, position_ids
from shardfeed.protocol.streams.interface import Cache
from shardfeed.protocol.streams.runs import Runs
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.gather import Ranges, Rows
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.plan import RoundPlan
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.tables import read_rows, read_skips
from shardfeed.protocol.streams.world import World

# Several steps are read together, so that one open and one check of a shard serve many rows.
_GROUP_ROWS, _GROUP_TOKENS = 512, 1 << 19
_JOB_TOKENS = 1 << 25
"""The limit on the groups of all ranks together, since a feeder holds one group for each rank."""
_JOB_PACKED_ROWS = 4096
"""The same limit for packed rows. It is lower, since a rank's weights depend on all ranks' rows."""
FILLER = -1
"""The entry of a row that only fills up an epoch's last step."""

GroupArrays = dict[str, NDArray[np.generic]]


class Group(NamedTuple):
    """A rank's batches of a few consecutive steps, before their tokens are read."""

    entries: Ints
    """The ledger's entry that each row is of."""
    ranges: Ranges
    weights: list[tuple[float, StepTotals | None]]
    """The weight of each batch, and the totals of its step if the rows are packed."""
    arrays: Callable[[Rows], GroupArrays]
    """Gives the group's arrays once its tokens have been read."""


class Windows:
    """Rows of consecutive tokens, at a stride of `seq_len`."""

    def __init__(self, settings: TokenSettings, ledger: Ledger, tables: str, cache: Cache) -> None:
        self._settings, self._table, self._separator = settings, ledger.table, ledger.separator
        self._tables, self._cache, self._live = tables, cache, ledger.live

    def groups(self, plan: RoundPlan, offset: int, steps: int, world: World) -> Iterator[Group]:
        seq_len, size = self._settings.seq_len, self._settings.batch_size
        together = _steps_together(self._settings, world, _GROUP_ROWS)
        for draws in _regrouped(
            plan.draws(offset, world, self._cache), steps * size, size, together
        ):
            entries, windows = draws[:, 0], self._skips.windows(draws)
            starts = self._table.firsts[entries] + windows * seq_len
            places = np.arange(len(draws)) * (seq_len + 1)
            ranges = Ranges(entries, starts, np.full(len(draws), seq_len + 1), places)
            arrays = partial(self._arrays, entries, windows)
            yield Group(entries, ranges, [(1.0, None)] * (len(draws) // size), arrays)

    @cached_property
    def _skips(self) -> "_Skips":
        spans = self._table.spans
        paths = {entry: f"{self._tables}/{spans[entry].skips}" for entry in sorted(spans)}
        lists = {entry: paths[entry] for entry in paths if spans[entry].skips and self._live[entry]}
        return _Skips(self._table.windows(self._settings.seq_len), lists)

    def _arrays(self, entries: Ints, windows: Ints, tokens: Rows) -> GroupArrays:
        if self._separator is None:
            return {"tokens": tokens}
        seq_len, spans = self._settings.seq_len, self._table.spans
        begins = beginnings_by_separator(tokens, self._separator)
        # A span has a table if its shard's documents are not where its separators suggest.
        tabled = {
            row: (f"{self._tables}/{span.table}", window)
            for row, (entry, window) in enumerate(
                zip(entries.tolist(), windows.tolist(), strict=True)
            )
            if (span := spans.get(entry)) and span.table
        }
        if tabled:
            marks = np.zeros((len(tabled), seq_len + 1), bool)
            marks.flat[read_rows(tabled.values(), seq_len).places(seq_len + 1)] = True
            begins[list(tabled)] = marks[:, :-1]
        return {"tokens": tokens, "position_ids": position_ids(begins)}


class _Skips:
    """The skip lists of a ledger's entries, joined so that one search serves the rows of all entries."""

    def __init__(self, rows: Ints, paths: dict[int, str]) -> None:
        self._bases = np.cumsum(rows + 1) - rows - 1
        """For each entry, a number that comes after the rows of all entries before it."""
        firsts, counts = [np.empty(0, np.int64)], [np.zeros(1, np.int64)]
        for entry, path in paths.items():
            starts, stops = read_skips(path).T
            skipped_before = np.cumsum(stops - starts) - (stops - starts)
            firsts.append(self._bases[entry] + starts - skipped_before)
            counts.append(stops - starts)
        self._firsts = np.concatenate(firsts)
        """For each range of skipped windows, the row that comes just after it."""
        self._skipped = np.cumsum(np.concatenate(counts))

    def windows(self, draws: Ints) -> Ints:
        """Return the window that each draw stands for."""
        entries, rows = draws.T
        if not len(self._firsts):
            return draws[:, 1]
        bases = self._bases[entries]
        before_row = self._skipped[np.searchsorted(self._firsts, bases + rows, side="right")]
        return np.asarray(rows + before_row - self._skipped[np.searchsorted(self._firsts, bases)])


class PackedRows:
    """Rows of whole documents, as the spans' row tables list them."""

    def __init__(self, settings: TokenSettings, ledger: Ledger, tables: str, cache: Cache) -> None:
        assert ledger.separator is not None
        self._settings, self._padding, self._cache = settings, ledger.separator.token, cache
        self._paths = {
            entry: f"{tables}/{span.table}" for entry, span in ledger.table.spans.items()
        }

    def groups(self, plan: RoundPlan, offset: int, steps: int, world: World) -> Iterator[Group]:
        size = self._settings.batch_size
        stride = size * world.size
        most_rows = min(_GROUP_ROWS, _JOB_PACKED_ROWS // world.size)
        together = _steps_together(self._settings, world, most_rows)
        total = min(steps * stride, plan.slots - offset)
        for draws in _regrouped(plan.draws(offset, cache=self._cache), total, stride, together):
            entries, runs, targets = self._cache(
                ("runs", offset, len(draws), stride), partial(self._all_ranks, draws, stride)
            )
            own = np.arange(len(entries)).reshape(-1, world.size, size)[:, world.rank].ravel()
            by_rank = targets.reshape(-1, world.size, size).sum(axis=2)
            counted = by_rank.sum(axis=1)
            weights = by_rank[:, world.rank] * world.size / np.maximum(1, counted)
            rows = (entries != FILLER).reshape(-1, stride).sum(axis=1)
            totals = map(StepTotals, rows.tolist(), counted.tolist())
            yield self._group(
                entries[own], runs.take(own), list(zip(weights.tolist(), totals, strict=True))
            )
            offset += len(draws)

    def _all_ranks(self, draws: Ints, stride: int) -> tuple[Ints, Runs, Ints]:
        """Return each row's entry, the runs, and each row's targets, with fillers up to a whole step."""
        entries, rows = draws.T.tolist()
        paths = map(self._paths.__getitem__, entries)
        runs = read_rows(zip(paths, rows, strict=True), self._settings.seq_len)
        fillers = np.zeros(-len(draws) % stride, np.int64)
        runs = runs._replace(counts=np.concatenate([runs.counts, fillers]))
        return np.concatenate([draws[:, 0], fillers + FILLER]), runs, runs.targets()

    def _group(
        self, entries: Ints, runs: Runs, weights: list[tuple[float, StepTotals | None]]
    ) -> Group:
        width = self._settings.seq_len + 1
        places = runs.places(width)
        # Runs that follow each other in the shard, as those of one document do, take one read together.
        is_apart = (places % width == 0) | (np.diff(runs.starts - places, prepend=0) != 0)
        firsts = np.flatnonzero(is_apart)
        lengths = np.add.reduceat(runs.lengths, firsts)
        ranges = Ranges(
            entries[places[firsts] // width], runs.starts[firsts], lengths, places[firsts]
        )
        return Group(entries, ranges, weights, partial(self._arrays, runs))

    def _arrays(self, runs: Runs, tokens: Rows) -> GroupArrays:
        seq_len = self._settings.seq_len
        if self._padding > np.iinfo(tokens.dtype).max:
            tokens = tokens.astype(np.int32)
        tokens.reshape(-1)[runs.padding(seq_len + 1)] = self._padding
        positions, mask = runs.positions_and_mask(seq_len)
        return {"tokens": tokens, "position_ids": positions, "mask": mask}


def _steps_together(settings: TokenSettings, world: World, most_rows: int) -> int:
    tokens = min(_GROUP_TOKENS, _JOB_TOKENS // world.size)
    return max(1, min(most_rows, tokens // settings.seq_len) // settings.batch_size)


def _regrouped(
    chunks: Iterator[Ints], total: int, per_step: int, most_steps: int
) -> Iterator[Ints]:
    """Yield the first `total` slots in groups of whole steps.

    The groups begin small and double, so that the first batch comes soon from a cold disk too.
    """
    slots, steps = np.empty((0, 2), np.int64), -(-most_steps // 4)
    while total:
        wanted, steps = min(steps * per_step, total), min(2 * steps, most_steps)
        while len(slots) < wanted:
            slots = np.concatenate([slots, next(chunks)]) if len(slots) else next(chunks)
        yield slots[:wanted]
        slots, total = slots[wanted:], total - wanted
