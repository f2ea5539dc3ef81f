"""The rows that one source of val.bin gives: windows, or packed rows. There is no I/O here."""

from abc import ABC, abstractmethod

import numpy as np

from shardfeed.protocol.streams.cursor import Arrays
from shardfeed.protocol.streams.documents import position_ids
from shardfeed.protocol.streams.packing import packed_rows
from shardfeed.protocol.streams.runs import Runs, mask_edges, ranges
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.validation.format import Encoding
from shardfeed.protocol.streams.validation.piece import Piece
from shardfeed.protocol.streams.validation.settings import ValidationSettings


class SourceRows(ABC):
    starts: Ints
    """The offset of each row's first token in the source."""
    targets: Ints
    """The number of targets that count in each row."""

    def __init__(self, settings: ValidationSettings, encoding: Encoding, piece: Piece) -> None:
        self._settings, self._separator, self._piece = settings, encoding.separator, piece
        self._tokens = encoding.read(piece.tokens)
        self.nbytes = len(piece.tokens)

    @abstractmethod
    def arrays(self, rows: Ints) -> Arrays:
        """Return the `tokens` and the `mask` of these rows, and any `position_ids`."""


def rows_of(settings: ValidationSettings, encoding: Encoding, piece: Piece) -> SourceRows:
    return (_PackedRows if settings.pack else _Windows)(settings, encoding, piece)


def count_windows(tokens: Ints, seq_len: int) -> Ints:
    """Return the windows that sources of these sizes give. A source's last window is padded."""
    return -(-(tokens - 1) // seq_len)


class _Windows(SourceRows):
    def __init__(self, settings: ValidationSettings, encoding: Encoding, piece: Piece) -> None:
        super().__init__(settings, encoding, piece)
        self.starts = np.arange(0, len(self._tokens) - 1, settings.seq_len)
        if piece.mask is None:
            self.targets = np.diff(self.starts, append=len(self._tokens) - 1)
        else:
            self.targets = np.add.reduceat(piece.mask[1:], self.starts, dtype=np.int64)

    def arrays(self, rows: Ints) -> Arrays:
        seq_len, (_, ends, mask) = self._settings.seq_len, self._piece
        offsets = self.starts[rows, None] + np.arange(seq_len + 1)
        is_real = offsets < len(self._tokens)
        # A source ends in a separator, so to repeat its last token is to pad with that.
        arrays = {"tokens": self._tokens.take(offsets, mode="clip"), "mask": is_real[:, 1:]}
        if mask is not None:
            arrays["mask"] = is_real[:, 1:] & mask.take(offsets[:, 1:], mode="clip")
        if self._settings.documents:
            inputs = offsets[:, :-1]
            begins = ends.take(np.searchsorted(ends, inputs), mode="clip") <= inputs
            arrays["position_ids"] = position_ids(begins)
        return arrays


class _PackedRows(SourceRows):
    def __init__(self, settings: ValidationSettings, encoding: Encoding, piece: Piece) -> None:
        super().__init__(settings, encoding, piece)
        runs = Runs.joined(packed_rows([piece.bounds], settings.seq_len))
        self._runs = runs if piece.mask is None else runs.masked(mask_edges(piece.mask))
        self.starts = runs.starts[np.cumsum(runs.counts) - runs.counts]
        self.targets = self._runs.targets()

    def arrays(self, rows: Ints) -> Arrays:
        runs, seq_len = self._runs.take(rows), self._settings.seq_len
        tokens = np.full((len(rows), seq_len + 1), self._separator, np.int32)
        places = ranges(runs.places(seq_len + 1), runs.lengths)
        tokens.reshape(-1)[places] = self._tokens[ranges(runs.starts, runs.lengths)]
        positions, mask = runs.positions_and_mask(seq_len)
        return {"tokens": tokens, "mask": mask, "position_ids": positions}
