"""Which characters tokenizers takes for letters, digits and the like, found by asking it.

Python's Unicode data will not do: it differs from the library's on thousands of characters, and
each of the library's steps has data of its own. A set is a bool for each code point.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.encoder.layout import CannotHoldError

CODE_POINTS = 0x110000
CharacterSet = NDArray[np.bool_]
_SURROGATES = slice(0xD800, 0xE000)
_CHUNK = 1 << 14  # the library keeps 16 bytes of offsets for each byte, which should stay in cache


@functools.cache
def every_character() -> list[str]:
    """In order, and in chunks."""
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
    """`atom` is a regular expression that matches a single character."""
    from tokenizers import Regex, normalizers

    try:
        remove = normalizers.Replace(Regex(f"(?:{atom})+"), "").normalize_str
    except Exception:  # the library raises nothing narrower
        raise CannotHoldError(f"its pattern has `{atom:.40}`") from None
    return _all_but("".join(map(remove, every_character())))


@functools.cache
def digits() -> CharacterSet:
    from tokenizers import pre_tokenizers

    step = pre_tokenizers.Digits(individual_digits=False)
    # After a letter, every second piece is a run of digits.
    runs = (run for chunk in every_character() for run in _pieces(step, f"a{chunk}")[1::2])
    return set_of("".join(runs))


@functools.cache
def punctuation() -> CharacterSet:
    from tokenizers import pre_tokenizers

    step = pre_tokenizers.Punctuation("removed")
    return _all_but("".join(piece for chunk in every_character() for piece in _pieces(step, chunk)))


@functools.cache
def stripped_by_added_tokens() -> CharacterSet:
    """To try every character takes seconds, so only spaces and invisible characters are tried."""
    candidates = np.flatnonzero(matching(r"[\s\p{Z}\p{Cc}\p{Cf}]"))
    return _changing_a_token("lstrip", ["".join(map(chr, candidates))])


@functools.cache
def word_characters_of_added_tokens() -> CharacterSet:
    return _changing_a_token("single_word", every_character())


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
    """The characters that, just before an added token with this option, change what it matches."""
    from tokenizers import AddedToken, Tokenizer, models

    tokenizer, token, found = Tokenizer(models.BPE()), "<>", []
    tokenizer.add_tokens([AddedToken(token, normalized=False, **{option: True})])
    for chunk in chunks:
        # Each character takes 4 places, and the dot keeps it away from the token before it.
        offsets = tokenizer.encode("." + f"{token}.".join(chunk) + token).offsets
        unchanged = {start // 4 for start, stop in offsets if stop - start == len(token)}
        found += [char for place, char in enumerate(chunk) if place not in unchanged]
    return set_of("".join(found))
