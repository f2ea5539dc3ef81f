"""What a root holds, as values. Every token says where it comes from."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from tests.support.root import BOS, SEP, SampleSet

DOCUMENT = 10
"""The tokens of each document, with its separator."""
LONGEST = 200
ORIGINS = 300
"""So many shards of `LONGEST` tokens fit in uint16."""
FIRST_ID = 100
BASE = "base.bin"
"""It stays, so that there is always something to train on and to validate on."""
SETS = ["a", "b"]


class Shard(NamedTuple):
    origin: int
    """Copies share it, and have the same tokens: a shard that was copied no longer grows."""
    identity: int
    """A copy has its own. Renaming and growth keep it."""
    size: int


class Span(NamedTuple):
    origin: int
    start: int
    stop: int


def tokens_of(span):
    positions = np.arange(span.start, span.stop)
    tokens = FIRST_ID + span.origin * LONGEST + positions
    return np.where(positions % DOCUMENT == DOCUMENT - 1, SEP, tokens).astype("<u2")


def span_of(row):
    first = 1 if row[0] == SEP else 0
    origin, start = divmod(int(row[first]) - first - FIRST_ID, LONGEST)
    span = Span(origin, start, start + len(row))
    assert np.array_equal(row, tokens_of(span)), f"the row {row} is in no shard"
    return span


def places_in(rows):
    """The origin and position of each token that is not a separator."""
    return [divmod(token - FIRST_ID, LONGEST) for token in rows.ravel().tolist() if token != SEP]


class Sample(NamedTuple):
    version: int
    row: int


def samples_in(version):
    return 9 + version % 7


def sample_set(version):
    """Each line holds its set's version and its own row, and is then filled to some length."""
    count = samples_in(version)
    lines = [[BOS, 1000 + version, FIRST_ID + row, *[50] * (row % 4)] for row in range(count)]
    return SampleSet(lines, *np.random.default_rng(version).standard_normal((2, count, 12), "f4"))


def prefix_and_sample(row):
    tokens = row.tolist()
    at = next(at for at, token in enumerate(tokens) if token >= 1000)
    return tuple(tokens[:at]), Sample(tokens[at] - 1000, tokens[at + 1] - FIRST_ID)


class Shape(NamedTuple):
    dim: int = 8
    query_prefix: tuple = (2, 6)
    doc_prefix: tuple = (2, 7)


class Val(NamedTuple):
    docs_per_source: int = 2
    sources: tuple = ("*",)
    exclude: tuple = ()
    reserved: tuple = ()


@dataclass(frozen=True)
class Files:
    shards: dict = field(default_factory=dict)
    sets: dict = field(default_factory=dict)
    """Each set's version."""
    val: Val = field(default_factory=Val)
    shape: Shape = field(default_factory=Shape)

    def with_shard(self, name, shard):
        return replace(self, shards={**self.shards, name: shard})

    def without_shard(self, name):
        return replace(self, shards={key: one for key, one in self.shards.items() if key != name})

    def validated(self):
        """By origin, how many tokens val.bin takes."""
        return {
            shard.origin: min(shard.size, self.val.docs_per_source * DOCUMENT)
            for name, shard in self.shards.items()
            if _matches(name, self.val.sources) and not _matches(name, self.val.exclude)
        }

    def reserved(self):
        names = [name for name in self.shards if _matches(name, self.val.reserved)]
        return {self.shards[name].origin for name in names}


class Past:
    """What is true of each origin over all the files that any host has held."""

    def __init__(self):
        self.names, self._identities = defaultdict(set), defaultdict(set)
        self._most_held_out = Counter()

    def add(self, files):
        self._most_held_out |= Counter(files.validated())
        for name, shard in files.shards.items():
            self.names[shard.origin].add(name)
            self._identities[shard.origin].add(shard.identity)
        for origin in files.reserved():
            self._most_held_out[origin] = LONGEST

    def was_copied(self, origin):
        return len(self._identities[origin]) > 1

    def most_held_out(self, origin):
        """No stream has a reason to hold out more."""
        return self._most_held_out[origin]


def _matches(name, globs):
    return any(fnmatchcase(name, glob) for glob in globs)
