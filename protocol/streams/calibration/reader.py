"""Calibration batches, gathered from compiled sets by an epoch's plan."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.messages import Arrays
from shardfeed.protocol.settings import Share
from shardfeed.protocol.streams.calibration.plan import Dealt, EpochPlan, Rows, padded
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.shapes import require_one_width
from shardfeed.protocol.streams.calibration.snapshot import CalibrationFile
from shardfeed.protocol.streams.interface import Shared, unshared
from shardfeed.protocol.streams.read_ahead import one_ahead
from shardfeed.protocol.streams.shuffle import Ints

MAX_BATCH_BYTES = 1 << 30
_QUICK_SORT_WINDOW = 65_536
_GROUP_BATCHES, _GROUP_TOKENS = 16, 1 << 17
_JOB_BATCHES = 256
"""The groups of all ranks together, so that a group spans few sort windows."""
# A sample's details: its set, its `idx`, where its row of tokens starts, and its embedding's row.
_OWNER, _IDX, _TOKENS, _EMBEDDING = range(4)


class CalibrationReader:
    def __init__(
        self,
        settings: CalibrationSettings,
        files: Sequence[CalibrationFile],
        shared: Shared = unshared,
    ) -> None:
        trailers = [file.trailer for file in files]
        if (names := tuple(trailer.name for trailer in trailers)) != settings.sets:
            raise UsageError(
                f"The snapshot is of the sets {list(names)}, not {list(settings.sets)}. "
                "Pass a batch.info.snapshot from a stream over the same sets."
            )
        require_one_width(trailers)
        self._settings = settings
        self._files, self._shared = files, shared
        self.sources: tuple[str, ...] = ()
        self.is_quick = settings.sort_window <= _QUICK_SORT_WINDOW
        self._first_sample = np.cumsum([0] + [trailer.samples for trailer in trailers])
        self._first_idx = np.cumsum([0] + [trailer.rows for trailer in trailers])
        self._prefixes = [_prefix_table(file) for file in files]

    def steps(self, cursor: Cursor, share: Share) -> Iterator[Step]:
        self._require_unchanged()
        samples = int(self._first_sample[-1])
        plan = EpochPlan(self._settings, cursor.epoch, samples, self._measure, self._shared)
        groups = self._groups(plan.deal(cursor.block, cursor.offset, share), share)
        # Copying embeddings evicts the interpreter from the CPU's cache, so the rest of the work
        # is done for several batches in one go.
        for group in one_ahead(groups, self._announce):
            batches = [self._all_but_embeddings(one.rows) for one in group]
            for arrays, (rows, weight, block, offset, last) in zip(batches, group, strict=True):
                whole = {**arrays, "embedding": self._embeddings(rows)}
                # Afterwards, so that no altered byte is served.
                self._require_unchanged()
                yield Step(
                    whole, weight, block, offset, cursor.next_epoch(cursor.ledger) if last else None
                )
                # Beforehand, since reading a map past the end of a cut file kills the process.
                self._require_unchanged()

    def _groups(self, dealt: Iterator[Dealt], share: Share) -> Iterator[list[Dealt]]:
        """The first is one batch, so that it comes soon."""
        size, by_tokens = 1, _GROUP_TOKENS // self._settings.batch_tokens
        while group := list(islice(dealt, size)):
            yield group
            size = max(1, min(_GROUP_BATCHES, by_tokens, _JOB_BATCHES // share.world_size))

    def _announce(self, group: list[Dealt]) -> None:
        def sample(rows: Rows) -> bool:
            owner, _, _, row = rows.window.details[:, rows.start].tolist()
            file: CalibrationFile = self._files[owner]
            return file.is_cold(file.embeddings, [row])

        if not any(sample(one.rows) for one in group[::2]):
            return
        for window, start, stop in (one.rows for one in group):
            details = window.details[:, start:stop]
            for owner, own in _by_owner(Rows(window, start, stop)):
                file = self._files[owner]
                file.will_read(file.tokens, details[_TOKENS, own], window.lengths.item(start))
                file.will_read(file.embeddings, details[_EMBEDDING, own], 1)

    def _require_unchanged(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def _measure(self, samples: Ints, is_query: NDArray[np.bool_]) -> tuple[Ints, Ints]:
        """The samples' lengths and details."""
        details = np.zeros((4, len(samples)), np.int64)
        lengths, owners = np.empty(len(samples), np.int64), details[_OWNER]
        for first in self._first_sample[1:-1]:
            owners += samples >= first
        for owner, file in enumerate(self._files):
            own = np.flatnonzero(owners == owner) if len(self._files) > 1 else slice(None)
            trailer = file.trailer
            roles = is_query[own].view(np.uint8)  # 0 for a document, and 1 for a query
            rows = samples[own] - self._first_sample[owner]
            if trailer.samples < trailer.rows:
                rows = file.take(file.kept, rows)
            prefix_lengths = np.array([len(trailer.doc_prefix), len(trailer.query_prefix)])
            start = file.take(file.starts, rows) - prefix_lengths.take(roles)
            lengths[own] = file.starts[1:].take(rows) - start + 1
            details[_IDX, own] = rows + self._first_idx[owner]
            details[_TOKENS, own] = start
            first_embeddings = np.array([trailer.rows, 0])
            details[_EMBEDDING, own] = rows + first_embeddings.take(roles)
        return lengths, details

    def _all_but_embeddings(self, rows: Rows) -> Arrays:
        window, start, stop = rows
        is_query = window.is_query[start:stop].copy()
        eos_pos = window.lengths[start:stop] - 1
        starts = window.details[_TOKENS, start:stop]
        width = padded(eos_pos.item(0) + 1, self._settings.pad_to_multiple)
        if len(self._files) == 1:
            tokenized = self._token_rows(0, starts, is_query, eos_pos, width)
        else:
            tokenized = np.empty((stop - start, width), np.int32)
            for owner, own in _by_owner(rows):
                tokenized[own] = self._token_rows(
                    owner, starts[own], is_query[own], eos_pos[own], width
                )
        idx = window.details[_IDX, start:stop].astype(np.int32)
        return {"tokenized": tokenized, "eos_pos": eos_pos, "idx": idx, "is_query": is_query}

    def _embeddings(self, rows: Rows) -> NDArray[np.float32]:
        wanted = rows.window.details[_EMBEDDING, rows.start : rows.stop]
        shape = len(wanted), self._files[0].trailer.width
        if shape[0] * shape[1] * 4 > MAX_BATCH_BYTES:
            raise UsageError(
                f"A batch of {shape[0]:,} embeddings passes the limit of "
                f"{MAX_BATCH_BYTES >> 30} GiB. Lower batch_tokens."
            )
        if len(self._files) == 1:
            return self._files[0].embeddings.take(wanted, axis=0)
        embeddings = np.empty(shape, np.float32)
        for owner, own in _by_owner(rows):
            embeddings[own] = self._files[owner].embeddings.take(wanted[own], axis=0)
        return embeddings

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
        if len(file.trailer.query_prefix) == len(file.trailer.doc_prefix):
            rows[:, : head.shape[1]] = head
        else:
            np.copyto(rows[:, : head.shape[1]], head, where=head >= 0)

        if first_eos + 1 == width:
            rows[:, -1] = file.trailer.eos
        else:
            is_past_eos = np.arange(first_eos, width) > eos_pos[:, None]
            np.copyto(rows[:, first_eos:], file.trailer.pad, where=is_past_eos)
            rows[np.arange(len(rows)), eos_pos] = file.trailer.eos
        return rows


def _by_owner(rows: Rows) -> Iterator[tuple[int, NDArray[np.intp]]]:
    owners = rows.window.details[_OWNER, rows.start : rows.stop]
    return ((owner, np.flatnonzero(owners == owner)) for owner in set(owners.tolist()))


def _prefix_table(file: CalibrationFile) -> NDArray[np.int32]:
    """The document prefix above the query prefix, the shorter one filled up with -1."""
    prefixes = file.trailer.doc_prefix, file.trailer.query_prefix
    table = np.full((2, max(map(len, prefixes))), -1, np.int32)
    for row, prefix in zip(table, prefixes, strict=True):
        row[: len(prefix)] = prefix
    return table
