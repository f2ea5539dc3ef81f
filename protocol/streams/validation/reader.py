"""Validation batches, read from the pieces of one version of val.bin by a pass's plan.

Batches keep their shape to the end: a row that is not needed repeats a real one, with its mask
all false.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.messages import Arrays
from shardfeed.protocol.objects import read_object
from shardfeed.protocol.settings import Share
from shardfeed.protocol.streams.validation.manifest import Manifest
from shardfeed.protocol.streams.validation.piece import tokens_in
from shardfeed.protocol.streams.validation.plan import PassPlan, Row
from shardfeed.protocol.streams.validation.settings import ValidationSettings


class ValidationReader:
    def __init__(self, settings: ValidationSettings, store_dir: str, manifest: Manifest) -> None:
        self._settings, self._store_dir, self._manifest = settings, store_dir, manifest
        self.sources = tuple(source.name for source in manifest.sources)
        self.is_quick = False  # a piece is read whole, and may be large
        self._loaded: dict[int, NDArray[Any]] = {}
        """The tokens of the source that was read last."""

    def steps(self, cursor: Cursor, share: Share) -> Iterator[Step]:
        sizes = [source.end - source.start for source in self._manifest.sources]
        for rows, weight, offset, last in PassPlan(self._settings, sizes).deal(
            cursor.offset, share
        ):
            yield Step(self._batch(rows), weight, 0, offset, cursor.next_epoch() if last else None)

    def _batch(self, rows: list[Row]) -> Arrays:
        size, seq_len = self._settings.batch_size, self._settings.seq_len
        rows = rows + [rows[-1]._replace(targets=0)] * (size - len(rows))
        tokens = np.full((size, seq_len + 1), self._manifest.encoding.separator, np.int32)
        for place, row in enumerate(rows):
            window = self._tokens_of(row.source)[row.start : row.start + seq_len + 1]
            tokens[place, : len(window)] = window
        targets = np.array([row.targets for row in rows])
        return {
            "tokens": tokens,
            "mask": np.arange(seq_len) < targets[:, None],
            "source": np.array([row.source for row in rows], np.int32),
        }

    def _tokens_of(self, source: int) -> NDArray[Any]:
        if source not in self._loaded:
            piece = read_object(self._store_dir, self._manifest.sources[source].piece)
            dtype = np.dtype(self._manifest.encoding.dtype).newbyteorder("<")
            self._loaded = {source: np.frombuffer(tokens_in(piece), dtype)}
        return self._loaded[source]
