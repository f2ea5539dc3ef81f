"""Which window of which shard fills each slot of a round. There is no I/O here.

A round takes a quota of windows from each shard. A shard's n-th draw in a pass is the n-th element of
its own keyed permutation, so one count for each shard records what was taken, and no table of windows
is ever built. A cursor's `offset` counts the round's slots that were served, the carried ones first.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from shardfeed.protocol.streams.interface import Cache, uncached
from shardfeed.protocol.streams.outlook import MOST_COUNTED, Outlook, passes_of
from shardfeed.protocol.streams.shuffle import (
    Ints,
    derive_key,
    derive_keys,
    keys_of_passes,
    permutation,
    permute,
)
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.mixture import Mixture
from shardfeed.protocol.streams.tokens.quotas import round_quotas, rows_to_end
from shardfeed.protocol.streams.tokens.settings import EVERY_SHARD, TokenSettings
from shardfeed.protocol.streams.weights import apportion, interleaving
from shardfeed.protocol.streams.world import World

_BLOCK_SLOTS = 65_536
_MOST_ROUND_ROWS = 1 << 20
_ALL = World()


def plan_round(settings: TokenSettings, epoch: int, round_: int, ledger: Ledger) -> "RoundPlan":
    return (MixturePlan if settings.mix else RoundPlan)(settings, epoch, round_, ledger)


class RoundPlan:
    """A round of a stream with no mix. Each shard's quota is in proportion to the windows it has left.

    The slots come in shuffled blocks of about 65,536, each with its share of every quota. A block is
    worked out once for all ranks, and each rank then finds the windows of its own slots alone.
    """

    def __init__(self, settings: TokenSettings, epoch: int, round_: int, ledger: Ledger) -> None:
        self._settings, self._ledger, self._batch_size = settings, ledger, settings.batch_size
        self._epoch, self._round = epoch, round_
        self._windows = ledger.table.windows(settings.seq_len)
        self._taken = np.array(ledger.taken, np.int64)
        self._carry = np.array(ledger.carry, np.int64).reshape(-1, 2)
        self._left = (self._windows - self._taken) * np.array(ledger.live, bool)
        self._quotas, self._blocks, self.ends_epoch = self._choose_quotas()
        self.slots = len(ledger.carry) + int(self._quotas.sum())
        # Without a phase of its own, each small quota would fall in the last block.
        self._phases = np.arange(len(self._left), dtype=np.int64) % self._blocks

    def _choose_quotas(self) -> tuple[Ints, int, bool]:
        """Return each shard's quota, the number of blocks, and whether this round ends the epoch."""
        total = sum(self._left.tolist())
        drawn = min(self._settings.refresh_windows, total)
        quotas = apportion(self._left, total, drawn, self._key("quotas"))
        return quotas, max(1, -(-drawn // _BLOCK_SLOTS)), drawn == total

    def slots_to_epochs_end(self) -> int:
        """Return the slots from this round's start to the epoch's end, if no shard comes or goes."""
        return len(self._carry) + sum(self._left.tolist())

    def has_slots(self, count: int) -> bool:
        """Return whether `slots_to_epochs_end` is at least `count`, which may be quicker to tell."""
        return self.slots_to_epochs_end() >= count

    @property
    def epoch_may_be_short(self) -> bool:
        """Whether the next epoch can have a step even if this one has none."""
        return False

    def progress(self, offset: int) -> dict[str, tuple[int, int]]:
        """Return, for each source, the rows that the job is served up to `offset`, and its windows."""
        windows = self._windows * np.array(self._ledger.live, bool)
        return {EVERY_SHARD: (self._ledger.rows + offset, sum(windows.tolist()))}

    def outlook(self, offset: int) -> Outlook:
        ledger, seq_len, counts = self._ledger, self._settings.seq_len, self.progress(offset)
        drawn_in_epoch = sum(ledger.mixture.in_epoch if ledger.mixture else ledger.taken)
        coming = self._sum_by_source(self._quotas - self._drawn_by(offset))
        return Outlook(
            served=min((ledger.rows + offset) * seq_len, MOST_COUNTED),
            served_per_row=seq_len,
            epoch_rows_served=min(max(0, drawn_in_epoch - len(self._carry)) + offset, MOST_COUNTED),
            epoch_rows_left=min(max(0, self.slots_to_epochs_end() - offset), MOST_COUNTED),
            passes=passes_of(counts),
            passes_per_row=passes_of(
                {name: (rows, counts[name][1]) for name, rows in zip(counts, coming, strict=True)},
                sum(coming),
            ),
        )

    def _sum_by_source(self, by_shard: Ints) -> list[int]:
        return [int(by_shard.sum())]

    def warnings(self, cache: Cache = uncached) -> list[tuple[int, str]]:
        """Return the round's warnings, each with the slot at which it becomes true."""
        return []

    def draws(self, offset: int, world: World = _ALL, cache: Cache = uncached) -> Iterator[Ints]:
        """Yield a rank's slots from `offset` on, as arrays whose rows are a shard's index and a window.

        Steps are counted from `offset`, so the last step may not be whole.
        """
        carry = self._carry[offset:]
        yield self._own(carry, 0, world)
        served = len(carry)
        first, skip = cache(("seek", offset), lambda: self._seek(offset))
        for block in range(first, self._blocks):
            slots = self._cached_block(block, cache)
            if world.size == 1:  # every rank of a packed stream asks for the slots of all ranks
                yield cache(("windows", block), partial(self._with_windows, slots))[skip:]
            else:
                yield self._with_windows(self._own(slots[skip:], served, world))
            served, skip = served + len(slots) - skip, 0

    def shards_still_read(self, offset: int) -> list[int]:
        """Return the indexes of the shards that the round reads from `offset` on."""
        drawing = np.flatnonzero(self._drawn_by(offset) < self._quotas).tolist()
        return sorted({*drawing, *(index for index, _ in self._ledger.carry[offset:])})

    def cut_short(self, offset: int) -> Ledger:
        """Return the ledger if the round ends at `offset`. Later slots go back to their shards."""
        return self._ledger_at(offset, self._drawn_by(offset), self._ledger.carry[offset:])

    def completed(self, offset: int, cache: Cache = uncached) -> Ledger:
        """Return the ledger at the round's end, with the slots from `offset` on carried over."""
        rest = self.draws(offset, _ALL, cache) if offset < self.slots else ()
        carry = [(index, window) for chunk in rest for index, window in chunk.tolist()]
        return self._ledger_at(offset, self._quotas, carry)

    def next_epoch(self, offset: int, cache: Cache = uncached) -> Ledger:
        """Return the ledger for the next epoch, when the slots from `offset` on fill no step."""
        return self.completed(offset, cache).for_next_epoch()

    def _ledger_at(self, offset: int, drawn: Ints, carry: Sequence[tuple[int, int]]) -> Ledger:
        taken = (self._taken + drawn).tolist()
        return replace(self._ledger, taken=taken, carry=carry, rows=self._ledger.rows + offset)

    def _key(self, purpose: str, block: int = 0) -> int:
        return derive_key("tokens", self._settings.seed, self._epoch, purpose, self._round, block)

    def _own(self, slots: Ints, served: int, world: World) -> Ints:
        """Return a rank's part of `slots`, which come after `served` other slots."""
        if world.size == 1:
            return slots
        size = self._batch_size
        stride = size * world.size
        firsts = np.arange(world.rank * size - served % stride, len(slots), stride)
        own = (firsts[:, None] + np.arange(size)).ravel()
        return slots.take(own[(own >= 0) & (own < len(slots))], axis=0)

    def _before(self, block: int) -> Ints:
        """Return how much of each quota the blocks before this one hold."""
        return (self._quotas * block + self._phases) // self._blocks

    def _seek(self, offset: int) -> tuple[int, int]:
        """Return the block that holds the slot at `offset`, and the slot's index in that block."""
        drawn = max(0, offset - len(self._ledger.carry))
        block = bisect.bisect(range(self._blocks), drawn, key=lambda b: self._before(b).sum()) - 1
        return block, drawn - int(self._before(block).sum())

    def _drawn_by(self, offset: int) -> Ints:
        block, within = self._seek(offset)
        if not within:  # spares the shuffle at each round's start
            return self._before(block)
        indexes = self._shuffled_indexes(block)[:within]
        return self._before(block) + np.bincount(indexes, minlength=len(self._quotas))

    def _shuffled_indexes(self, block: int) -> Ints:
        """Return the shard's index for each slot of a block."""
        counts = self._before(block + 1) - self._before(block)
        indexes = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
        return (
            indexes[permutation(len(indexes), self._key("mix", block))] if len(indexes) else indexes
        )

    def _cached_block(self, block: int, cache: Cache) -> Ints:
        return cache(("block", block), partial(self._block, block))

    def _block(self, block: int) -> Ints:
        """Return, for each slot of a block, a shard's index and which of that shard's draws it is."""
        indexes = self._shuffled_indexes(block)
        counts = np.bincount(indexes, minlength=len(self._quotas))
        by_shard = np.argsort(indexes.astype(np.min_scalar_type(len(counts))), kind="stable")
        first_draw = self._taken + self._before(block) - (np.cumsum(counts) - counts)
        draws = np.empty_like(indexes)
        draws[by_shard] = np.arange(len(indexes)) + np.repeat(first_draw, counts)
        return np.stack([indexes, draws], axis=1)

    def _with_windows(self, slots: Ints) -> Ints:
        """Replace the number of each slot's draw with the window that it draws."""
        indexes, draws = slots.T
        is_drawn = np.bincount(indexes) > 0
        distinct, which = np.flatnonzero(is_drawn), (np.cumsum(is_drawn) - 1)[indexes]
        renamed, shards = self._ledger.first_names, self._ledger.shards
        names = [renamed.get(index) or shards[index].name for index in distinct.tolist()]
        epoch, windows = self._ledger.first_epoch, self._windows[indexes]
        keys = derive_keys(("tokens", self._settings.seed, epoch, "shard"), names)[which]
        begun, draws = np.divmod(draws, windows)
        if self._settings.exhausted != "repeat":  # draws wrap around, and begin no pass
            begun[:] = 0
        passes = np.array([self._ledger.passes[index] for index in distinct.tolist()], np.int64)
        keys = keys_of_passes(keys, passes[which] + begun)
        return np.stack([indexes, permute(draws, windows, keys)], axis=1)


class MixturePlan(RoundPlan):
    """A round of a mixture.

    `round_quotas` gives each source its rows, and the source's shards divide those among them, pass by
    pass. The round is one block, in which each source's rows are shuffled and evenly spread.
    """

    def _choose_quotas(self) -> tuple[Ints, int, bool]:
        self._mixture = mixture = Mixture(self._settings, self._ledger)
        most_rows = min(self._settings.refresh_windows, _MOST_ROUND_ROWS)
        self._by_source = by_source = round_quotas(
            self._settings, mixture.counts, most_rows, self._ledger.by_content.pausing
        )
        quotas, key = np.zeros_like(self._taken), self._key("quotas")
        may_repeat = self._settings.exhausted == "repeat"
        for source, rows in enumerate(by_source.quotas):
            if rows:
                own = np.flatnonzero(mixture.source_of == source)
                rest = np.minimum(mixture.rest_of_pass[own], mixture.left[own])
                then = mixture.windows[own] if may_repeat else mixture.left[own] - rest
                quotas[own] = _shard_quotas(rest, then, rows, key)
        return quotas, 1, by_source.ends_epoch

    def slots_to_epochs_end(self) -> int:
        return len(self._carry) + sum(rows_to_end(self._settings, self._mixture.counts))

    def has_slots(self, count: int) -> bool:
        parts = rows_to_end(self._settings, self._mixture.counts)
        return any(rows >= count for rows in accumulate(parts, initial=len(self._carry)))

    @property
    def epoch_may_be_short(self) -> bool:
        # The rows of an epoch that is too short are carried into the next.
        return self._settings.exhausted == "repeat" and self._epoch > 0

    def progress(self, offset: int) -> dict[str, tuple[int, int]]:
        mixture = Mixture(self._settings, self.cut_short(offset))
        counts = zip(mixture.rows_served(), mixture.counts.sizes, strict=True)
        return dict(zip(self._settings.sources, counts, strict=True))

    def _sum_by_source(self, by_shard: Ints) -> list[int]:
        return self._mixture.by_source(by_shard)

    def warnings(self, cache: Cache = uncached) -> list[tuple[int, str]]:
        return cache("warnings", lambda: self._first_repeats(cache))

    def next_epoch(self, offset: int, cache: Cache = uncached) -> Ledger:
        mixture = Mixture(self._settings, self.completed(offset, cache))
        if self._settings.exhausted == "repeat":
            return mixture.with_passes_continued()
        return mixture.with_finished_passes_closed()

    def _first_repeats(self, cache: Cache) -> list[tuple[int, str]]:
        """Return a warning for each source that begins another pass, at the slot where it does."""
        start, quotas, _ = self._by_source
        repeating = [source for source, rows in enumerate(quotas) if rows > start.left[source]]
        if not repeating:
            return []
        sources = self._mixture.source_of[self._cached_block(0, cache)[:, 0]]
        slots = {one: int(np.flatnonzero(sources == one)[start.left[one]]) for one in repeating}
        return [
            (len(self._carry) + slot, _repeat_warning(self._settings.sources[source]))
            for source, slot in slots.items()
        ]

    def _ledger_at(self, offset: int, drawn: Ints, carry: Sequence[tuple[int, int]]) -> Ledger:
        ledger = self._mixture.after(self._by_source.start, drawn)
        ledger = replace(ledger, carry=carry, rows=self._ledger.rows + offset)
        assert ledger.mixture is not None
        given = ledger.mixture.given + drawn + self._ledger.carried() - ledger.carried()
        return replace(ledger, mixture=ledger.mixture._replace(given=given.tolist()))

    def _shuffled_indexes(self, block: int) -> Ints:
        indexes = np.repeat(np.arange(len(self._quotas), dtype=np.int64), self._quotas)
        if not len(indexes):
            return indexes
        first_draws = self._taken - (np.cumsum(self._quotas) - self._quotas)
        passes = (np.arange(len(indexes)) + first_draws[indexes]) // self._windows[indexes]
        runs = self._mixture.source_of[indexes] * (passes.max() + 1) + passes
        shuffled = permutation(len(indexes), self._key("mix"))
        # numpy sorts narrow integers by radix.
        by_run = np.argsort(runs.astype(np.min_scalar_type(runs.max()))[shuffled], kind="stable")
        return indexes[shuffled[by_run[interleaving(self._by_source.quotas, self._key("times"))]]]


def _shard_quotas(left: Ints, windows: Ints, rows: int, key: int) -> Ints:
    """Divide a source's rows among its shards.

    What is `left` of the current pass comes first, then whole passes of `windows`, and then part of one.
    If nothing may repeat, `windows` has only the windows that the shards wrap around to.
    """
    if rows <= (total := sum(left.tolist())):
        return apportion(left, total, rows, key)
    size = sum(windows.tolist())
    passes, rest = divmod(rows - total, size)
    return left + passes * windows + apportion(windows, size, rest, key)


def _repeat_warning(key: str) -> str:
    return (
        f"The source {key!r} of mix has been read through, and begins another pass. To repeat "
        'nothing, lower its weight, or pass exhausted="drop" or "stop".'
    )
