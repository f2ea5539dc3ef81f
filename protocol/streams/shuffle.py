"""Keyed randomness from integer arithmetic alone, so that no host or numpy release can change it.

Any element of a permutation is computed without the others. That makes resuming a seek.
"""

import hashlib
import json
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
_Words = NDArray[np.uint64]
_FEISTEL_ROUNDS = 6
_WORDS_IN_CACHE = 8192
"""The network makes many passes, which take half as long over arrays that fit the CPU's cache."""
_GOLDEN = 0x9E3779B97F4A7C15
_PASS_STEP = 0xD1B54A32D192ED03


def derive_key(*parts: int | str) -> int:
    """Hash all of `parts` to 64 bits, so that seed 1 in epoch 0 is unrelated to seed 0 in epoch 1."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def derive_keys(parts: tuple[int | str, ...], names: Iterable[str]) -> _Words:
    """Return `derive_key(*parts, name)` for each name, several times as fast as a loop would."""
    start, blake2b = json.dumps(parts)[:-1], hashlib.blake2b
    texts = (f"{start}, {encode_basestring_ascii(name)}]".encode() for name in names)
    return np.frombuffer(b"".join([blake2b(text, digest_size=8).digest() for text in texts]), "<u8")


def coin_flips(values: Ints, key: ArrayLike, chance: float = 0.5) -> NDArray[np.bool_]:
    """Return a pseudo-random bool for each value, which is true with the given chance."""
    hashed = _hash(values.astype(np.uint64) ^ np.asarray(key, np.uint64))
    return hashed >= np.uint64((1 << 32) - round(chance * (1 << 32)))


def fractions(count: int, bits: int, key: int) -> Ints:
    """Return `count` pseudo-random numbers from range(2 ** bits)."""
    hashed = _hash(np.arange(count, dtype=np.uint64) ^ np.uint64(key))
    return (hashed >> np.uint64(32 - bits)).view(np.int64)


def keys_of_passes(keys: ArrayLike, passes: Ints) -> _Words:
    """Return a key for each pass over some data. Pass 0 keeps the key that was given."""
    return np.asarray(keys, np.uint64) + passes.astype(np.uint64) * np.uint64(_PASS_STEP)


def permute(indexes: Ints, size: ArrayLike, key: ArrayLike) -> Ints:
    """Return the elements at `indexes` of a keyed permutation of range(size).

    `size` and `key` are scalars, or give each index its own permutation. This is a Feistel network
    over a grid just larger than `size`; a result outside the range goes through it again.
    """
    sizes, keys = np.asarray(size, np.uint64), np.asarray(key, np.uint64)
    result = indexes.astype(np.uint64)
    for first in range(0, len(result), _WORDS_IN_CACHE):
        part = slice(first, first + _WORDS_IN_CACHE)
        result[part] = _feistel(result[part], _part_of(sizes, part), _part_of(keys, part))
    outside = np.flatnonzero(result >= sizes)
    while len(outside):
        own_sizes = _part_of(sizes, outside)
        again = _feistel(result[outside], own_sizes, _part_of(keys, outside))
        result[outside] = again
        outside = outside[again >= own_sizes]
    return result.view(np.int64)


def permutation(size: int, key: int) -> Ints:
    return permute(np.arange(size, dtype=np.int64), size, key)


def _part_of(words: _Words, part: slice | Ints) -> _Words:
    return words[part] if words.ndim else words


def _feistel(values: _Words, sizes: _Words, keys: _Words) -> _Words:
    one = np.uint64(1)
    width = np.sqrt(sizes.astype(np.float64)).astype(np.uint64) + one
    height = (sizes + width - one) // width
    left = values // width
    right = values - left * width
    # In one permutation `right` has few values, so each one's shift is worked out only once.
    by_table = not (sizes.ndim or keys.ndim) and width < len(values)
    for round_ in range(_FEISTEL_ROUNDS):
        round_keys = keys ^ np.uint64((round_ + 1) * _GOLDEN % (1 << 64))
        hashed = np.arange(int(width), dtype=np.uint64) if by_table else right
        shift = _hash(hashed ^ round_keys)
        shift *= height
        shift >>= np.uint64(32)
        if by_table:
            shift = shift.take(right.view(np.int64))
        left += shift
        # A sum below `height` wraps around to a huge number, so the minimum is the remainder.
        left = np.minimum(left, left - height, out=left)
        left, right, width, height = right, left, height, width
    result: _Words = left * width + right
    return result


def _hash(words: _Words) -> _Words:
    """Overwrite each word with 32 well-mixed bits, using SplitMix64's multipliers."""
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(29)
    words *= np.uint64(0x94D049BB133111EB)
    words >>= np.uint64(32)
    return words
