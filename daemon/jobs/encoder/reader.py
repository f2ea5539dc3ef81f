"""The Python reader, which encodes and decodes with the encoder file alone, as clients/c does.

The daemon cannot count on a C compiler, so this reader checks each file before it is published. It
follows "Decoding" and "Encoding" in docs/4-reference/encoder-file.md.
"""

import heapq
from collections.abc import Iterable, Iterator
from itertools import count, groupby, pairwise, takewhile

import numpy as np

from shardfeed.daemon.jobs.encoder import layout
from shardfeed.daemon.jobs.encoder.hash_tables import hash_of_word, mix, slot_of
from shardfeed.daemon.jobs.encoder.layout import (
    BITS,
    DEAD,
    MASK,
    MATCHED,
    NO_ID,
    U64,
    Added,
    AddedFlag,
    Classes,
    EncoderFile,
    EncoderStep,
    Normalize,
    Pattern,
    Prepend,
    Replace,
    Split,
    When,
    triple,
)

TextOrId = bytes | int
"""What passes from step to step: a piece that has yet to be encoded, or an added token's id."""


class EncoderReader:
    def __init__(self, data: bytes) -> None:
        """Raises ValueError unless `data` is an encoder file."""
        self.file = EncoderFile.unpack(data)
        self._model = self.file.model

    def encode(self, text: str, *, plain_text: bool = False) -> list[int]:
        """Return the text's ids. With `plain_text`, special tokens in the text are not looked for."""
        pieces: list[TextOrId] = [text.encode()] if text else []
        for step in self.file.steps:
            pieces = _run_step(step, pieces, plain_text)
        return [
            id_
            for piece in pieces
            for id_ in ([piece] if isinstance(piece, int) else self._encode_piece(piece))
        ]

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> bytes:
        """Return the bytes of the ids' text. Raises LookupError for an id with no token."""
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
        """Return the rank of the pair's merge and the id that it makes, or None if there is no merge."""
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
        """Return the id of a text that is a word, or NO_ID. `is_whole` says that it is a whole piece."""
        if len(text) > layout.LONGEST_WORD:
            return NO_ID
        slot = slot_of(self._model.words, hash_of_word(text))
        start, length = slot & 0xFFFF_FFFF, slot >> layout.LENGTH_SHIFT
        is_allowed = is_whole or not slot & layout.WHOLE_ONLY
        is_same = self.file.strings[start : start + length] == text
        return slot >> 32 & MASK if is_allowed and is_same else NO_ID

    def _first_ids(self, fragment: bytes) -> list[int]:
        """Return the ids of the fragment's characters, before any merge."""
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
        """Apply the merges in the order of their ranks. A merge's right id is blanked with NO_ID."""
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


def _run_step(step: EncoderStep, pieces: list[TextOrId], plain_text: bool) -> list[TextOrId]:
    made: list[TextOrId] = []
    for number, piece in enumerate(pieces):
        if isinstance(piece, int):
            made.append(piece)
        else:
            made += [one for one in _pieces(step, piece, number == 0, plain_text) if one != b""]
    return made


def _pieces(
    step: EncoderStep, text: bytes, is_at_start: bool, plain_text: bool
) -> Iterator[TextOrId]:
    """Yield the pieces that a step makes of one piece. Some may be empty."""
    match step:
        case Added():
            yield from _find_added(step, text, plain_text)
        case Normalize():
            yield _normalize(step, text)
        case Prepend(when, prefix):
            is_due = not text.startswith(prefix) and (when == When.IF_LACKING or is_at_start)
            yield prefix + text if when == When.ALWAYS or is_due else text
        case Replace(pattern, content):
            yield b"".join(
                content if is_match else span for span, is_match in _spans(pattern, text)
            )
        case Split():
            yield from _split(step, text)


def _class_of(classes: Classes, code: int) -> int:
    block = classes.index.item(min(code // 256, len(classes.index) - 1))
    return classes.blocks[block * 256 + code % 256]


# Added tokens


def _find_added(step: Added, data: bytes, plain_text: bool) -> Iterator[TextOrId]:
    text = data.decode()
    passed_over = AddedFlag.PASSED_OVER | (AddedFlag.SPECIAL if plain_text else 0)

    def has(bit: int, at: int) -> bool:
        return 0 <= at < len(text) and bool(_class_of(step.classes, ord(text[at])) & bit)

    done = 0
    for start, stop, token in _added_matches(step, data):
        is_in_a_word = has(layout.WORD, start - 1) or has(layout.WORD, stop)
        if token & passed_over or (token & AddedFlag.SINGLE_WORD and is_in_a_word):
            continue
        if token & AddedFlag.STRIPS_LEFT and stop <= done:
            continue
        while token & AddedFlag.STRIPS_LEFT and start > done and has(layout.SPACE, start - 1):
            start -= 1
        while token & AddedFlag.STRIPS_RIGHT and has(layout.SPACE, stop):
            stop += 1
        yield from (text[done:start].encode(), token & MASK)
        done = stop
    yield text[done:].encode()


def _added_matches(step: Added, data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the leftmost, longest tokens: each one's start and stop in characters, and its id and flags."""
    at = counted = characters = 0
    while at < len(data):
        pair = int.from_bytes(data[at : at + 2], "little")
        may_start = at + 1 == len(data) or step.starts[pair // 8] >> pair % 8 & 1
        stop, token = _longest_token(step.nodes, data, at) if may_start else (at, 0)
        if token:
            start = characters + len(data[counted:at].decode())
            counted, characters = stop, start + len(data[at:stop].decode())
            yield start, characters, token
        at = max(stop, at + 1)


def _longest_token(nodes: U64, data: bytes, start: int) -> tuple[int, int]:
    """Walk the trie from `start`. Return the longest token's end, and its id and flags, or 0 for none."""
    longest, node = (start, 0), 0
    for at in range(start, len(data)):
        children = range(nodes.item(node) >> 8 & 0xFF_FFFF, nodes.item(node + 1) >> 8 & 0xFF_FFFF)
        node = next((child for child in children if nodes.item(child) & 0xFF == data[at]), 0)
        if not node:
            break
        if (token := nodes.item(node) >> 32) & AddedFlag.TOKEN:
            longest = at + 1, token
    return longest


# Unicode


def _normalize(step: Normalize, text: bytes) -> bytes:
    """Normalise the text. Only characters that are not stable can change, with the one before them."""
    if text.isascii():
        return text
    codes: list[int] = []
    runs = groupby(map(ord, text.decode()), lambda c: _class_of(step.classes, c) == layout.STABLE)
    for is_stable, run in runs:
        if is_stable:
            codes += run
        else:
            codes[-1:] = _composed(step, _decomposed(step, [*codes[-1:], *run]))
    return "".join(map(chr, codes)).encode()


def _order(step: Normalize, code: int) -> int:
    """Return a mark's rank in the canonical order, or 0 for a starter."""
    return _class_of(step.classes, code) % layout.UNSTABLE


def _decomposed(step: Normalize, codes: list[int]) -> list[int]:
    parts: list[int] = []
    for code in codes:
        stored = takewhile(bool, (_third(step.parts, code, index) for index in count()))
        parts += list(stored) or [code]
    runs = groupby(parts, lambda part: _order(step, part) > 0)
    return [part for _, run in runs for part in sorted(run, key=lambda part: _order(step, part))]


def _composed(step: Normalize, parts: list[int]) -> list[int]:
    kept: list[int] = []
    starter = None
    for part in parts:
        order = _order(step, part)
        if starter is not None and (starter == len(kept) - 1 or _order(step, kept[-1]) < order):
            composite = _hangul(kept[starter], part) or _third(step.pairs, kept[starter], part)
            if composite:
                kept[starter] = composite
                continue
        if order == 0:
            starter = len(kept)
        kept.append(part)
    return kept


def _hangul(first: int, second: int) -> int:
    """Return the Hangul syllable that two characters compose to, or 0."""
    if 0x1100 <= first <= 0x1112 and 0x1161 <= second <= 0x1175:
        return 0xAC00 + ((first - 0x1100) * 21 + second - 0x1161) * 28
    if first in range(0xAC00, 0xD7A4, 28) and 0x11A8 <= second <= 0x11C2:
        return first + second - 0x11A7
    return 0


def _third(triples: U64, first: int, second: int) -> int:
    """Return the last number of the triple that begins with these two, or 0 if there is none."""
    key = triple(first, second, 0)
    at = int(triples.searchsorted(np.uint64(key)))
    found = triples.item(at) if at < len(triples) else 0
    return found & MASK if found >> BITS == key >> BITS else 0


# Patterns


def _spans(pattern: Pattern, data: bytes) -> Iterator[tuple[bytes, bool]]:
    """Yield each match and each text between two, with whether it is a match."""
    encoding = "latin-1" if pattern.reads_bytes else "utf-8"
    text = data.decode(encoding)
    columns = [*(_class_of(pattern.classes, ord(char)) for char in text), pattern.width - 1]
    at = done = 0
    while at < len(text):
        if (stop := _match(pattern, columns, at)) == at:
            at += 1
            continue
        if at > done:
            yield text[done:at].encode(encoding), False
        yield text[at:stop].encode(encoding), True
        at = done = stop
    if at > done:
        yield text[done:].encode(encoding), False


def _match(pattern: Pattern, columns: list[int], start: int) -> int:
    """Return the end of the match that begins at `start`, or `start` if none does."""
    found, state = start, 2 * pattern.width
    for at in range(start, len(columns)):
        move = pattern.moves.item(state // 2 + columns[at])
        if move & MATCHED:
            found = at
        if (state := move & ~MATCHED) == DEAD:
            break
    return found


def _split(step: Split, text: bytes) -> Iterator[bytes]:
    piece: list[bytes] = []
    previous = False
    for span, is_match in _spans(step.pattern, text):
        if not step.joins >> 2 * previous + is_match & 1:
            yield b"".join(piece)
            piece = []
        if step.keeps >> is_match & 1:
            piece.append(span)
        previous = is_match
    yield b"".join(piece)
