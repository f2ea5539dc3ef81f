"""The samples that a stream draws on: those of its sets that are in its split, numbered in a row."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.calibration.holdout import has_samples, rows_in_split
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.shapes import as_streamed, require_servable
from shardfeed.protocol.streams.calibration.snapshot import CalibrationFile
from shardfeed.protocol.streams.shuffle import Ints

MAX_EPOCH_SAMPLES = 1 << 32
# A sample's details: its set, its `idx`, where its row of tokens starts, and its embedding's row.
OWNER, IDX, TOKENS, EMBEDDING = range(4)


class Samples:
    def __init__(self, settings: CalibrationSettings, files: Sequence[CalibrationFile]) -> None:
        require_samples(settings, files)
        self.settings, self.files = settings, files
        self.trailers = [as_streamed(file.trailer, settings) for file in files]
        self._rows = [rows_in_split(f, settings) if settings.holdout else f.kept for f in files]
        self.sizes = list(map(len, self._rows))
        self._first_sample = np.cumsum([0, *self.sizes])
        self._first_idx = np.cumsum([0] + [trailer.rows for trailer in self.trailers])

    def measure(self, samples: Ints, is_query: NDArray[np.bool_]) -> tuple[Ints, Ints]:
        """The samples' lengths and details."""
        details = np.zeros((4, len(samples)), np.int64)
        lengths, owners = np.empty(len(samples), np.int64), details[OWNER]
        for first in self._first_sample[1:-1]:
            owners += samples >= first
        for owner, (file, trailer) in enumerate(zip(self.files, self.trailers, strict=True)):
            own = np.flatnonzero(owners == owner) if len(self.files) > 1 else slice(None)
            roles = is_query[own].view(np.uint8)  # 0 for a document, and 1 for a query
            rows = samples[own] - self._first_sample[owner]
            if self.settings.holdout:
                rows = self._rows[owner].take(rows)
            elif trailer.samples < trailer.rows:
                rows = file.take(file.kept, rows)
            prefix_lengths = np.array([len(trailer.doc_prefix), len(trailer.query_prefix)])
            start = file.take(file.starts, rows) - prefix_lengths.take(roles)
            lengths[own] = file.starts[1:].take(rows) - start + 1
            details[IDX, own] = rows + self._first_idx[owner]
            details[TOKENS, own] = start
            first_embeddings = np.array([trailer.rows, 0])
            details[EMBEDDING, own] = rows + first_embeddings.take(roles)
        if self.settings.max_length:
            np.minimum(lengths, self.settings.max_length, out=lengths)
        return lengths, details

    def origins(self, details: Ints) -> list[tuple[str, int]]:
        rows = details[IDX] - self._first_idx[details[OWNER]]
        names = map(self.settings.sets.__getitem__, details[OWNER].tolist())
        return list(zip(names, rows.tolist(), strict=True))


def require_samples(settings: CalibrationSettings, files: Sequence[CalibrationFile]) -> None:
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
    empty = [file.trailer.name for file in read if not has_samples(file, settings)]
    if empty and (settings.weights or len(empty) == len(read)):
        raise UsageError(
            f'With holdout={settings.holdout}, split="{settings.split}" has no sample of the set '
            f"{empty[0]!r}. Change the share, or leave that set out."
        )
