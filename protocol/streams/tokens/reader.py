"""Token batches, read from the shards in place by a round's plan."""

from collections.abc import Iterator
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import NotReadyError, StateError, UsageError
from shardfeed.protocol.files import stamp_at
from shardfeed.protocol.objects import CACHE_FOLDER
from shardfeed.protocol.records import quickly
from shardfeed.protocol.streams.cursor import NARROW_IDS, Cursor, Step
from shardfeed.protocol.streams.interface import Cache, Location, SourceProgress, progress_of
from shardfeed.protocol.streams.outlook import Outlook
from shardfeed.protocol.streams.read_ahead import one_ahead
from shardfeed.protocol.streams.tokens.gather import Gatherer
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.plan import RoundPlan, plan_round
from shardfeed.protocol.streams.tokens.rows import FILLER, PackedRows, Windows
from shardfeed.protocol.streams.tokens.settings import TokenSettings, sources_of
from shardfeed.protocol.streams.tokens.shard import folder_at
from shardfeed.protocol.streams.tokens.shard_maps import ShardMaps
from shardfeed.protocol.streams.world import World

EDITS_FILE = "edits"
"""A file in the store that the daemon writes again whenever it finds that a shard's tokens have changed.

A reader checks a shard only by its sampled blocks, and this is how it learns of a smaller edit.
"""


def location_of(shards_dir: str, store_dir: str) -> Location:
    """Return what a reader needs to know. Call this before checking the round's shards for edits."""
    return {"folder": shards_dir, "store": store_dir, "edits": _last_edit(store_dir)}


def _last_edit(store_dir: str) -> list[int]:
    return list(stamp_at(f"{store_dir}/{EDITS_FILE}") or ())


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
        f"{holds} {windows:,} {'rows' if settings.pack else 'windows'} of {settings.seq_len:,} "
        f"tokens outside the validation hold-out, which includes the copies of its documents, and one "
        f"step takes {stride:,}. Add shards, or lower seq_len, batch_size or val.docs_per_source.{pinned}"
    )


def _batches_of(rows: NDArray[Any], size: int, narrow: bool) -> Iterator[NDArray[Any]]:
    """Return an iterator that copies each batch only when asked, so that the copy is in the CPU's cache."""
    keeps_type = rows.dtype == bool or (narrow and rows.dtype.str in NARROW_IDS)
    batches = rows.reshape(-1, size, *rows.shape[1:])
    return map(methodcaller("astype", rows.dtype if keeps_type else np.dtype(np.int32)), batches)


def _past_the_end() -> StateError:
    return StateError("The cursor lies past its round's end. Use a state from state_dict().")


class TokenReader:
    """Reads one round's batches from the shards."""

    def __init__(
        self, settings: TokenSettings, location: Location, ledger: Ledger, cache: Cache
    ) -> None:
        self._settings, self._location, self._ledger, self._cache = (
            settings,
            location,
            ledger,
            cache,
        )
        tables = f"{location['store']}/{CACHE_FOLDER}"
        self._rows = (PackedRows if settings.pack else Windows)(settings, ledger, tables, cache)
        self._folder = folder_at(location["folder"])
        self._maps = ShardMaps(self._folder, ledger.table)
        self.sources = settings.sources
        self._source_of = None
        if self.sources:  # the appended source is that of `FILLER`
            self._source_of = np.append(sources_of(ledger.table.names, self.sources), 0)
        self.is_quick = False  # the shards may be on a slow or hung volume

    def steps(self, cursor: Cursor, world: World, *, narrow: bool = False) -> Iterator[Step]:
        plan, size = self._plan(cursor), self._settings.batch_size
        stride = size * world.size
        steps, end = self._steps_and_end(plan, cursor.offset, stride)
        if not steps:
            yield self.skip(cursor, world.size, 0)
            return
        offset, warnings = cursor.offset, self._warnings(plan, cursor, stride)
        gatherer = Gatherer(
            self._folder, self._ledger.table, self._maps, self._settings.seq_len + 1
        )
        groups = self._rows.groups(plan, offset, steps, world)
        for group in one_ahead(groups, lambda group: gatherer.announce(group.ranges)):
            if _last_edit(self._location["store"]) != self._location["edits"]:
                raise NotReadyError("A shard has been edited, so the round is checked again.")
            made = group.arrays(gatherer.read(group.ranges, len(group.entries)))
            if self._source_of is not None:
                made["source"] = self._source_of[group.entries]
            batches = zip(*[_batches_of(rows, size, narrow) for rows in made.values()], strict=True)
            for (weight, totals), batch in zip(group.weights, batches, strict=True):
                following = None
                if (offset := offset + stride) >= end:
                    offset, following = end, self._following(plan, cursor, steps, end, stride)
                arrays = dict(zip(made, batch))  # noqa: B905 - a keyword would double its time
                yield quickly(
                    Step,
                    (arrays, weight, 0, offset, following, 0, warnings.get(offset, ()), totals),
                )

    def skip(self, cursor: Cursor, world_size: int, steps: int) -> Step:
        plan, stride = self._plan(cursor), self._settings.batch_size * world_size
        all_steps, last = self._steps_and_end(plan, cursor.offset, stride)
        steps = min(steps, all_steps)
        end, warnings = (
            min(cursor.offset + steps * stride, last),
            self._warnings(plan, cursor, stride),
        )
        following = (
            self._following(plan, cursor, steps, end, stride) if steps == all_steps else None
        )
        passed = tuple(text for offset in warnings if offset <= end for text in warnings[offset])
        return Step({}, 0.0, 0, end, following, steps, passed)

    def origins(self, cursor: Cursor, world: World) -> list[tuple[str, int]]:
        plan, names = self._plan(cursor), self._ledger.table.names
        if not self._steps_and_end(plan, cursor.offset, self._settings.batch_size * world.size)[0]:
            raise _past_the_end()
        ((entries, ranges, *_),) = self._rows.groups(plan, cursor.offset, 1, world)
        starts = iter(ranges.starts[ranges.places % (self._settings.seq_len + 1) == 0].tolist())
        return [
            ("", 0) if one == FILLER else (names[one], next(starts)) for one in entries.tolist()
        ]

    def progress(self, cursor: Cursor) -> SourceProgress:
        counts = self._plan(cursor).progress(cursor.offset)
        return progress_of(counts, "tokens", self._settings.seq_len)

    def outlook(self, cursor: Cursor) -> Outlook:
        plan = self._plan(cursor)
        return self._cache(("outlook", cursor.offset), partial(plan.outlook, cursor.offset))

    def _plan(self, cursor: Cursor) -> RoundPlan:
        plan = self._cache(
            "plan", partial(plan_round, self._settings, cursor.epoch, cursor.round, self._ledger)
        )
        if cursor.offset > plan.slots:
            raise _past_the_end()
        return plan

    def _steps_and_end(self, plan: RoundPlan, offset: int, stride: int) -> tuple[int, int]:
        """Return the number of steps that the round has from `offset` on, and the offset after them."""
        slots = plan.slots - offset
        steps = self._settings.steps_in(slots, stride) if plan.ends_epoch else slots // stride
        return steps, min(offset + steps * stride, plan.slots)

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

    def _following(
        self, plan: RoundPlan, cursor: Cursor, steps: int, end: int, stride: int
    ) -> Cursor:
        """Return the cursor at the next round's start, when `steps` more steps lead to the offset `end`."""
        if plan.ends_epoch and cursor.step + steps == 0 and not plan.epoch_may_be_short:
            raise too_few_windows(self._settings, plan.slots, stride, may_be_pinned=True)
        ledger_after = plan.next_epoch if plan.ends_epoch else plan.completed
        ledger = self._cache(("after", end), lambda: ledger_after(end, self._cache).paged())
        if plan.ends_epoch:
            return cursor.next_epoch(ledger)
        return Cursor(cursor.epoch, cursor.round + 1, cursor.step + steps, ledger=ledger)
