"""A round of a mixture. No I/O.

`select` gives each source its rows. A source's shards share those as a plain round's shards do,
pass by pass. The round is one block, in which each source's rows are shuffled and evenly spread.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from shardfeed.protocol.streams.interface import Shared, unshared
from shardfeed.protocol.streams.shares import interleaving
from shardfeed.protocol.streams.shuffle import Ints, permutation
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.mixture import Mixture
from shardfeed.protocol.streams.tokens.plan import RoundPlan, apportion
from shardfeed.protocol.streams.tokens.selection import rows_to_end, select
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.sources import repeat_warning

_MOST_ROUND_ROWS = 1 << 20


def plan_round(settings: TokenSettings, epoch: int, round_: int, ledger: Ledger) -> RoundPlan:
    return (MixturePlan if settings.mix else RoundPlan)(settings, epoch, round_, ledger)


class MixturePlan(RoundPlan):
    def _choose(self) -> tuple[Ints, int, bool]:
        self._mixture = mixture = Mixture(self._settings, self._ledger)
        most_rows = min(self._settings.refresh_windows, _MOST_ROUND_ROWS)
        self._selection = selection = select(self._settings, mixture.standing, most_rows)
        quotas, key = np.zeros_like(self._taken), self._key("quotas")
        may_repeat = self._settings.exhausted == "repeat"
        for source, rows in enumerate(selection.quotas):
            if rows:
                own = np.flatnonzero(mixture.sources == source)
                rest = np.minimum(mixture.rest_of_pass[own], mixture.left[own])
                then = mixture.windows[own] if may_repeat else mixture.left[own] - rest
                quotas[own] = _shard_quotas(rest, then, rows, key)
        return quotas, 1, selection.ends_epoch

    def slots_to_epochs_end(self) -> int:
        return len(self._carry) + sum(rows_to_end(self._settings, self._mixture.standing))

    def has_slots(self, count: int) -> bool:
        parts = rows_to_end(self._settings, self._mixture.standing)
        return any(rows >= count for rows in accumulate(parts, initial=len(self._carry)))

    @property
    def epoch_may_be_short(self) -> bool:
        # Its rows are then carried into the next epoch.
        return self._settings.exhausted == "repeat" and self._epoch > 0

    def progress(self, offset: int) -> dict[str, tuple[int, int]]:
        mixture = Mixture(self._settings, self.cut_short(offset))
        counts = zip(mixture.rows_given(), mixture.standing.sizes, strict=True)
        return dict(zip(self._settings.sources, counts, strict=True))

    def warnings(self, shared: Shared = unshared) -> list[tuple[int, str]]:
        return shared("warnings", lambda: self._first_repeats(shared))

    def next_epoch(self, offset: int, shared: Shared = unshared) -> Ledger:
        mixture = Mixture(self._settings, self.completed(offset, shared))
        if self._settings.exhausted == "repeat":
            return mixture.with_passes_continued()
        return mixture.with_finished_passes_closed()

    def _first_repeats(self, shared: Shared) -> list[tuple[int, str]]:
        start, quotas, _ = self._selection
        repeating = [source for source, rows in enumerate(quotas) if rows > start.left[source]]
        if not repeating:
            return []
        sources = self._mixture.sources[self._shared_block(0, shared)[:, 0]]
        slots = {one: int(np.flatnonzero(sources == one)[start.left[one]]) for one in repeating}
        return [
            (len(self._carry) + slot, repeat_warning(self._settings.sources[source]))
            for source, slot in slots.items()
        ]

    def _ledger_at(self, offset: int, drawn: Ints, carry: Sequence[tuple[int, int]]) -> Ledger:
        ledger = self._mixture.after(self._selection.start, drawn)
        ledger = replace(ledger, carry=carry, rows=self._rows_by(offset))
        assert ledger.mixture is not None
        given = ledger.mixture.given + drawn + self._ledger.carried() - ledger.carried()
        return replace(ledger, mixture=replace(ledger.mixture, given=given.tolist()))

    def _shuffled_places(self, block: int) -> Ints:
        places = np.repeat(np.arange(len(self._quotas), dtype=np.int64), self._quotas)
        if not len(places):
            return places
        first_draws = self._taken - (np.cumsum(self._quotas) - self._quotas)
        passes = (np.arange(len(places)) + first_draws[places]) // self._windows[places]
        runs = self._mixture.sources[places] * (passes.max() + 1) + passes
        shuffled = permutation(len(places), self._key("mix"))
        # numpy sorts narrow integers by radix.
        by_run = np.argsort(runs.astype(np.min_scalar_type(runs.max()))[shuffled], kind="stable")
        return places[shuffled[by_run[interleaving(self._selection.quotas, self._key("times"))]]]


def _shard_quotas(left: Ints, windows: Ints, rows: int, key: int) -> Ints:
    """The rest of the current pass comes first, then whole passes, then part of one.

    If nothing may repeat, `windows` has those that the shards wrap around to.
    """
    if rows <= (total := sum(left.tolist())):
        return apportion(left, total, rows, key)
    size = sum(windows.tolist())
    passes, rest = divmod(rows - total, size)
    return left + passes * windows + apportion(windows, size, rest, key)
