"""A calibration batch's arrays, gathered from the compiled sets."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.messages import Arrays
from shardfeed.protocol.streams.calibration.plan import Rows, padded
from shardfeed.protocol.streams.calibration.samples import EMBEDDING, IDX, OWNER, TOKENS, Samples
from shardfeed.protocol.streams.calibration.snapshot import CalibrationFile, Trailer
from shardfeed.protocol.streams.shuffle import Ints

MAX_BATCH_BYTES = 1 << 30


class Gatherer:
    def __init__(self, samples: Samples) -> None:
        self._settings = samples.settings
        self._files, self._trailers = samples.files, samples.trailers
        self._prefixes = list(map(_prefix_table, self._trailers))

    def is_cold(self, rows: Rows) -> bool:
        owner, _, _, row = rows.window.details[:, rows.start].tolist()
        file: CalibrationFile = self._files[owner]
        return file.is_cold(file.embeddings, [row])

    def will_read(self, rows: Rows) -> None:
        window, start, stop = rows
        details = window.details[:, start:stop]
        for owner, own in _by_owner(rows):
            file = self._files[owner]
            file.will_read(file.tokens, details[TOKENS, own], window.lengths.item(start))
            file.will_read(file.embeddings, details[EMBEDDING, own], 1)

    def all_but_embeddings(self, rows: Rows) -> Arrays:
        window, start, stop = rows
        is_query = window.is_query[start:stop].copy()
        eos_pos = window.lengths[start:stop] - 1
        starts = window.details[TOKENS, start:stop]
        width = padded(eos_pos.item(0) + 1, self._settings.pad_to_multiple)
        if len(self._files) == 1:
            tokenized = self._token_rows(0, starts, is_query, eos_pos, width)
        else:
            tokenized = np.empty((stop - start, width), np.int32)
            for owner, own in _by_owner(rows):
                tokenized[own] = self._token_rows(
                    owner, starts[own], is_query[own], eos_pos[own], width
                )
        idx = window.details[IDX, start:stop].astype(np.int32)
        arrays: Arrays = {
            "tokenized": tokenized,
            "eos_pos": eos_pos,
            "idx": idx,
            "is_query": is_query,
        }
        if self._settings.weights:
            arrays["source"] = window.details[OWNER, start:stop].astype(np.int32)
        return arrays

    def embeddings(self, rows: Rows) -> NDArray[np.float32]:
        wanted = rows.window.details[EMBEDDING, rows.start : rows.stop]
        shape = len(wanted), self._trailers[0].width
        if shape[0] * shape[1] * 4 > MAX_BATCH_BYTES:
            raise UsageError(
                f"A batch of {shape[0]:,} embeddings passes the limit of "
                f"{MAX_BATCH_BYTES >> 30} GiB. Lower batch_tokens."
            )
        if len(self._files) == 1:
            return self._embedding_rows(0, wanted)
        embeddings = np.empty(shape, np.float32)
        for owner, own in _by_owner(rows):
            embeddings[own] = self._embedding_rows(owner, wanted[own])
        return embeddings

    def _embedding_rows(self, owner: int, wanted: Ints) -> NDArray[np.float32]:
        stored, width = self._files[owner].embeddings, self._trailers[owner].width
        if width == stored.shape[1]:
            return stored.take(wanted, axis=0)
        rows: NDArray[np.float32] = stored[wanted, :width]
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        lengths[lengths == 0] = 1  # zeros stay zeros, and do not become NaN
        rows /= lengths
        return rows

    def _token_rows(
        self, owner: int, starts: Ints, is_query: NDArray[np.bool_], eos_pos: Ints, width: int
    ) -> NDArray[np.int32]:
        """Copy a window around each text, then write the prefix, eos and padding over its edges.

        The rows come longest first, so only the columns from the last row's eos on need padding.
        """
        trailer, longest, first_eos = self._trailers[owner], eos_pos.item(0) + 1, eos_pos.item(-1)
        rows = self._windows(owner, starts, longest)
        if width > longest:
            rows, windows = np.empty((len(starts), width), np.int32), rows
            rows[:, :longest] = windows

        prefixes = self._prefixes[owner]
        head = prefixes.take(is_query.view(np.uint8), axis=0)[:, :width]
        if len(trailer.query_prefix) == len(trailer.doc_prefix):
            rows[:, : head.shape[1]] = head
        else:
            np.copyto(rows[:, : head.shape[1]], head, where=head >= 0)

        if first_eos + 1 == width:
            rows[:, -1] = trailer.eos
        else:
            is_past_eos = np.arange(first_eos, width) > eos_pos[:, None]
            np.copyto(rows[:, first_eos:], trailer.pad, where=is_past_eos)
            rows[np.arange(len(rows)), eos_pos] = trailer.eos
        return rows

    def _windows(self, owner: int, starts: Ints, length: int) -> NDArray[np.int32]:
        file = self._files[owner]
        last = len(file.tokens) - length
        # The file's margins are only as wide as the prefixes that it was built with.
        has_own_prefix = self._settings.query_prefix or self._settings.doc_prefix
        if has_own_prefix and not 0 <= starts.min() <= starts.max() <= last:
            return file.tokens.take(starts[:, None] + np.arange(length), mode="clip")
        windows: NDArray[np.int32] = np.ndarray(
            (last + 1, length), "<i4", file.tokens, strides=(4, 4)
        )
        return windows[starts]


def _by_owner(rows: Rows) -> Iterator[tuple[int, NDArray[np.intp]]]:
    owners = rows.window.details[OWNER, rows.start : rows.stop]
    return ((owner, np.flatnonzero(owners == owner)) for owner in set(owners.tolist()))


def _prefix_table(trailer: Trailer) -> NDArray[np.int32]:
    """The document prefix above the query prefix, the shorter one filled up with -1."""
    prefixes = trailer.doc_prefix, trailer.query_prefix
    table = np.full((2, max(map(len, prefixes))), -1, np.int32)
    for row, prefix in zip(table, prefixes, strict=True):
        row[: len(prefix)] = prefix
    return table
