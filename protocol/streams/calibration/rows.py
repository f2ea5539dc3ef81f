"""A calibration batch's arrays, gathered from the compiled sets."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.calibration.layouts import Trailer
from shardfeed.protocol.streams.calibration.plan import Rows, padded
from shardfeed.protocol.streams.calibration.samples import EMBEDDING, IDX, OWNER, TOKENS, Samples
from shardfeed.protocol.streams.cursor import Arrays
from shardfeed.protocol.streams.shuffle import Ints

T = TypeVar("T", bound=np.generic)
MAX_BATCH_BYTES = 1 << 30


class Gatherer:
    """Copies a batch's rows out of the mapped files, and adds the prefix, `eos` and padding."""

    def __init__(self, samples: Samples) -> None:
        self._settings = samples.settings
        self._files, self._trailers = samples.files, samples.trailers
        self._prefixes = list(map(_by_length, self._trailers))

    def touch(self, rows: Rows) -> None:
        owner, _, _, embedding = rows.window.details[:, rows.start].tolist()
        self._files[owner].files.touch(4 * embedding)

    def will_read(self, rows: Rows) -> None:
        window, start, stop = rows
        details = window.details[:, start:stop]
        for owner, own in _by_owner(rows):
            files = self._files[owner].files
            files.will_read(4 * details[TOKENS, own], 4 * window.lengths.item(start))
            files.will_read(4 * details[EMBEDDING, own], 4 * self._trailers[owner].width)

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
        stored, width = self._files[owner], self._trailers[owner].width
        rows = _runs(stored.floats, wanted, width)
        if width == stored.trailer.width:
            return rows
        # einsum and BLAS are avoided, because their sums depend on the CPU.
        lengths = np.sqrt(np.add.reduce(np.square(rows), axis=1, keepdims=True))
        lengths[lengths == 0] = 1  # zeros stay zeros, and do not become NaN
        rows *= np.reciprocal(lengths)
        return rows

    def _token_rows(
        self, owner: int, starts: Ints, is_query: NDArray[np.bool_], eos_pos: Ints, width: int
    ) -> NDArray[np.int32]:
        """Copy a window around each text, then write the prefix, eos and padding over its edges."""
        trailer, longest = self._trailers[owner], eos_pos.item(0) + 1
        rows = _runs(self._files[owner].tokens, starts, longest)
        if width > longest:
            rows, windows = np.empty((len(starts), width), np.int32), rows
            rows[:, :longest] = windows

        shorter, longer, is_query_longer = self._prefixes[owner]
        rows[:, : len(shorter)] = shorter
        rows[is_query if is_query_longer else ~is_query, : len(longer)] = longer[:width]

        # The rows come longest first, and few lengths share a batch.
        ascending, stop = eos_pos[::-1].tolist(), 0
        backwards = rows[::-1]
        while stop < len(ascending):
            start, eos = stop, ascending[stop]
            stop = bisect_right(ascending, eos)
            if trailer.eos is not None:
                backwards[start:stop, eos] = trailer.eos
            if eos + 1 < width:
                backwards[start:stop, eos + 1 :] = trailer.pad
        return rows


def _runs(array: NDArray[T], starts: Ints, length: int) -> NDArray[T]:
    """Return a row of `length` items from each of these starts on.

    numpy copies fastest when it sees each run as a single item.
    """
    # The CPU waits for all these first items at once, where the copies would wait for each in turn.
    array.take(starts)
    size, stride = length * array.itemsize, array.strides[0]
    count = (array.nbytes - size) // stride + 1
    runs: NDArray[np.void] = np.ndarray(count, f"V{size}", array, strides=(stride,))
    return runs[starts].view(array.dtype).reshape(len(starts), length)


def _by_owner(rows: Rows) -> Iterator[tuple[int, NDArray[np.intp]]]:
    owners = rows.window.details[OWNER, rows.start : rows.stop]
    return ((owner, np.flatnonzero(owners == owner)) for owner in set(owners.tolist()))


def _by_length(trailer: Trailer) -> tuple[NDArray[np.int32], NDArray[np.int32], bool]:
    """Return the shorter prefix, the longer one, and whether the longer one is the queries'."""
    doc, query = (
        np.array(one or (), np.int32) for one in (trailer.doc_prefix, trailer.query_prefix)
    )
    return (doc, query, True) if len(query) >= len(doc) else (query, doc, False)
