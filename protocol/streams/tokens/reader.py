"""Token batches, read from the shards in place by a round's plan."""

import os
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.errors import RejectedInputError, StateError, UsageError
from shardfeed.protocol.settings import Share
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.plan import RoundPlan
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import TOKEN_BYTES, Shard, ShardFolder, shard_lost

# Several steps are read together, so that one open and one check of a shard serve many windows.
_READ_AHEAD_TOKENS = 1 << 19
_READ_AHEAD_WINDOWS = 512


def next_round(cursor: Cursor, step: int, ledger: Ledger) -> Cursor:
    return Cursor(cursor.epoch, cursor.round + 1, step, ledger=ledger.to_plain())


def too_few_windows(
    settings: TokenSettings, windows: int, stride: int, *, may_be_pinned: bool
) -> UsageError:
    pinned = (
        " A run keeps its pins and a stream its hold-out, so then take a new run name, and a state from "
        "before the hold-out grew, or none."
        if may_be_pinned
        else ""
    )
    return UsageError(
        f"The shards hold {windows:,} windows of {settings.seq_len:,} tokens outside the validation "
        f"hold-out, and one step takes {stride:,}. Add shards, or lower seq_len, batch_size or "
        f"val.docs_per_source.{pinned}"
    )


class TokenReader:
    def __init__(self, settings: TokenSettings, folder: ShardFolder, ledger: Ledger) -> None:
        self._settings = settings
        self._folder = folder
        self._ledger = ledger
        self.sources: tuple[str, ...] = ()
        self.is_quick = False  # the shards may be on a slow or hung volume

    def steps(self, cursor: Cursor, share: Share) -> Iterator[Step]:
        plan = RoundPlan(self._settings, cursor.epoch, cursor.round, self._ledger)
        if cursor.offset > plan.slots:
            raise StateError("The cursor lies past its round's end. Use a state from state_dict().")
        size = self._settings.batch_size
        stride = size * share.world_size
        whole_steps = (plan.slots - cursor.offset) // stride
        end = cursor.offset + whole_steps * stride
        if not whole_steps:
            yield Step({}, 0.0, 0, end, self._following(plan, cursor, 0, end, stride))
            return
        offset = cursor.offset
        for draws in self._own_draws(plan, offset, share):
            for batch in self._read(draws).reshape(-1, size, self._settings.seq_len + 1):
                offset += stride
                last = offset == end
                following = (
                    self._following(plan, cursor, whole_steps, end, stride) if last else None
                )
                # A copy, so that a batch that is kept does not keep all that was read with it.
                yield Step({"tokens": batch.copy()}, 1.0, 0, offset, following)

    def _following(
        self, plan: RoundPlan, cursor: Cursor, steps: int, end: int, stride: int
    ) -> Cursor:
        if not plan.ends_epoch:
            return next_round(cursor, cursor.step + steps, plan.completed(end))
        if cursor.step + steps == 0:
            raise too_few_windows(self._settings, plan.slots, stride, may_be_pinned=True)
        return cursor.next_epoch(self._ledger.for_next_epoch().to_plain())

    def _own_draws(self, plan: RoundPlan, offset: int, share: Share) -> Iterator[Ints]:
        """This rank's slots, a few whole steps at a time."""
        size = self._settings.batch_size
        stride = size * share.world_size
        ahead = min(_READ_AHEAD_WINDOWS, _READ_AHEAD_TOKENS // self._settings.seq_len)
        together = max(1, ahead // size)
        rest = np.empty((0, 2), np.int64)
        for piece in plan.draws(offset):
            slots = np.concatenate([rest, piece])
            whole = len(slots) // stride * stride
            own = slots[:whole].reshape(-1, share.world_size, size, 2)[:, share.rank]
            rest = slots[whole:]
            for first in range(0, len(own), together):
                yield own[first : first + together].reshape(-1, 2)

    def _read(self, draws: Ints) -> NDArray[np.int32]:
        rows = np.empty((len(draws), self._settings.seq_len + 1), np.int32)
        order = np.argsort(draws[:, 0], kind="stable")
        places, windows = draws[order].T
        edges = [0, *(np.flatnonzero(np.diff(places)) + 1).tolist(), len(places)]
        for start, stop in pairwise(edges):
            shard = self._ledger.shards[places.item(start)]
            rows[order[start:stop]] = self._windows_of(shard, windows[start:stop].tolist())
        return rows

    def _windows_of(self, shard: Shard, windows: list[int]) -> NDArray[np.integer]:
        seq_len, width = self._settings.seq_len, TOKEN_BYTES[shard.dtype]
        first, stride, length = shard.start + shard.held_out * width, seq_len * width, seq_len + 1
        with self._folder.open(shard) as descriptor:
            data = b"".join(
                [os.pread(descriptor, length * width, first + at * stride) for at in windows]
            )
        if len(data) != len(windows) * length * width:
            raise shard_lost(shard, "is shorter than it was")
        tokens: NDArray[np.integer] = np.frombuffer(data, shard.dtype)
        if width > 2 or tokens.dtype.kind == "i":
            low, high = int(tokens.min()), int(tokens.max())
            if low < 0 or high >= 1 << 31:
                raise RejectedInputError(
                    f"The shard {shard.name} holds {low if low < 0 else high}, which is "
                    "not a token id. Check shards.dtype, or write the shard again."
                )
        return tokens.reshape(-1, length)
