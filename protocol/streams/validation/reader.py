"""Validation batches, read from the pieces of one version of val.bin by a pass's plan.

Batches keep their shape to the end: a row that is not needed repeats a real one, with its mask
all false.
"""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, pairwise

import numpy as np

from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.cursor import Arrays, Cursor, Step
from shardfeed.protocol.streams.interface import Cache, SourceProgress, progress_of
from shardfeed.protocol.streams.read_ahead import is_cold, one_ahead, will_read
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.validation.format import Manifest
from shardfeed.protocol.streams.validation.piece import Piece
from shardfeed.protocol.streams.validation.plan import PassPlan, PlannedStep
from shardfeed.protocol.streams.validation.rows import SourceRows, count_windows, rows_of
from shardfeed.protocol.streams.validation.settings import ValidationSettings
from shardfeed.protocol.streams.world import World

_GROUP_STEPS = 16


class ValidationReader:
    def __init__(
        self, settings: ValidationSettings, store_dir: str, manifest: Manifest, cache: Cache
    ) -> None:
        self._settings, self._store_dir, self._manifest = settings, store_dir, manifest
        self._cache = cache
        self.sources = tuple(source.name for source in manifest.sources)
        self.is_quick = False  # a piece is read whole, and may be large
        if settings.pack:
            rows = np.array([len(self._rows_of(one).starts) for one in range(len(self.sources))])
        else:
            tokens = np.array([source.end - source.start for source in manifest.sources])
            rows = count_windows(tokens, settings.seq_len)
        self._plan = PassPlan(settings.batch_size, rows)

    def steps(self, cursor: Cursor, world: World, *, narrow: bool = False) -> Iterator[Step]:
        dealt = self._plan.deal(cursor.offset, world)
        groups = iter(lambda: list(islice(dealt, _GROUP_STEPS)), [])
        announced: set[int] = set()
        held: dict[int, SourceRows] = {}
        for group in one_ahead(groups, functools.partial(self._announce, announced)):
            for step in group:
                parts = list(_by_source(step.sources, step.rows))
                held = {source: held.get(source) or self._rows_of(source) for source, _ in parts}
                targets = np.concatenate([held[source].targets[rows] for source, rows in parts])
                weight = int(targets[step.own].sum()) * world.size / max(1, int(targets.sum()))
                following = cursor.next_epoch() if step.is_last else None
                yield Step(self._batch(step, held), weight, 0, step.offset, following)

    def skip(self, cursor: Cursor, world_size: int, steps: int) -> Step:
        left, stride = self._plan.rows_left(cursor.offset), self._settings.batch_size * world_size
        rows = min(left, steps * stride)
        following = cursor.next_epoch() if rows == left else None
        return Step({}, 0.0, 0, cursor.offset + rows, following, skipped=-(-rows // stride))

    def origins(self, cursor: Cursor, world: World) -> list[tuple[str, int]]:
        step = next(self._plan.deal(cursor.offset, world))
        own = step.filled(self._settings.batch_size)
        return [
            (self.sources[source], start)
            for source, rows in _by_source(step.sources[own], step.rows[own])
            for start in self._rows_of(source).starts[rows].tolist()
        ]

    def progress(self, cursor: Cursor) -> SourceProgress:
        counts: dict[str, tuple[int, int]] = {}
        by_source = self._plan.rows_by_source(cursor.epoch, cursor.offset)
        for name, (dealt, size) in zip(self.sources, by_source, strict=True):
            before = counts.get(name, (0, 0))  # val.sources may list a shard twice
            counts[name] = before[0] + dealt, before[1] + size
        return progress_of(counts, "tokens", self._settings.seq_len)

    def outlook(self, cursor: Cursor) -> None:
        return None

    def _announce(self, announced: set[int], group: list[PlannedStep]) -> None:
        new = sorted(set(range(group[0].sources[0], group[-1].sources[-1] + 1)) - announced)
        announced.update(new)
        paths = [f"{self._store_dir}/{self._manifest.sources[source].piece}" for source in new]
        if is_cold(_touch, paths[:1]):
            for path in paths:
                with suppress(OSError), open(path, "rb", buffering=0) as file:
                    will_read(file.fileno(), [0], os.fstat(file.fileno()).st_size)

    def _batch(self, step: PlannedStep, by_source: Mapping[int, SourceRows]) -> Arrays:
        own = step.filled(self._settings.batch_size)
        sources = step.sources[own]
        parts = [by_source[one].arrays(rows) for one, rows in _by_source(sources, step.rows[own])]
        arrays = {
            name: np.concatenate([part[name] for part in parts], dtype=dtype)
            for name, dtype in (("tokens", np.int32), ("mask", bool), ("position_ids", np.int32))
            if name in parts[0]
        }
        arrays["mask"][len(step.own) :] = False
        return arrays | {"source": sources.astype(np.int32)}

    def _rows_of(self, source: int) -> SourceRows:
        def read() -> SourceRows:
            piece = Piece.parse(read_object(self._store_dir, self._manifest.sources[source].piece))
            return rows_of(self._settings, self._manifest.encoding, piece)

        return self._cache(source, read)


def _by_source(sources: Ints, rows: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each of the sorted `sources` with its rows."""
    firsts = np.flatnonzero(np.diff(sources, prepend=-1)).tolist()
    for first, stop in pairwise([*firsts, len(sources)]):
        yield sources.item(first), rows[first:stop]


def _touch(path: str) -> None:
    with open(path, "rb", buffering=0) as file:
        file.read(1)
