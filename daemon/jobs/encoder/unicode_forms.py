"""The tables of NFC and NFKC, found by having tokenizers normalise every character."""

import functools
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from shardfeed.daemon.jobs.encoder.character_sets import CODE_POINTS, every_character
from shardfeed.daemon.jobs.encoder.layout import STABLE, UNSTABLE, Classes, Normalize, triple

Form = Callable[[str], str]
_DECOMPOSED = {"NFC": "NFD", "NFKC": "NFKD"}
_FIRST_MARK, _LAST_MARK = "\u0334", "\u0345"  # of the canonical order
# Readers compose Hangul by arithmetic, and have no need to decompose it.
_SYLLABLES = range(0xAC00, 0xD7A4)
_VOWELS_AND_TAILS = [*range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]


@functools.cache
def normalize_step(name: str) -> Normalize:
    """`name` is "NFC" or "NFKC"."""
    form, parts, pairs = _form(name), _decompositions(_DECOMPOSED[name]), _compositions()
    classes = np.full(CODE_POINTS, STABLE, np.uint8)
    classes[[*_VOWELS_AND_TAILS, *(ord(pair[1]) for pair in pairs)]] = UNSTABLE
    for mark, order in _orders().items():
        classes[ord(mark)] = order
    for char, decomposed in parts.items():
        if form(char) != char or classes[ord(decomposed[0])] != STABLE:
            classes[ord(char)] = UNSTABLE
    part_triples = [
        triple(ord(char), place, ord(part))
        for char, decomposed in parts.items()
        for place, part in enumerate(decomposed)
    ]
    pair_triples = [triple(*map(ord, pair + composite)) for pair, composite in pairs.items()]
    # Composing never lengthens UTF-8, so the decompositions bound the growth.
    growth = max(-(-len(whole.encode()) // len(char.encode())) for char, whole in parts.items())
    return Normalize(
        growth,
        Classes.of(classes),
        np.array(sorted(part_triples), np.uint64),
        np.array(sorted(pair_triples), np.uint64),
    )


def _form(name: str) -> Form:
    from tokenizers import normalizers

    form: Form = getattr(normalizers, name)().normalize_str
    return form


def _changed(form: Form, before: str = "", after: str = "") -> Iterator[str]:
    """The characters that `form` changes in this setting. Most chunks have none, and cost one call."""
    for chunk in every_character():
        text = before + f"{after} {before}".join(chunk) + after
        if form(text) != text:
            yield from (char for char in chunk if form(one := before + char + after) != one)


@functools.cache
def _decompositions(name: str) -> dict[str, str]:
    form = _form(name)
    return {char: form(char) for char in _changed(form) if ord(char) not in _SYLLABLES}


@functools.cache
def _compositions() -> dict[str, str]:
    """From two characters to one."""
    nfc = _form("NFC")
    return {
        nfc(parts[:-1]) + parts[-1]: char
        for char, parts in _decompositions("NFD").items()
        if nfc(char) == char
    }


@functools.cache
def _orders() -> dict[str, int]:
    """Each mark's place in the canonical order. The library shows no more of its combining class."""
    nfd = _form("NFD")
    # A starter keeps these two apart. Any mark between them lets them change places.
    marks = [char for char in _changed(nfd, _LAST_MARK, _FIRST_MARK) if nfd(char) == char]
    in_order = nfd("".join(marks))
    orders = {in_order[0]: 1}
    for earlier, later in pairwise(in_order):
        orders[later] = orders[earlier] + (nfd(later + earlier) != later + earlier)
    return orders
