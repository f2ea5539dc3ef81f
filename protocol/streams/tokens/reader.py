"""Token batches, read from the shards in place by a round's plan."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import RejectedInputError, StateError, UsageError
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.documents import position_ids
from shardfeed.protocol.streams.interface import Cache, SourceProgress, progress_of, uncached
from shardfeed.protocol.streams.read_ahead import ColdProbe, one_ahead
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.plan import RoundPlan, plan_round
from shardfeed.protocol.streams.tokens.settings import TokenSettings, sources_of
from shardfeed.protocol.streams.tokens.shard import TOKEN_BYTES, Shard, ShardFolder, shard_lost
from shardfeed.protocol.streams.world import World

# Several steps are read together, so that one open and one check of a shard serve many windows.
_GROUP_WINDOWS, _GROUP_TOKENS = 512, 1 << 19
_JOB_TOKENS = 1 << 25
"""The limit on the groups of all ranks together, since a feeder holds one group for each rank."""
_WINDOWS_PER_SAMPLE = 64
_Rows = NDArray[np.integer]


def too_few_windows(
    settings: TokenSettings, windows: int, stride: int, *, may_be_pinned: bool
) -> UsageError:
    pinned = (
        " A run keeps its pins and a stream its hold-out, so then take a new run name, and a state from "
        "before the hold-out grew, or none."
        if may_be_pinned
        else ""
    )
    holds = "An epoch of this mix has" if settings.mix else "The shards hold"
    return UsageError(
        f"{holds} {windows:,} windows of {settings.seq_len:,} tokens outside the validation "
        f"hold-out, and one step takes {stride:,}. Add shards, or lower seq_len, batch_size or "
        f"val.docs_per_source.{pinned}"
    )


def _past_the_end() -> StateError:
    return StateError("The cursor lies past its round's end. Use a state from state_dict().")


class _Buffer:
    """Room for a group of rows of one dtype. It is reused, since new memory costs page faults."""

    def __init__(self, rows: int, tokens: int, dtype: str) -> None:
        size = tokens * TOKEN_BYTES[dtype]
        data = memoryview(bytearray(rows * size))
        self.array: _Rows = np.frombuffer(data, dtype).reshape(rows, tokens)
        self.rows = [[data[at : at + size]] for at in range(0, len(data), size)]


class TokenReader:
    """Reads one round's batches from the shards.

    The `draws` that the plan gives are an array with a shard's index and a window for each row.
    """

    def __init__(
        self,
        settings: TokenSettings,
        folder: ShardFolder,
        ledger: Ledger,
        cache: Cache = uncached,
    ) -> None:
        self._settings, self._folder, self._ledger = settings, folder, ledger
        self._cache, self._probe = cache, ColdProbe()
        self.sources = settings.sources
        self._source_of = sources_of(ledger.table.names, self.sources) if self.sources else None
        self.is_quick = False  # the shards may be on a slow or hung volume

    def steps(self, cursor: Cursor, world: World) -> Iterator[Step]:
        plan, size = self._plan(cursor), self._settings.batch_size
        stride = size * world.size
        whole_steps = (plan.slots - cursor.offset) // stride
        end = cursor.offset + whole_steps * stride
        if not whole_steps:
            yield self.skip(cursor, world.size, 0)
            return
        offset, warnings = cursor.offset, self._warnings(plan, cursor, stride)
        groups = self._groups(plan.draws(offset, world, self._cache), whole_steps * size, world)
        buffers: dict[str, _Buffer] = {}
        for draws in one_ahead(groups, self._announce):
            group_arrays = self._arrays(draws, self._read(draws, buffers))
            for first in range(0, len(draws), size):
                offset += stride
                last = offset == end
                following = self._following(plan, cursor, whole_steps, stride) if last else None
                # `astype` always copies, which is needed because the buffer is used again.
                arrays = {
                    name: rows[first : first + size].astype(np.int32) for name, rows in group_arrays
                }
                yield Step(arrays, 1.0, 0, offset, following, 0, warnings.get(offset, ()))

    def skip(self, cursor: Cursor, world_size: int, steps: int) -> Step:
        plan, stride = self._plan(cursor), self._settings.batch_size * world_size
        whole_steps = (plan.slots - cursor.offset) // stride
        steps = min(steps, whole_steps)
        following = self._following(plan, cursor, steps, stride) if steps == whole_steps else None
        end, warnings = cursor.offset + steps * stride, self._warnings(plan, cursor, stride)
        passed = tuple(text for offset in warnings if offset <= end for text in warnings[offset])
        return Step({}, 0.0, 0, end, following, steps, passed)

    def origins(self, cursor: Cursor, world: World) -> list[tuple[str, int]]:
        plan, size = self._plan(cursor), self._settings.batch_size
        if cursor.offset + size * world.size > plan.slots:
            raise _past_the_end()
        (draws,) = self._groups(plan.draws(cursor.offset, world, self._cache), size, world)
        rows = ((self._ledger.shards[index], window) for index, window in draws.tolist())
        seq_len = self._settings.seq_len
        return [(shard.name, shard.held_out + window * seq_len) for shard, window in rows]

    def progress(self, cursor: Cursor) -> SourceProgress:
        counts = self._plan(cursor).progress(cursor.offset)
        return progress_of(counts, "tokens", self._settings.seq_len)

    def _plan(self, cursor: Cursor) -> RoundPlan:
        plan = self._cache(
            "plan", partial(plan_round, self._settings, cursor.epoch, cursor.round, self._ledger)
        )
        if cursor.offset > plan.slots:
            raise _past_the_end()
        return plan

    def _warnings(self, plan: RoundPlan, cursor: Cursor, stride: int) -> dict[int, tuple[str, ...]]:
        """Return the plan's warnings, keyed by the offset after the step that each belongs to.

        The warnings of slots that are carried into the next round go with this round's last step.
        """
        by_offset: dict[int, tuple[str, ...]] = {}
        for slot, text in plan.warnings(self._cache):
            if slot >= cursor.offset:
                steps = min(slot - cursor.offset + stride, plan.slots - cursor.offset) // stride
                offset = cursor.offset + steps * stride
                by_offset[offset] = (*by_offset.get(offset, ()), text)
        return by_offset

    def _arrays(self, draws: Ints, tokens: _Rows) -> list[tuple[str, _Rows]]:
        """Return the arrays of a group of batches by name: the tokens, and those derived from them."""
        group_arrays = [("tokens", tokens)]
        if self._source_of is not None:
            group_arrays.append(("source", self._source_of[draws[:, 0]]))
        if self._ledger.separator:
            group_arrays.append(("position_ids", position_ids(tokens, self._ledger.separator)))
        return group_arrays

    def _following(self, plan: RoundPlan, cursor: Cursor, steps: int, stride: int) -> Cursor:
        """Return the cursor at the next round's start, when this round has `steps` more steps."""
        end = cursor.offset + steps * stride
        if plan.ends_epoch and cursor.step + steps == 0 and not plan.epoch_may_be_short:
            raise too_few_windows(self._settings, plan.slots, stride, may_be_pinned=True)
        ledger_after = plan.next_epoch if plan.ends_epoch else plan.completed
        ledger = self._cache(("after", end), lambda: ledger_after(end, self._cache).paged())
        if plan.ends_epoch:
            return cursor.next_epoch(ledger)
        return Cursor(cursor.epoch, cursor.round + 1, cursor.step + steps, ledger=ledger)

    def _groups(self, chunks: Iterator[Ints], total: int, world: World) -> Iterator[Ints]:
        """Yield the first `total` slots, a few whole batches at a time."""
        size = self._settings.batch_size
        tokens = min(_GROUP_TOKENS, _JOB_TOKENS // world.size)
        together = max(1, min(_GROUP_WINDOWS, tokens // self._settings.seq_len) // size) * size
        slots = np.empty((0, 2), np.int64)
        while total:
            wanted = min(together, total)
            while len(slots) < wanted:
                slots = np.concatenate([slots, next(chunks)])
            yield slots[:wanted]
            slots, total = slots[wanted:], total - wanted

    def _announce(self, draws: Ints) -> None:
        """Have the kernel start to fetch these windows, unless they seem to be in memory."""

        def touch(draw: list[int]) -> None:
            shard = self._ledger.shards[draw[0]]
            self._folder.touch(shard, self._spans(shard, draw[1:])[0][0])

        if self._probe.is_cold(touch, draws[::_WINDOWS_PER_SAMPLE].tolist()):
            for shard, windows, _ in self._by_shard(draws, np.lexsort(draws.T[::-1])):
                self._folder.will_read(shard, *self._spans(shard, windows))

    def _read(self, draws: Ints, buffers: dict[str, _Buffer]) -> _Rows:
        """Read the windows in the order of `draws`, into a type that holds every shard's ids."""
        shape = len(draws), self._settings.seq_len + 1
        filled: dict[str, list[int]] = {}
        for shard, windows, rows in self._by_shard(draws, np.argsort(draws[:, 0], kind="stable")):
            if shard.dtype not in buffers:  # no later group is larger
                buffers[shard.dtype] = _Buffer(*shape, shard.dtype)
            offsets, length = self._spans(shard, windows)
            targets = map(buffers[shard.dtype].rows.__getitem__, rows)
            if min(self._folder.read(shard, zip(offsets, targets, strict=True))) < length:
                raise shard_lost(shard, "is shorter than it was")
            filled.setdefault(shard.dtype, []).extend(rows)
        if len(filled) == 1:
            return self._checked(buffers[shard.dtype].array[: len(draws)], draws)
        mixed = np.empty(shape, np.int32)
        for dtype, rows in filled.items():
            mixed[rows] = self._checked(buffers[dtype].array[rows], draws[rows])
        return mixed

    def _by_shard(self, draws: Ints, order: Ints) -> Iterator[tuple[Shard, list[int], list[int]]]:
        """Return each shard with its windows and their rows in `draws`, which `order` sorts by shard."""
        ordered, rows, shards = draws[order], order.tolist(), self._ledger.shards
        indexes, windows = ordered.T.tolist()
        edges = [0, *(np.flatnonzero(np.diff(ordered[:, 0])) + 1).tolist(), len(indexes)]
        return ((shards[indexes[a]], windows[a:b], rows[a:b]) for a, b in pairwise(edges))

    def _spans(self, shard: Shard, windows: list[int]) -> tuple[list[int], int]:
        """Return the windows' offsets in the file, and the length of one window, in bytes."""
        width = TOKEN_BYTES[shard.dtype]
        first, stride = shard.start + shard.held_out * width, self._settings.seq_len * width
        return [first + window * stride for window in windows], stride + width

    def _checked(self, rows: _Rows, draws: Ints) -> _Rows:
        may_be_no_ids = rows.itemsize > 2 or rows.dtype.kind == "i"
        for index in (rows.argmin(), rows.argmax()) if may_be_no_ids else ():
            if not 0 <= (value := rows.item(index)) < 1 << 31:
                shard = self._ledger.shards[draws.item(index // rows.shape[1], 0)]
                raise RejectedInputError(
                    f"The shard {shard.name} holds {value}, which is not a token id. "
                    "Check shards.dtype, or write the shard again."
                )
        return rows
