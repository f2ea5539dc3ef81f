"""The Unicode data of the tokenizers library, found by trying the library on every character.

That gives its letters, digits and other sets of characters, and its tables for NFC and NFKC. Python's
data will not do: it differs from the library's on thousands of characters, and each of the library's
steps has data of its own. A set of characters is a bool for each code point.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.encoder.layout import (
    STABLE,
    UNSTABLE,
    CannotHoldError,
    Classes,
    Normalize,
    triple,
)

CODE_POINTS = 0x110000
CharacterSet = NDArray[np.bool_]
_SURROGATES = slice(0xD800, 0xE000)
_CHUNK = 1 << 14  # the library keeps 16 bytes of offsets for each byte, which should stay in cache


@functools.cache
def _every_character() -> list[str]:
    """Return all characters but the surrogates, in order, as chunks of text."""
    codes = np.delete(np.arange(CODE_POINTS, dtype="<u4"), _SURROGATES)
    return [
        codes[at : at + _CHUNK].tobytes().decode("utf-32-le") for at in range(0, len(codes), _CHUNK)
    ]


def set_of(characters: str) -> CharacterSet:
    members = np.zeros(CODE_POINTS, bool)
    members[np.frombuffer(characters.encode("utf-32-le"), "<u4")] = True
    return members


@functools.lru_cache(32)
def matching(atom: str) -> CharacterSet:
    """Return the characters that `atom` matches, which is a regular expression for a single character."""
    from tokenizers import Regex, normalizers

    try:
        remove = normalizers.Replace(Regex(f"(?:{atom})+"), "").normalize_str
    except Exception:  # the library raises nothing narrower
        raise CannotHoldError(f"its pattern has `{atom:.40}`") from None
    return _all_but("".join(map(remove, _every_character())))


@functools.cache
def digits() -> CharacterSet:
    from tokenizers import pre_tokenizers

    step = pre_tokenizers.Digits(individual_digits=False)
    # After a letter, every second piece is a run of digits.
    runs = (run for chunk in _every_character() for run in _pieces(step, f"a{chunk}")[1::2])
    return set_of("".join(runs))


@functools.cache
def punctuation() -> CharacterSet:
    from tokenizers import pre_tokenizers

    step = pre_tokenizers.Punctuation("removed")
    return _all_but(
        "".join(piece for chunk in _every_character() for piece in _pieces(step, chunk))
    )


@functools.cache
def stripped_by_added_tokens() -> CharacterSet:
    """Return the characters that an added token with `lstrip` or `rstrip` takes with it.

    To try every character takes seconds, so only spaces and invisible characters are tried.
    """
    candidates = np.flatnonzero(matching(r"[\s\p{Z}\p{Cc}\p{Cf}]"))
    return _changing_a_token("lstrip", ["".join(map(chr, candidates))])


@functools.cache
def word_characters_of_added_tokens() -> CharacterSet:
    """Return the characters beside which an added token with `single_word` does not match."""
    return _changing_a_token("single_word", _every_character())


def _all_but(characters: str) -> CharacterSet:
    members = ~set_of(characters)
    members[_SURROGATES] = False
    return members


def _pieces(step: Any, text: str) -> list[str]:
    from tokenizers import PreTokenizedString

    pieces = PreTokenizedString(text)
    step.pre_tokenize(pieces)
    return [piece for piece, _, _ in pieces.get_splits(offset_type="byte")]


def _changing_a_token(option: str, chunks: list[str]) -> CharacterSet:
    """Return the characters that, just before an added token with this option, change what it matches."""
    from tokenizers import AddedToken, Tokenizer, models

    tokenizer, token, found = Tokenizer(models.BPE()), "<>", []
    tokenizer.add_tokens([AddedToken(token, normalized=False, **{option: True})])
    for chunk in chunks:
        # Each character takes 4 offsets, and the dot keeps it away from the token before it.
        offsets = tokenizer.encode("." + f"{token}.".join(chunk) + token).offsets
        unchanged = {start // 4 for start, stop in offsets if stop - start == len(token)}
        found += [char for index, char in enumerate(chunk) if index not in unchanged]
    return set_of("".join(found))


# Normal forms


Form = Callable[[str], str]
_DECOMPOSED = {"NFC": "NFD", "NFKC": "NFKD"}
_FIRST_MARK, _LAST_MARK = "\u0334", "\u0345"  # the two ends of the canonical order
# Readers compose Hangul by arithmetic, and have no need to decompose it.
_SYLLABLES = range(0xAC00, 0xD7A4)
_VOWELS_AND_TAILS = [*range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]


@functools.cache
def normalize_step(name: str) -> Normalize:
    """Return the step for the normal form `name`, which is "NFC" or "NFKC"."""
    form, parts, pairs = _form(name), _decompositions(_DECOMPOSED[name]), _compositions()
    classes = np.full(CODE_POINTS, STABLE, np.uint8)
    classes[[*_VOWELS_AND_TAILS, *(ord(pair[1]) for pair in pairs)]] = UNSTABLE
    for mark, order in _orders().items():
        classes[ord(mark)] = order
    for char, decomposed in parts.items():
        if form(char) != char or classes[ord(decomposed[0])] != STABLE:
            classes[ord(char)] = UNSTABLE
    part_triples = [
        triple(ord(char), index, ord(part))
        for char, decomposed in parts.items()
        for index, part in enumerate(decomposed)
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
    """Yield the characters that `form` changes when they stand between `before` and `after`.

    Most chunks have none, and so cost only one call.
    """
    for chunk in _every_character():
        text = before + f"{after} {before}".join(chunk) + after
        if form(text) != text:
            yield from (char for char in chunk if form(one := before + char + after) != one)


@functools.cache
def _decompositions(name: str) -> dict[str, str]:
    form = _form(name)
    return {char: form(char) for char in _changed(form) if ord(char) not in _SYLLABLES}


@functools.cache
def _compositions() -> dict[str, str]:
    """Return the composite of each two characters that have one."""
    nfc = _form("NFC")
    return {
        nfc(parts[:-1]) + parts[-1]: char
        for char, parts in _decompositions("NFD").items()
        if nfc(char) == char
    }


@functools.cache
def _orders() -> dict[str, int]:
    """Return each mark's rank in the canonical order. The library shows no more of its combining class."""
    nfd = _form("NFD")
    # A starter keeps these two apart. Any mark between them lets them change places.
    marks = [char for char in _changed(nfd, _LAST_MARK, _FIRST_MARK) if nfd(char) == char]
    in_order = nfd("".join(marks))
    orders = {in_order[0]: 1}
    for earlier, later in pairwise(in_order):
        orders[later] = orders[earlier] + (nfd(later + earlier) != later + earlier)
    return orders
