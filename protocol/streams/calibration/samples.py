"""The samples that a stream draws on: the rows of its sets that are in its split.

Whether a row is held out depends on its text alone. So copies fall on the same side, no seed and no
growth of the set moves a row across, and a larger `holdout` contains a smaller one.
"""

import zlib
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.calibration.layouts import has_queries
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.shapes import as_streamed, require_servable
from shardfeed.protocol.streams.calibration.stored_set import StoredSet
from shardfeed.protocol.streams.shuffle import Ints, coin_flips

MAX_EPOCH_SAMPLES = 1 << 32
# A sample's details are four numbers: its set, its `idx`, and where its tokens and its embedding start.
OWNER, IDX, TOKENS, EMBEDDING = range(4)
_ROWS_AT_ONCE = 4096
_MEASURED_AT_ONCE = 1 << 14
"""A sort window is measured in pieces, which keeps the temporary arrays small."""
_SPLIT_KEY = 0x686F6C646F7574
_splits: WeakKeyDictionary[StoredSet, dict[tuple[float, str], Ints]] = WeakKeyDictionary()


class Samples:
    """A stream's samples, numbered from 0 through all of its sets in turn."""

    def __init__(self, settings: CalibrationSettings, files: Sequence[StoredSet]) -> None:
        require_samples(settings, files)
        self.settings, self.files = settings, files
        self.trailers = [as_streamed(file.trailer, settings) for file in files]
        self._rows = [_rows_in_split(one, settings) for one in files if settings.holdout]
        self.sizes = list(map(len, self._rows)) or [trailer.samples for trailer in self.trailers]
        self._first_sample = np.cumsum([0, *self.sizes])
        self._first_idx = np.cumsum([0] + [trailer.rows for trailer in self.trailers])

    def measure(self, samples: Ints, is_query: NDArray[np.bool_]) -> tuple[Ints, Ints]:
        """Return the samples' lengths in these roles, and a column of details for each sample.

        The samples of a set that has no queries are documents, so `is_query` is cleared for those.
        """
        details, lengths = np.zeros((4, len(samples)), np.int64), np.empty(len(samples), np.int64)
        for first in range(0, len(samples), _MEASURED_AT_ONCE):
            some = slice(first, first + _MEASURED_AT_ONCE)
            self._measure_into(lengths[some], details[:, some], samples[some], is_query[some])
        if self.settings.max_length:
            np.minimum(lengths, self.settings.max_length, out=lengths)
        return lengths, details

    def _measure_into(
        self, lengths: Ints, details: Ints, samples: Ints, is_query: NDArray[np.bool_]
    ) -> None:
        owners = details[OWNER]
        for first in self._first_sample[1:-1]:
            owners += samples >= first
        for owner, (file, trailer) in enumerate(zip(self.files, self.trailers, strict=True)):
            own = np.flatnonzero(owners == owner) if len(self.files) > 1 else slice(None)
            if not has_queries(trailer):
                is_query[own] = False
            numbers = samples[own] - self._first_sample[owner]
            rows = self._rows[owner].take(numbers) if self._rows else file.rows_of(numbers)
            details[IDX, own] = rows + self._first_idx[owner]
            details[TOKENS, own], lengths[own], details[EMBEDDING, own] = file.locate(
                rows, is_query[own].view(np.uint8), trailer
            )

    def origins(self, details: Ints) -> list[tuple[str, int]]:
        rows = details[IDX] - self._first_idx[details[OWNER]]
        names = map(self.settings.sets.__getitem__, details[OWNER].tolist())
        return list(zip(names, rows.tolist(), strict=True))


def require_samples(settings: CalibrationSettings, files: Sequence[StoredSet]) -> None:
    """Raise unless these sets can give the stream an epoch."""
    require_servable([as_streamed(file.trailer, settings) for file in files], settings)
    weights = settings.weights or [1] * len(files)
    for file, weight in zip(files, settings.weights or (), strict=False):
        if weight and file.trailer.samples * sum(weights) / weight > MAX_EPOCH_SAMPLES:
            raise UsageError(
                f"At a weight of {weight:g}, reading the set {file.trailer.name!r} through takes an "
                f"epoch past the limit of {MAX_EPOCH_SAMPLES:,} samples. Raise it, or make it 0."
            )
    read = [file for file, weight in zip(files, weights, strict=True) if weight]
    empty = [file.trailer.name for file in read if not _has_samples(file, settings)]
    if empty and (settings.weights or len(empty) == len(read)):
        raise UsageError(
            f'With holdout={settings.holdout}, split="{settings.split}" has no sample of the set '
            f"{empty[0]!r}. Change the share, or leave that set out."
        )


def _rows_in_split(file: StoredSet, settings: CalibrationSettings) -> Ints:
    """Return the rows in the stream's split. This reads all of the set's tokens, so it is cached."""
    known, key = _splits.setdefault(file, {}), (settings.holdout, settings.split)
    if key not in known:
        known[key] = np.concatenate(list(_in_split(file, settings)))
    return known[key]


def _has_samples(file: StoredSet, settings: CalibrationSettings) -> bool:
    return not settings.holdout or any(map(len, _in_split(file, settings)))


def _in_split(file: StoredSet, settings: CalibrationSettings) -> Iterator[Ints]:
    tokens = file.tokens.data
    for rows, starts, stops in file.texts(_ROWS_AT_ONCE):
        bounds = zip(starts.tolist(), stops.tolist(), strict=True)
        sums = np.array([zlib.crc32(tokens[start:stop]) for start, stop in bounds], np.int64)
        is_held_out = coin_flips(sums, _SPLIT_KEY, chance=settings.holdout)
        yield rows[is_held_out == settings.is_validation]
