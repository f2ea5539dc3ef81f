"""Validation batches, read from the pieces of one version of val.bin by a pass's plan.

Batches keep their shape to the end: a row that is not needed repeats a real one, with its mask
all false.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.cursor import Arrays, Cursor, Step
from shardfeed.protocol.streams.documents import Separator, position_ids
from shardfeed.protocol.streams.interface import Cache, SourceProgress, progress_of
from shardfeed.protocol.streams.read_ahead import is_cold, one_ahead, will_read
from shardfeed.protocol.streams.validation.format import Manifest, tokens_in
from shardfeed.protocol.streams.validation.plan import PassPlan, PlannedRows, Row
from shardfeed.protocol.streams.validation.settings import ValidationSettings
from shardfeed.protocol.streams.world import World

_GROUP_STEPS = 16


class ValidationReader:
    def __init__(
        self, settings: ValidationSettings, store_dir: str, manifest: Manifest, cache: Cache
    ) -> None:
        self._settings, self._store_dir, self._manifest = settings, store_dir, manifest
        self._cache = cache
        self._plan = PassPlan(settings, [source.end - source.start for source in manifest.sources])
        self.sources = tuple(source.name for source in manifest.sources)
        self.is_quick = False  # a piece is read whole, and may be large

    def steps(self, cursor: Cursor, world: World) -> Iterator[Step]:
        dealt = self._plan.deal(cursor.offset, world)
        groups = iter(lambda: list(islice(dealt, _GROUP_STEPS)), [])
        announced: set[int] = set()
        tokens_of = functools.lru_cache(1)(self._tokens_of)
        for group in one_ahead(groups, functools.partial(self._announce, announced)):
            for rows, weight, offset, last in group:
                following = cursor.next_epoch() if last else None
                yield Step(self._batch(rows, tokens_of), weight, 0, offset, following)

    def skip(self, cursor: Cursor, world_size: int, steps: int) -> Step:
        left, stride = self._plan.rows_left(cursor.offset), self._settings.batch_size * world_size
        rows = min(left, steps * stride)
        following = cursor.next_epoch() if rows == left else None
        return Step({}, 0.0, 0, cursor.offset + rows, following, skipped=-(-rows // stride))

    def origins(self, cursor: Cursor, world: World) -> list[tuple[str, int]]:
        rows = self._filled(next(self._plan.deal(cursor.offset, world)).rows)
        return [(self.sources[row.source], row.start) for row in rows]

    def progress(self, cursor: Cursor) -> SourceProgress:
        counts: dict[str, tuple[int, int]] = {}
        by_source = self._plan.rows_by_source(cursor.epoch, cursor.offset)
        for name, (dealt, size) in zip(self.sources, by_source, strict=True):
            before = counts.get(name, (0, 0))  # val.sources may list a shard twice
            counts[name] = before[0] + dealt, before[1] + size
        return progress_of(counts, "tokens", self._settings.seq_len)

    def _filled(self, rows: list[Row]) -> list[Row]:
        return rows + [rows[-1]._replace(targets=0)] * (self._settings.batch_size - len(rows))

    def _announce(self, announced: set[int], group: list[PlannedRows]) -> None:
        new = sorted({row.source for one in group for row in one.rows} - announced)
        announced.update(new)
        paths = [f"{self._store_dir}/{self._manifest.sources[source].piece}" for source in new]
        if is_cold(_touch, paths[:1]):
            for path in paths:
                with suppress(OSError), open(path, "rb", buffering=0) as file:
                    will_read(file.fileno(), [0], os.fstat(file.fileno()).st_size)

    def _batch(self, rows: list[Row], tokens_of: Callable[[int], NDArray[Any]]) -> Arrays:
        size, seq_len = self._settings.batch_size, self._settings.seq_len
        rows, separator = self._filled(rows), self._manifest.encoding.separator
        tokens = np.full((size, seq_len + 1), separator, np.int32)
        for index, row in enumerate(rows):
            window = tokens_of(row.source)[row.start : row.start + seq_len + 1]
            tokens[index, : len(window)] = window
        targets = np.array([row.targets for row in rows])
        arrays = {
            "tokens": tokens,
            "mask": np.arange(seq_len) < targets[:, None],
            "source": np.array([row.source for row in rows], np.int32),
        }
        if self._settings.documents:  # in val.bin a separator always closes its document
            positions = position_ids(tokens, Separator(separator, is_before=False))
            arrays["position_ids"] = positions.astype(np.int32)
        return arrays

    def _tokens_of(self, source: int) -> NDArray[Any]:
        def read() -> NDArray[Any]:
            piece = read_object(self._store_dir, self._manifest.sources[source].piece)
            dtype = np.dtype(self._manifest.encoding.dtype).newbyteorder("<")
            return np.frombuffer(tokens_in(piece), dtype)

        return self._cache(source, read)


def _touch(path: str) -> None:
    with open(path, "rb", buffering=0) as file:
        file.read(1)
