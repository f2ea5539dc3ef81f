"""Calibration batches, gathered from compiled sets by an epoch's plan."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.batches.calibration_file import CalibrationFile
from shardfeed.protocol.batches.calibration_plan import EpochPlan, Rows, Window, padded
from shardfeed.protocol.batches.shuffle import Ints
from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.messages import Arrays
from shardfeed.protocol.settings import CalibrationSettings, Share

MAX_BATCH_BYTES = 1 << 30


class _Places(NamedTuple):
    """Where samples lie in their sets' files."""

    owners: Ints
    idx: NDArray[np.int32]
    token_starts: Ints
    embedding_rows: Ints
    lengths: Ints


class CalibrationReader:
    def __init__(self, settings: CalibrationSettings, files: Sequence[CalibrationFile]) -> None:
        layouts = [file.layout for file in files]
        if (names := tuple(layout.name for layout in layouts)) != settings.sets:
            raise UsageError(
                f"The snapshot is of the sets {list(names)}, not {list(settings.sets)}. "
                "Pass a batch.info.snapshot from a stream over the same sets."
            )
        if len({layout.width for layout in layouts}) > 1:
            widths = ", ".join(f"{layout.name!r} is {layout.width} wide" for layout in layouts)
            raise UsageError(
                f"Sets of different widths cannot share a stream: {widths}. "
                "Stream them apart, or lower calibration.dim to the narrowest."
            )
        self._settings = settings
        self._files = files
        self._first_sample = np.cumsum([0] + [layout.samples for layout in layouts])
        self._first_idx = np.cumsum([0] + [layout.rows for layout in layouts])
        self._prefixes = [_prefix_table(file) for file in files]

    def steps(self, cursor: Cursor, share: Share) -> Iterator[Step]:
        self._require_unchanged()
        plan = EpochPlan(
            self._settings,
            cursor.epoch,
            int(self._first_sample[-1]),
            lambda samples, is_query: self._locate(samples, is_query).lengths,
        )
        window: Window | None = None
        for rows, weight, block, offset, last in plan.deal(cursor.block, cursor.offset, share):
            if rows.window is not window:
                window = rows.window
                places = self._locate(window.samples, window.is_query)
            arrays = self._gather(rows, places)
            # Afterwards, so that no altered byte is served.
            self._require_unchanged()
            yield Step(arrays, weight, block, offset, cursor.next_epoch() if last else None)
            # Beforehand, since reading a map past the end of a cut file kills the process.
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def _locate(self, samples: Ints, is_query: NDArray[np.bool_]) -> _Places:
        owners = np.zeros(len(samples), np.int64)
        for first in self._first_sample[1:-1]:
            owners += samples >= first
        idx, starts, embedding_rows, lengths = np.empty((4, len(samples)), np.int64)
        for owner, file in enumerate(self._files):
            own = np.flatnonzero(owners == owner) if len(self._files) > 1 else slice(None)
            layout, query = file.layout, is_query[own]
            rows = file.kept[samples[own] - self._first_sample[owner]]
            longer_by = len(layout.query_prefix) - len(layout.doc_prefix)
            starts[own] = start = file.starts[rows] - (len(layout.doc_prefix) + query * longer_by)
            lengths[own] = file.starts[rows + 1] - start + 1
            idx[own] = rows + self._first_idx[owner]
            embedding_rows[own] = rows + ~query * layout.rows
        return _Places(owners, idx.astype(np.int32), starts, embedding_rows, lengths)

    def _gather(self, rows: Rows, places: _Places) -> Arrays:
        span = slice(rows.start, rows.stop)
        is_query = rows.window.is_query[span].copy()
        eos_pos = places.lengths[span] - 1
        starts, embedding_rows = places.token_starts[span], places.embedding_rows[span]
        width = padded(eos_pos.item(0) + 1, self._settings.pad_to_multiple)
        shape = len(starts), self._files[0].layout.width
        if shape[0] * shape[1] * 4 > MAX_BATCH_BYTES:
            raise UsageError(
                f"A batch of {shape[0]:,} embeddings passes the limit of "
                f"{MAX_BATCH_BYTES >> 30} GiB. Lower batch_tokens."
            )
        if len(self._files) == 1:
            tokenized = self._token_rows(0, starts, is_query, eos_pos, width)
            embedding = self._files[0].embeddings.take(embedding_rows, axis=0)
        else:
            tokenized = np.empty((shape[0], width), np.int32)
            embedding = np.empty(shape, np.float32)
            owners = places.owners[span]
            for owner in set(owners.tolist()):
                own = np.flatnonzero(owners == owner)
                tokenized[own] = self._token_rows(
                    owner, starts[own], is_query[own], eos_pos[own], width
                )
                embedding[own] = self._files[owner].embeddings.take(embedding_rows[own], axis=0)
        return {
            "tokenized": tokenized,
            "embedding": embedding,
            "eos_pos": eos_pos,
            "idx": places.idx[span].copy(),
            "is_query": is_query,
        }

    def _token_rows(
        self, owner: int, starts: Ints, is_query: NDArray[np.bool_], eos_pos: Ints, width: int
    ) -> NDArray[np.int32]:
        """Copy a window around each text, then write the prefix, eos and padding over its edges.

        The rows come longest first, so only the columns from the last row's eos on need padding.
        """
        file = self._files[owner]
        longest, first_eos = eos_pos.item(0) + 1, eos_pos.item(-1)
        shape = (len(file.tokens) - longest + 1, longest)
        windows: NDArray[np.int32] = np.ndarray(shape, "<i4", file.tokens, strides=(4, 4))
        if width == longest:
            rows = windows[starts]
        else:
            rows = np.empty((len(starts), width), np.int32)
            rows[:, :longest] = windows[starts]

        prefixes = self._prefixes[owner]
        head = prefixes.take(is_query.view(np.uint8), axis=0)[:, :width]
        np.copyto(rows[:, : head.shape[1]], head, where=head >= 0)

        if first_eos + 1 == width:
            rows[:, -1] = file.layout.eos
        else:
            past_eos = np.arange(first_eos, width) - eos_pos[:, None]
            np.copyto(rows[:, first_eos:], file.layout.pad, where=past_eos > 0)
            np.copyto(rows[:, first_eos:], file.layout.eos, where=past_eos == 0)
        return rows


def _prefix_table(file: CalibrationFile) -> NDArray[np.int32]:
    """The document prefix above the query prefix, the shorter one filled up with -1."""
    prefixes = file.layout.doc_prefix, file.layout.query_prefix
    table = np.full((2, max(map(len, prefixes))), -1, np.int32)
    for row, prefix in zip(table, prefixes, strict=True):
        row[: len(prefix)] = prefix
    return table
