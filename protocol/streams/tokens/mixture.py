"""A mixture's counts of passes, and each way in which they change. There is no I/O here.

These rules always hold:

- A source's shards go through its passes together. Each shard is read once in a pass, and one that
  lands joins the current pass. A shard's own pass number only decides the order of its windows.
- The carry holds each shard's latest draws, so it can be given back by counting down.
- A plain stream starts each epoch afresh, but a mixture's unfinished passes go on into the next.
- If nothing may repeat, an epoch that begins within a pass finishes that pass, and then wraps around
  to the windows that the pass drew earlier, in the same order. So each window comes once in the
  epoch. A shard's `taken` then counts on past its number of windows.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.quotas import NO_STAGE, SourceCounts
from shardfeed.protocol.streams.tokens.settings import TokenSettings, sources_of


class Mixture:
    """A mixture's ledger, seen by source. Each method that changes a count returns a new ledger."""

    def __init__(self, settings: TokenSettings, ledger: Ledger) -> None:
        assert ledger.mixture is not None
        self.ledger, self.record, self._settings = ledger, ledger.mixture, settings
        self._count = len(settings.sources)
        self.source_of = sources_of(ledger.table.names, settings.sources)
        """The index of each shard's source, or the number of sources for a shard that has none."""
        self._is_read = np.array(ledger.live, bool) & (self.source_of < self._count)
        self.windows = ledger.table.windows(settings.seq_len) * self._is_read
        self._taken = np.array(ledger.taken, np.int64)
        self._in_epoch = np.array(self.record.in_epoch, np.int64)
        self.rest_of_pass = np.maximum(0, self.windows - self._taken)
        self._may_repeat = settings.exhausted == "repeat"
        unread_in_epoch = np.maximum(0, self.windows - self._in_epoch)
        self.left = self.rest_of_pass if self._may_repeat else unread_in_epoch
        self.counts = SourceCounts(
            ledger.rows + len(ledger.carry),
            self.by_source(self.windows),
            self.by_source(self.left),
            self.record.repeats,
            self.record.stage,
            self.record.sharing,
            self.record.counts,
        )

    def by_source(self, by_shard: Ints) -> list[int]:
        """Sum a number for each shard into a number for each source."""
        sums = np.zeros(self._count + 1, np.int64)
        np.add.at(sums, self.source_of, by_shard)
        return list(sums[:-1].tolist())

    def rows_served(self) -> list[int]:
        """Return the rows that the whole job has been served from each source."""
        rows = self.by_source(np.array(self.record.given, np.int64))
        history = self.ledger.history.rows()
        for source, count in zip(
            sources_of(tuple(history), self._settings.sources).tolist(),
            history.values(),
            strict=True,
        ):
            if source < self._count:
                rows[source] += count
        return [sum(pair) for pair in zip(rows, self.record.retired, strict=True)]

    def after(self, start: SourceCounts, drawn: Ints) -> Ledger:
        """Return the ledger after `drawn` more windows of each shard. A negative number gives some back."""
        end = start.after(self.by_source(drawn))
        begun = np.subtract(end.repeats, start.repeats)
        ledger = self._with_passes_begun(begun, drawn)
        record = self.record._replace(
            repeats=end.repeats,
            stage=end.stage,
            sharing=end.has_share,
            counts=end.drawn,
            in_epoch=np.maximum(0, self._in_epoch + drawn).tolist(),
        )
        return replace(ledger, mixture=record)

    def without_carry(self) -> Ledger:
        """Return the ledger with the carried windows given back to their shards."""
        return replace(self.after(self.counts, -self.ledger.carried()), carry=())

    def for_other_rule(self, *, may_repeat: bool) -> Ledger:
        """Return the ledger for a change of `exhausted` that allows repeats or forbids them.

        Once repeats are forbidden, a shard that has begun another pass in this epoch gives no more in it.
        """
        (taken, passes), in_epoch = self._unwrapped(self.ledger), self._in_epoch
        if not may_repeat:
            has_repeated = self._is_read & (in_epoch > taken)
            taken = np.where(has_repeated, self.windows, taken)
            in_epoch = np.where(has_repeated, self.windows, in_epoch)
        record = self.record._replace(in_epoch=in_epoch.tolist())
        return replace(self.ledger, taken=taken.tolist(), passes=passes.tolist(), mixture=record)

    def with_rewritten(self, replaced: Mapping[int, int]) -> Ledger:
        """Return the ledger with shards that were rewritten under their old names taken in.

        `replaced` maps the index of each such shard to the index of its old content. The new content may
        still hold windows that were served. So the shard sits out its source's current pass, unless the
        source has nothing else.
        """
        others = self.windows.copy()
        others[list(replaced)] = 0
        has_others = [*self.by_source(others), 0]
        taken, passes, in_epoch = (
            self._taken.copy(),
            list(self.ledger.passes),
            self._in_epoch.copy(),
        )
        for new, old in replaced.items():
            passes[new] = passes[old] + (not has_others[self.source_of[new]])
            if has_others[self.source_of[new]]:
                taken[new] = in_epoch[new] = self.windows[new]
        record = self.record._replace(in_epoch=in_epoch.tolist())
        return replace(self.ledger, taken=taken.tolist(), passes=passes, mixture=record)

    def with_passes_continued(self) -> Ledger:
        """Begin an epoch in which each source goes on with its pass.

        A source that has finished its pass starts another. If the mix has just changed, a pass with less
        than half left does not count as this epoch's, or that source might end the epoch at once.
        """
        counts = self.counts
        ledger = self._with_passes_begun(np.array(counts.left) == 0, 0)
        repeats = [
            -1 if counts.stage == NO_STAGE and 0 < 2 * left < size else 0
            for left, size in zip(counts.left, counts.sizes, strict=True)
        ]
        in_epoch = ledger.carried().tolist()
        return replace(ledger, mixture=self.record._replace(repeats=repeats, in_epoch=in_epoch))

    def with_finished_passes_closed(self) -> Ledger:
        """Begin an epoch into which no row is carried.

        A source that has been read through begins a pass in a new order, and loses its rows that filled
        no step. Any other source gets such rows back, and goes on with its pass.
        """
        is_finished = np.array([*self.counts.left, 0])[self.source_of] == 0
        return self._with_shards_restarted(is_finished | ~self._is_read)

    def with_passes_given_up(self) -> Ledger:
        """Begin an epoch in which every shard starts a new pass."""
        return self._with_shards_restarted(np.ones(len(self._taken), bool))

    def _with_shards_restarted(self, restarts: NDArray[np.bool_]) -> Ledger:
        ledger = self.without_carry()
        assert ledger.mixture is not None
        taken, passes = self._unwrapped(ledger)
        passes += restarts & (taken > 0)
        record = ledger.mixture._replace(repeats=[0] * self._count, in_epoch=[0] * len(taken))
        taken[restarts] = 0
        return replace(ledger, taken=taken.tolist(), passes=passes.tolist(), mixture=record)

    def _unwrapped(self, ledger: Ledger) -> tuple[Ints, Ints]:
        """Return `taken` and `passes`, with each source that has wrapped around put in its next pass.

        A shard that has already drawn in that pass keeps its order. The others take a new one.
        """
        taken, windows = (
            np.array(ledger.taken, np.int64),
            ledger.table.windows(self._settings.seq_len),
        )
        has_wrapped = taken > windows
        in_wrapped_source = np.isin(self.source_of, self.source_of[has_wrapped & self._is_read])
        follows = in_wrapped_source & (taken == windows) & (self.windows > 0)
        passes = np.array(ledger.passes, np.int64) + follows
        return taken - windows * (has_wrapped | follows), passes

    def _with_passes_begun(self, by_source: Ints, drawn: Ints | int) -> Ledger:
        begun = np.append(by_source, 0)[self.source_of] * self._is_read
        taken = np.array(self.ledger.taken, np.int64)
        # The clip matters only for a shard that was away when its source's pass began.
        most = self.windows if self._may_repeat else 2 * self.windows
        moved = np.clip(taken + drawn - begun * self.windows, 0, most)
        passes = np.maximum(0, np.array(self.ledger.passes, np.int64) + begun)
        taken = np.where(self._is_read, moved, taken)
        return replace(self.ledger, taken=taken.tolist(), passes=passes.tolist())
