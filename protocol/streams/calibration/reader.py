"""Calibration batches, gathered from compiled sets by an epoch's plan."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice

from shardfeed.protocol.streams.calibration.handover import EndedPart, order_after
from shardfeed.protocol.streams.calibration.ledger import dealt_before
from shardfeed.protocol.streams.calibration.plan import EpochPlan, PlannedBatch
from shardfeed.protocol.streams.calibration.rows import Gatherer
from shardfeed.protocol.streams.calibration.samples import Samples
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.stored_set import StoredSet
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.interface import Cache, SourceProgress, progress_of, uncached
from shardfeed.protocol.streams.outlook import MOST_COUNTED, Outlook, passes_of
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.read_ahead import ColdProbe, one_ahead
from shardfeed.protocol.streams.world import World

_QUICK_SORT_WINDOW = 65_536
_GROUP_BATCHES, _GROUP_TOKENS = 16, 1 << 17
_JOB_BATCHES = 256
"""The limit on the groups of all ranks together, so that a group spans few sort windows."""


class CalibrationReader:
    """The `SegmentReader` of an epoch. `earlier` is the epoch's last part that has ended, if any has."""

    def __init__(
        self,
        settings: CalibrationSettings,
        files: Sequence[StoredSet],
        cache: Cache = uncached,
        epoch: int = 0,
        earlier: EndedPart | None = None,
    ) -> None:
        self._settings, self._files, self._cache = settings, files, cache
        self._require_unchanged()
        self._samples = samples = Samples(settings, files)
        self._gatherer, self._probe = Gatherer(samples), ColdProbe()
        self._dealt_in_ended_parts = earlier.handover.dealt if earlier else Counter()
        self._plan = EpochPlan(
            settings, order_after(earlier, epoch, samples), samples.measure, cache
        )
        self.sources = settings.sets if settings.weights else ()
        self.is_quick = settings.sort_window <= _QUICK_SORT_WINDOW

    def steps(self, cursor: Cursor, world: World, *, narrow: bool = False) -> Iterator[Step]:
        if not self._plan.order.windows:  # under its new weights, the epoch has nothing left
            yield self.skip(cursor, world.size, 1)
            return
        # Copying embeddings evicts the interpreter from the CPU's cache, so the rest of the work
        # is done for several batches in one go.
        for group in one_ahead(self._groups(self._deal(cursor, world), world), self._announce):
            batches = [self._gatherer.all_but_embeddings(one.rows) for one in group]
            for arrays, (rows, weight, block, offset, last) in zip(batches, group, strict=True):
                whole = {**arrays, "embedding": self._gatherer.embeddings(rows)}
                # The files are checked after the copy, so that no altered byte is served.
                self._require_unchanged()
                yield Step(whole, weight, block, offset, self._next_epoch(cursor) if last else None)
                # They are checked before the next copy too: reading past a cut file's end is fatal.
                self._require_unchanged()

    def skip(self, cursor: Cursor, world_size: int, steps: int) -> Step:
        if not self._plan.order.windows:
            return Step({}, 0.0, 0, 0, self._next_epoch(cursor))
        dealt = islice(self._deal(cursor, World(0, world_size)), steps)
        ((skipped, (_, _, block, offset, last)),) = deque(enumerate(dealt, 1), maxlen=1)
        return Step({}, 0.0, block, offset, self._next_epoch(cursor) if last else None, skipped)

    def origins(self, cursor: Cursor, world: World) -> list[tuple[str, int]]:
        window, start, stop = next(self._deal(cursor, world)).rows
        return self._samples.origins(window.details[:, start:stop])

    def progress(self, cursor: Cursor) -> SourceProgress:
        dealt = self._dealt_before_part(cursor) + self._dealt_in_part_by(cursor)
        return progress_of(self._with_sizes(dealt), "samples")

    def outlook(self, cursor: Cursor) -> Outlook | None:
        if self._settings.is_validation or not self._plan.order.windows:
            return None
        key = "outlook", cursor.block, cursor.offset
        return self._cache(key, partial(self._outlook, cursor))

    def _outlook(self, cursor: Cursor) -> Outlook:
        in_part = self._dealt_in_part_by(cursor)
        dealt, coming = self._dealt_before_part(cursor) + in_part, self._dealt_in_part - in_part
        return Outlook(
            served=min(dealt.total(), MOST_COUNTED),
            served_per_row=1,
            epoch_rows_served=self._dealt_in_ended_parts.total() + in_part.total(),
            epoch_rows_left=coming.total(),
            passes=passes_of(self._with_sizes(dealt)),
            passes_per_row=passes_of(self._with_sizes(coming), coming.total()),
        )

    def _with_sizes(self, counts: Counter[str]) -> dict[str, tuple[int, int]]:
        sizes = zip(self._settings.sets, self._samples.sizes, strict=True)
        return {name: (counts[name], size) for name, size in sizes}

    def _dealt_in_part_by(self, cursor: Cursor) -> Counter[str]:
        self._require_unchanged()
        if not (cursor.block or cursor.offset):
            return Counter()
        return self._plan.order.dealt(cursor.block, self._plan.undealt(cursor.block, cursor.offset))

    def _deal(self, cursor: Cursor, world: World) -> Iterator[PlannedBatch]:
        self._require_unchanged()
        return self._plan.deal(cursor.block, cursor.offset, world)

    def _next_epoch(self, cursor: Cursor) -> Cursor:
        dealt = self._dealt_before_part(cursor) + self._dealt_in_part
        kept = {name: value for name, value in (cursor.ledger or {}).items() if name != "stretches"}
        return cursor.next_epoch(PagedLedger.of({**kept, "dealt": dict(sorted(dealt.items()))}))

    def _dealt_before_part(self, cursor: Cursor) -> Counter[str]:
        return dealt_before(cursor, cursor.epoch, self._samples) + self._dealt_in_ended_parts

    @cached_property
    def _dealt_in_part(self) -> Counter[str]:
        return self._plan.order.dealt_in_all()

    def _groups(self, dealt: Iterator[PlannedBatch], world: World) -> Iterator[list[PlannedBatch]]:
        """Yield the batches a few at a time. The first group is a single batch, so that it comes soon."""
        size, by_tokens = 1, _GROUP_TOKENS // self._settings.batch_tokens
        while group := list(islice(dealt, size)):
            yield group
            size = max(1, min(_GROUP_BATCHES, by_tokens, _JOB_BATCHES // world.size))

    def _announce(self, group: list[PlannedBatch]) -> None:
        if self._probe.is_cold(self._gatherer.touch, [one.rows for one in group[::2]]):
            for one in group:
                self._gatherer.will_read(one.rows)

    def _require_unchanged(self) -> None:
        for file in self._files:
            file.files.require_unchanged()
