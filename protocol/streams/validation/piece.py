"""A piece: some documents as val.bin holds them, then where each ends, then how many there are."""

import numpy as np


def pack_piece(tokens: bytes, ends: list[int]) -> bytes:
    return tokens + np.array([*ends, len(ends)], "<u8").tobytes()


def tokens_in(piece: bytes) -> bytes:
    return piece[: -8 * (1 + int.from_bytes(piece[-8:], "little"))]


def join_pieces(parts: list[tuple[bytes, int]], width: int) -> bytes:
    """One piece from the first few documents of each of several."""
    tokens, ends = [], [0]
    for piece, documents in parts:
        own_ends = np.frombuffer(piece, "<u8", documents, len(tokens_in(piece))).tolist()
        tokens.append(piece[: own_ends[-1] * width])
        first = ends[-1]
        ends += [first + end for end in own_ends]
    return pack_piece(b"".join(tokens), ends[1:])
