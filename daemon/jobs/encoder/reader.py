"""Encoding and decoding with the encoder file alone, as clients/c does.

The daemon cannot count on a C compiler, so this is what checks a file before it is published.
"""

import heapq
from collections.abc import Iterable, Iterator
from itertools import pairwise

from shardfeed.daemon.jobs.encoder import layout
from shardfeed.daemon.jobs.encoder.hashing import hash_of_word, mix, slot_of
from shardfeed.daemon.jobs.encoder.layout import BITS, MASK, NO_ID, EncoderFile
from shardfeed.daemon.jobs.encoder.reader_steps import Piece, run_step


class Reader:
    def __init__(self, data: bytes) -> None:
        """Raises ValueError."""
        self.file = EncoderFile.unpack(data)
        self._model = self.file.model

    def encode(self, text: str, *, plain_text: bool = False) -> list[int]:
        pieces: list[Piece] = [text.encode()] if text else []
        for step in self.file.steps:
            pieces = run_step(step, pieces, plain_text)
        return [
            id_
            for piece in pieces
            for id_ in ([piece] if isinstance(piece, int) else self._encode_piece(piece))
        ]

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> bytes:
        """Raises LookupError for an id with no token."""
        file, parts = self.file, []
        tokens = file.first_tokens if len(file.first_tokens) else file.tokens
        for id_ in ids:
            if not 0 <= id_ < len(tokens) - 1 or tokens.item(id_) & layout.TOKEN_IS_MISSING:
                raise LookupError(f"id {id_} has no token")
            start, stop = tokens.item(id_), tokens.item(id_ + 1)
            if not (skip_special and start & layout.TOKEN_IS_SPECIAL):
                parts.append(file.strings[start & layout.TOKEN_OFFSET : stop & layout.TOKEN_OFFSET])
                tokens = file.tokens
        text = b"".join(parts)
        return text[: file.strip].lstrip(b" ") + text[file.strip :]

    def merge_of(self, left: int, right: int) -> tuple[int, int] | None:
        """Its rank, and the id that it makes."""
        pair = left << BITS | right
        rank, found = divmod(slot_of(self._model.merges, mix(pair)), 1 << 2 * BITS)
        return (rank, self._model.merged.item(rank)) if found == pair else None

    def _encode_piece(self, piece: bytes) -> Iterator[int]:
        if (id_ := self._word(piece, is_whole=True)) != NO_ID:
            yield id_
            return
        joins = self._model.joins
        pairs = (first + 256 * second for first, second in pairwise(piece))
        cuts = [at for at, pair in enumerate(pairs, 1) if not joins[pair // 8] >> pair % 8 & 1]
        for start, stop in pairwise([0, *cuts, len(piece)]):
            id_ = self._word(fragment := piece[start:stop], is_whole=False)
            yield from [id_] if id_ != NO_ID else self._merged(self._first_ids(fragment))

    def _word(self, text: bytes, is_whole: bool) -> int:
        if len(text) > layout.LONGEST_WORD:
            return NO_ID
        slot = slot_of(self._model.words, hash_of_word(text))
        start, length = slot & 0xFFFF_FFFF, slot >> layout.LENGTH_SHIFT
        is_allowed = is_whole or not slot & layout.WHOLE_ONLY
        is_same = self.file.strings[start : start + length] == text
        return slot >> 32 & MASK if is_allowed and is_same else NO_ID

    def _first_ids(self, fragment: bytes) -> list[int]:
        model, ids = self._model, []
        owed: list[int] = []
        for char in fragment.decode("latin-1" if model.byte_level else "utf-8"):
            spelt = char.encode("latin-1" if model.byte_level else "utf-8")
            byte_ids = [model.byte_ids.item(byte) for byte in spelt]
            id_ = byte_ids[0] if model.byte_level else self._word(spelt, is_whole=False)
            if id_ != NO_ID:
                ids += [*owed, id_]
                owed = []
            elif NO_ID not in byte_ids:
                ids += byte_ids
            elif model.unknown != NO_ID:
                ids += [] if model.fuses_unknown else owed
                owed = [model.unknown]
        return ids + owed

    def _merged(self, ids: list[int]) -> list[int]:
        """A symbol that was merged into the one before it becomes NO_ID."""
        end = len(ids)
        before, after = [*range(-1, end)], [*range(1, end + 1)]
        queue: list[tuple[int, int, int, int, int]] = []

        def offer(left: int) -> None:
            if left < 0 or (right := after[left]) == end:
                return
            if merge := self.merge_of(ids[left], ids[right]):
                heapq.heappush(queue, (merge[0], left, ids[left], ids[right], merge[1]))

        for left in range(end):
            offer(left)
        while queue:
            _, left, left_id, right_id, merged = heapq.heappop(queue)
            right = after[left]
            if ids[left] == left_id and right < end and ids[right] == right_id:
                ids[left], ids[right], after[left] = merged, NO_ID, after[right]
                before[after[left]] = left
                offer(before[left])
                offer(left)
        return [id_ for id_ in ids if id_ != NO_ID]
