"""What each of the file's steps does to a text, for the reader in Python."""

from collections.abc import Iterator
from itertools import count, groupby, takewhile

import numpy as np

from shardfeed.daemon.jobs.encoder import layout
from shardfeed.daemon.jobs.encoder.layout import (
    BITS,
    DEAD,
    MASK,
    MATCHED,
    U64,
    Added,
    AddedFlag,
    Classes,
    Normalize,
    Pattern,
    Prepend,
    Replace,
    Split,
    Step,
    When,
    triple,
)

Piece = bytes | int
"""Text that has yet to be encoded, or an added token's id."""


def run_step(step: Step, pieces: list[Piece], plain_text: bool) -> list[Piece]:
    made: list[Piece] = []
    for number, piece in enumerate(pieces):
        if isinstance(piece, int):
            made.append(piece)
        else:
            made += [one for one in _pieces(step, piece, number == 0, plain_text) if one != b""]
    return made


def _pieces(step: Step, text: bytes, is_at_start: bool, plain_text: bool) -> Iterator[Piece]:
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


def _find_added(step: Added, data: bytes, plain_text: bool) -> Iterator[Piece]:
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
    """The leftmost and longest: where each starts and stops, in characters, and its entry."""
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
    """Only characters that are not stable can change, along with the one before them."""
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
    return _class_of(step.classes, code) % layout.UNSTABLE


def _decomposed(step: Normalize, codes: list[int]) -> list[int]:
    parts: list[int] = []
    for code in codes:
        stored = takewhile(bool, (_third(step.parts, code, place) for place in count()))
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
    if 0x1100 <= first <= 0x1112 and 0x1161 <= second <= 0x1175:
        return 0xAC00 + ((first - 0x1100) * 21 + second - 0x1161) * 28
    if first in range(0xAC00, 0xD7A4, 28) and 0x11A8 <= second <= 0x11C2:
        return first + second - 0x11A7
    return 0


def _third(triples: U64, first: int, second: int) -> int:
    """Of the triple that begins with these two, or 0."""
    key = triple(first, second, 0)
    at = int(triples.searchsorted(np.uint64(key)))
    found = triples.item(at) if at < len(triples) else 0
    return found & MASK if found >> BITS == key >> BITS else 0


# Patterns


def _spans(pattern: Pattern, data: bytes) -> Iterator[tuple[bytes, bool]]:
    """Each match and what lies between two, and which of these it is."""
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
