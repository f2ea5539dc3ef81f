"""What a shard's tokens are. They follow from its origin alone, and say where they come from.

The exception is a **quote**: one of a few documents that many shards have copies of. Only those are long
enough for the daemon to look for.
"""

import functools
import random
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tests.support.root import SEP

FIRST_ID = 100
LONGEST = 200
ORIGINS = 300
"""So many shards of `LONGEST` tokens fit in uint16."""
FIRST_MASKED = 280
"""The origins from this one on have a loss mask."""
_LENGTHS = (3, 5, 9, 10, 12, 15)
"""Those of a shard's own documents, with their separators."""
_FIRST_QUOTE_ID = FIRST_ID + ORIGINS * LONGEST
QUOTES = [(*range(first, first + 16), SEP) for first in range(_FIRST_QUOTE_ID, 1 << 16, 16)[:4]]


class Content(NamedTuple):
    """An origin at its longest. A shard holds the first of these documents."""

    tokens: list
    ends: list
    """Where each document ends."""
    quotes: dict
    """By the number of each quote that it has, the positions of that copy, without its separator."""
    places: dict
    """The position of each token that is not a separator."""

    def size_of(self, documents):
        return self.ends[min(documents, len(self.ends)) - 1]

    def quotes_within(self, size):
        return {quote for quote, positions in self.quotes.items() if positions.stop < size}


@functools.cache
def content_of(origin):
    """The first document is always its own, so that no two origins begin alike."""
    chance = random.Random(origin)
    quoted = dict(
        zip(chance.sample(range(1, 6), 2), chance.sample(range(len(QUOTES)), 2), strict=True)
    )
    own = [10, *chance.choices(_LENGTHS, k=LONGEST)]
    lengths = [len(QUOTES[quoted[at]]) if at in quoted else one for at, one in enumerate(own)]
    ends = [end for end in accumulate(lengths) if end <= LONGEST]
    tokens = [SEP if at + 1 in ends else FIRST_ID + origin * LONGEST + at for at in range(ends[-1])]
    quotes = {quote: range(ends[at - 1], ends[at] - 1) for at, quote in quoted.items()}
    for quote, positions in quotes.items():
        tokens[positions.start : positions.stop + 1] = QUOTES[quote]
    places = {token: at for at, token in enumerate(tokens) if token != SEP}
    return Content(tokens, ends, quotes, places)


def is_masked(origin):
    return origin >= FIRST_MASKED


def is_trained(origin, position):
    return not is_masked(origin) or position % 7 > 2


def shard_file(origin, size):
    return np.array(content_of(origin).tokens[:size], "<u2").tobytes()


def mask_file(origin, size):
    return bytes(is_trained(origin, position) for position in range(size))


def places_in(rows):
    """The origin and position of each token that is neither a separator nor of a quote."""
    tokens = (token for token in rows.ravel().tolist() if FIRST_ID <= token < _FIRST_QUOTE_ID)
    return [divmod(token - FIRST_ID, LONGEST) for token in tokens]
