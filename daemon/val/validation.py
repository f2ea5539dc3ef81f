"""Validation batches: every target of one version of val.bin, once, in a fixed order.

A cursor's `offset` counts the rows dealt. Batches keep their shape to the end: a row that is not
needed repeats a real one, with its mask all false.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.val.manifest import Manifest
from shardfeed.daemon.val.piece import tokens_in
from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.errors import StateError
from shardfeed.protocol.messages import Arrays
from shardfeed.protocol.settings import Share, ValidationSettings


class ValidationReader:
    def __init__(self, settings: ValidationSettings, store: Store, key: str) -> None:
        self._settings, self._store = settings, store
        self._manifest = Manifest.parse(store.read(key))
        self.sources = [source.name for source in self._manifest.sources]
        self._targets = np.array(
            [source.end - source.start - 1 for source in self._manifest.sources]
        )
        self._first_row = np.concatenate([[0], np.cumsum(-(-self._targets // settings.seq_len))])
        self._loaded: tuple[int, NDArray[Any]] | None = None

    def steps(self, cursor: Cursor, share: Share) -> Iterator[Step]:
        total, world = int(self._first_row[-1]), share.world_size
        if cursor.offset >= total:
            raise StateError(
                "The cursor lies past the end of val.bin. Use a state from state_dict()."
            )
        for first in range(cursor.offset, total, self._settings.batch_size * world):
            stop = min(first + self._settings.batch_size * world, total)
            rows = np.arange(first, stop)
            sources = np.searchsorted(self._first_row, rows, side="right") - 1
            starts = (rows - self._first_row[sources]) * self._settings.seq_len
            targets = np.minimum(self._targets[sources] - starts, self._settings.seq_len)
            # Even shares, so that a short last step leaves as few ranks as can be without a row.
            own = slice(*(-(-len(rows) * rank // world) for rank in (share.rank, share.rank + 1)))
            real = own.stop - own.start
            own = own if real else slice(0, 1)
            arrays = self._batch(sources[own].tolist(), starts[own].tolist(), targets[own][:real])
            weight = int(targets[own][:real].sum()) * world / int(targets.sum())
            yield Step(arrays, weight, 0, stop, cursor.next_epoch() if stop == total else None)

    def _batch(self, sources: list[int], starts: list[int], targets: NDArray[Any]) -> Arrays:
        size, seq_len = self._settings.batch_size, self._settings.seq_len
        tokens = np.full((size, seq_len + 1), self._manifest.encoding.separator, np.int32)
        for row, source, start in zip(tokens, sources, starts, strict=False):
            window = self._tokens_of(source)[start : start + seq_len + 1]
            row[: len(window)] = window
        tokens[len(sources) :] = tokens[len(sources) - 1]
        mask = np.zeros((size, seq_len), np.bool_)
        mask[: len(targets)] = np.arange(seq_len) < targets[:, None]
        source_of_row = np.array(sources + sources[-1:] * (size - len(sources)), np.int32)
        return {"tokens": tokens, "mask": mask, "source": source_of_row}

    def _tokens_of(self, source: int) -> NDArray[Any]:
        if self._loaded is None or self._loaded[0] != source:
            piece = self._store.read(self._manifest.sources[source].piece)
            dtype = np.dtype(self._manifest.encoding.dtype).newbyteorder("<")
            self._loaded = source, np.frombuffer(tokens_in(piece), dtype)
        return self._loaded[1]
