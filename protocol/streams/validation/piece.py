"""A piece: some documents of val.bin, as the store holds them.

A piece has the documents' tokens as val.bin has them, then the end of each document, and last the number
of documents. Those numbers are little-endian uint64. A piece with a loss mask has format 2, which the top
byte of its last number says. Its tokens are then followed by one bit for each of them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardfeed.protocol.streams.documents import Flags
from shardfeed.protocol.streams.shuffle import Ints

_MASKED_FORMAT, _FORMAT_SHIFT = 2, 56


class Piece(NamedTuple):
    tokens: bytes
    ends: Ints
    mask: Flags | None = None
    """Which tokens are trained on, or None if all are."""

    @classmethod
    def parse(cls, data: bytes) -> "Piece":
        format_, documents = divmod(int.from_bytes(data[-8:], "little"), 1 << _FORMAT_SHIFT)
        stop = len(data) - 8 * (1 + documents)
        ends = np.frombuffer(data[stop:-8], "<i8")
        if format_ != _MASKED_FORMAT:
            return cls(data[:stop], ends)
        start = stop - (ends.item(-1) + 7) // 8
        bits = np.unpackbits(np.frombuffer(data[start:stop], np.uint8), count=ends.item(-1))
        return cls(data[:start], ends, bits.view(bool))

    def dump(self) -> bytes:
        bits, last = b"", len(self.ends)
        if self.mask is not None and not self.mask.all():
            bits, last = np.packbits(self.mask).tobytes(), last | _MASKED_FORMAT << _FORMAT_SHIFT
        return self.tokens + bits + np.append(self.ends, last).astype("<i8").tobytes()

    @property
    def bounds(self) -> Ints:
        """The start and the stop of each document, with its separator."""
        return np.stack([np.append(0, self.ends[:-1]), self.ends], axis=1)


def joined(parts: Iterable[tuple[Piece, int]], width: int) -> Piece:
    """Return one piece made of the first documents of several. Each part gives a piece and a count."""
    tokens, ends, masks, first = [], [], [], 0
    for piece, documents in parts:
        length = piece.ends.item(documents - 1)
        tokens.append(piece.tokens[: length * width])
        ends.append(first + piece.ends[:documents])
        masks.append(np.ones(length, bool) if piece.mask is None else piece.mask[:length])
        first += length
    return Piece(b"".join(tokens), np.concatenate(ends), np.concatenate(masks))
