"""Which window of which shard fills each slot of a round. No I/O, and no row for each window.

A round takes from each shard a quota in proportion to the windows that it has left. The slots
come in blocks of about 65,536, each with its share of every quota, shuffled. A shard's n-th draw
of the epoch is the n-th element of its own keyed permutation, so one count a shard records what
was taken. A cursor's `offset` counts the round's slots that were dealt, the carried ones first.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shardfeed.protocol.settings import Share
from shardfeed.protocol.streams.interface import Shared, unshared
from shardfeed.protocol.streams.shuffle import (
    Ints,
    derive_key,
    derive_keys,
    keys_of_passes,
    permutation,
    permute,
)
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.mix import EVERY_SHARD
from shardfeed.protocol.streams.tokens.settings import TokenSettings

_BLOCK_SLOTS = 65_536
_ALL = Share()


class RoundPlan:
    """A block's slots are worked out once for all ranks. Each finds the windows of its own alone."""

    def __init__(self, settings: TokenSettings, epoch: int, round_: int, ledger: Ledger) -> None:
        self._settings, self._ledger, self._batch_size = settings, ledger, settings.batch_size
        self._epoch, self._round = epoch, round_
        self._windows = ledger.table.windows(settings.seq_len)
        self._taken = np.array(ledger.taken, np.int64)
        self._passes = np.array(ledger.passes, np.int64)
        self._carry = np.array(ledger.carry, np.int64).reshape(-1, 2)
        self._left = (self._windows - self._taken) * np.array(ledger.live, bool)
        self._quotas, self._blocks, self.ends_epoch = self._choose()
        self.slots = len(ledger.carry) + int(self._quotas.sum())
        # Without a phase of its own, each small quota would fall in the last block.
        self._phases = np.arange(len(self._left), dtype=np.int64) % self._blocks

    def _choose(self) -> tuple[Ints, int, bool]:
        """Each shard's quota, the number of blocks, and whether the epoch ends with this round."""
        total = sum(self._left.tolist())
        drawn = min(self._settings.refresh_windows, total)
        quotas = apportion(self._left, total, drawn, self._key("quotas"))
        return quotas, max(1, -(-drawn // _BLOCK_SLOTS)), drawn == total

    def slots_to_epochs_end(self) -> int:
        """From this round's start, if no shard comes or goes."""
        return len(self._carry) + sum(self._left.tolist())

    def has_slots(self, count: int) -> bool:
        """Whether the epoch has so many from this round's start, if no shard comes or goes."""
        return self.slots_to_epochs_end() >= count

    @property
    def epoch_may_be_short(self) -> bool:
        """Whether the next epoch can have a step even if this one has none."""
        return False

    def progress(self, offset: int) -> dict[str, tuple[int, int]]:
        """For each source, the rows that the whole job was dealt by `offset`, and its windows."""
        windows = self._windows * np.array(self._ledger.live, bool)
        return {EVERY_SHARD: (self._rows_by(offset), sum(windows.tolist()))}

    def warnings(self, shared: Shared = unshared) -> list[tuple[int, str]]:
        """What the trainer should hear, each with the slot at which it becomes true."""
        return []

    def draws(self, offset: int, share: Share = _ALL, shared: Shared = unshared) -> Iterator[Ints]:
        """A rank's slots from `offset` on, in pieces: rows of a shard's place and a window.

        Steps begin at `offset`, and the last may not be whole.
        """
        carry = self._carry[offset:]
        yield self._own(carry, 0, share)
        dealt = len(carry)
        first, skip = shared(("seek", offset), lambda: self._seek(offset))
        for block in range(first, self._blocks):
            slots = self._shared_block(block, shared)[skip:]
            yield self._with_windows(self._own(slots, dealt, share))
            dealt, skip = dealt + len(slots), 0

    def wanted(self, offset: int) -> list[int]:
        """The places of the shards that the round still reads from `offset` on."""
        drawing = np.flatnonzero(self._drawn_by(offset) < self._quotas).tolist()
        return sorted({*drawing, *(place for place, _ in self._ledger.carry[offset:])})

    def cut_short(self, offset: int) -> Ledger:
        """The ledger when the round is given up at `offset`. Slots past it go back to their shards."""
        return self._ledger_at(offset, self._drawn_by(offset), self._ledger.carry[offset:])

    def completed(self, offset: int, shared: Shared = unshared) -> Ledger:
        """The ledger at the round's end, with the slots from `offset` on carried over."""
        rest = self.draws(offset, _ALL, shared) if offset < self.slots else ()
        carry = [(place, window) for piece in rest for place, window in piece.tolist()]
        return self._ledger_at(offset, self._quotas, carry)

    def next_epoch(self, offset: int, shared: Shared = unshared) -> Ledger:
        """The ledger at the epoch's end, when the slots from `offset` on fill no step."""
        ledger = self.completed(offset, shared)
        return ledger.for_next_epoch(self._rows_by(offset))

    def _ledger_at(self, offset: int, drawn: Ints, carry: Sequence[tuple[int, int]]) -> Ledger:
        taken = (self._taken + drawn).tolist()
        is_implied = self._epoch == 0 and self._ledger.rows is None
        rows = None if is_implied else self._rows_by(offset)
        return replace(self._ledger, taken=taken, carry=carry, rows=rows)

    def _rows_by(self, offset: int) -> int:
        return self._ledger.rows_before(self._epoch, self._settings.seq_len) + offset

    def _key(self, purpose: str, block: int = 0) -> int:
        return derive_key("tokens", self._settings.seed, self._epoch, purpose, self._round, block)

    def _own(self, slots: Ints, dealt: int, share: Share) -> Ints:
        """A rank's part of slots that follow `dealt` others."""
        if share.world_size == 1:
            return slots
        size = self._batch_size
        stride = size * share.world_size
        firsts = np.arange(share.rank * size - dealt % stride, len(slots), stride)
        own = (firsts[:, None] + np.arange(size)).ravel()
        return slots.take(own[(own >= 0) & (own < len(slots))], axis=0)

    def _before(self, block: int) -> Ints:
        """How much of each quota the blocks before this one hold."""
        return (self._quotas * block + self._phases) // self._blocks

    def _seek(self, offset: int) -> tuple[int, int]:
        """The block that holds a slot, and the slot's place in it."""
        drawn = max(0, offset - len(self._ledger.carry))
        block = bisect.bisect(range(self._blocks), drawn, key=lambda b: self._before(b).sum()) - 1
        return block, drawn - int(self._before(block).sum())

    def _drawn_by(self, offset: int) -> Ints:
        block, within = self._seek(offset)
        places = self._shuffled_places(block)[:within]
        return self._before(block) + np.bincount(places, minlength=len(self._quotas))

    def _shuffled_places(self, block: int) -> Ints:
        counts = self._before(block + 1) - self._before(block)
        places = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
        return places[permutation(len(places), self._key("mix", block))] if len(places) else places

    def _shared_block(self, block: int, shared: Shared) -> Ints:
        return shared(("block", block), partial(self._block, block))

    def _block(self, block: int) -> Ints:
        """For each slot, a shard's place and which of that shard's draws it is."""
        places = self._shuffled_places(block)
        counts = np.bincount(places, minlength=len(self._quotas))
        by_shard = np.argsort(places.astype(np.min_scalar_type(len(counts))), kind="stable")
        first_draw = self._taken + self._before(block) - (np.cumsum(counts) - counts)
        draws = np.empty_like(places)
        draws[by_shard] = np.arange(len(places)) + np.repeat(first_draw, counts)
        return np.stack([places, draws], axis=1)

    def _with_windows(self, slots: Ints) -> Ints:
        places, draws = slots.T
        distinct, which = np.unique(places, return_inverse=True)
        renamed, shards = self._ledger.first_names, self._ledger.shards
        names = [renamed.get(place) or shards[place].name for place in distinct.tolist()]
        first_epoch, windows = self._ledger.first_epoch, self._windows[places]
        epoch = self._epoch if first_epoch is None else first_epoch
        keys = derive_keys(("tokens", self._settings.seed, epoch, "shard"), names)[which]
        if first_epoch is not None:
            begun, draws = np.divmod(draws, windows)
            if self._settings.exhausted != "repeat":  # draws wrap around, and begin no pass
                begun[:] = 0
            keys = keys_of_passes(keys, self._passes[places] + begun)
        return np.stack([places, permute(draws, windows, keys)], axis=1)


def apportion(left: Ints, total: int, drawn: int, key: int) -> Ints:
    """Whole quotas that add up to `drawn`, each within one of its exact share and right on average."""
    total = total or 1
    # The products pass 64 bits on a large corpus. Python's integers then take over.
    integer = np.int64 if total * (drawn + 1) < 1 << 63 else object
    edges = np.cumsum(np.concatenate([[0], left]).astype(integer))
    return np.array(np.diff((edges * drawn + key % total) // total), np.int64)
