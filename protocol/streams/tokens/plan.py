"""Which window of which shard fills each slot of a round. No I/O, and no row for each window.

A round takes from each shard a quota in proportion to the windows that it has left. The slots
come in blocks of about 65,536, each with its share of every quota, shuffled. A shard's n-th draw
of the epoch is the n-th element of its own keyed permutation, so one count a shard records what
was taken. A cursor's `offset` counts the round's slots that were dealt, the carried ones first.
"""

import bisect
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from shardfeed.protocol.streams.shuffle import Ints, derive_key, permutation, permute
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.settings import TokenSettings

_BLOCK_SLOTS = 65_536


class RoundPlan:
    def __init__(self, settings: TokenSettings, epoch: int, round_: int, ledger: Ledger) -> None:
        self._ledger = ledger
        self._epoch_key = ("tokens", settings.seed, epoch)
        self._round = round_
        windows = [shard.windows(settings.seq_len) for shard in ledger.shards]
        left = [
            total - taken if live else 0
            for total, taken, live in zip(windows, ledger.taken, ledger.live, strict=True)
        ]
        drawn = min(settings.refresh_windows, sum(left))
        self.slots = len(ledger.carry) + drawn
        self.ends_epoch = drawn == sum(left)
        self._windows = np.array(windows, np.int64)
        self._taken = np.array(ledger.taken, np.int64)
        self._quotas = _apportion(left, drawn, self._key("quotas"))
        self._blocks = max(1, -(-drawn // _BLOCK_SLOTS))
        # Without a phase of its own, each small quota would fall in the last block.
        self._phases = np.arange(len(left), dtype=np.int64) % self._blocks

    def draws(self, offset: int) -> Iterator[Ints]:
        """The round's slots from `offset` on, in pieces: rows of a shard's place and a window."""
        carry = self._ledger.carry
        if offset < len(carry):
            yield np.array(carry[offset:], np.int64)
        first, skip = self._seek(offset)
        for block in range(first, self._blocks):
            yield self._block(block)[skip:]
            skip = 0

    def wanted(self, offset: int) -> list[int]:
        """The places of the shards that the round still reads from `offset` on."""
        drawing = np.flatnonzero(self._drawn_by(offset) < self._quotas).tolist()
        return sorted({*drawing, *(place for place, _ in self._ledger.carry[offset:])})

    def cut_short(self, offset: int) -> Ledger:
        """The ledger when the round is given up at `offset`. Slots past it go back to their shards."""
        taken = self._taken + self._drawn_by(offset)
        return replace(self._ledger, taken=taken.tolist(), carry=self._ledger.carry[offset:])

    def completed(self, offset: int) -> Ledger:
        """The ledger at the round's end, with the slots from `offset` on carried over."""
        rest = self.draws(offset) if offset < self.slots else ()
        carry = [(place, window) for piece in rest for place, window in piece.tolist()]
        return replace(self._ledger, taken=(self._taken + self._quotas).tolist(), carry=carry)

    def _key(self, purpose: str, block: int = 0) -> int:
        return derive_key(*self._epoch_key, purpose, self._round, block)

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

    def _block(self, block: int) -> Ints:
        places = self._shuffled_places(block)
        counts = np.bincount(places, minlength=len(self._quotas))
        by_shard = np.argsort(places.astype(np.min_scalar_type(len(counts))), kind="stable")
        first_draw = self._taken + self._before(block) - (np.cumsum(counts) - counts)
        draws = np.empty_like(places)
        draws[by_shard] = np.arange(len(places)) + np.repeat(first_draw, counts)
        keys = np.zeros(len(counts), np.uint64)
        for place in np.flatnonzero(counts).tolist():
            name = self._ledger.first_names.get(place) or self._ledger.shards[place].name
            keys[place] = derive_key(*self._epoch_key, "shard", name)
        return np.stack([places, permute(draws, self._windows[places], keys[places])], axis=1)


def _apportion(left: list[int], drawn: int, key: int) -> Ints:
    """Whole quotas that add up to `drawn`, each within one of its exact share and right on average.

    The products pass 64 bits on a large corpus, so this is done in Python's integers.
    """
    total = sum(left) or 1
    edges = [(edge * drawn + key % total) // total for edge in accumulate(left, initial=0)]
    return np.array([stop - start for start, stop in pairwise(edges)], np.int64)
