"""What a root holds, as values."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from tests.support.root import BOS, SampleSet
from tests.tools.model.contents import FIRST_ID, LONGEST, content_of, is_masked

MASKED = "chat_*"
"""The names of the shards that have a loss mask."""
BASE = "base.bin"
"""It stays, so that there is always something to train on and to validate on."""
SETS = ["a", "b"]


class Shard(NamedTuple):
    origin: int
    """Copies share it, and have the same tokens: a shard that was copied no longer grows."""
    identity: int
    """A copy has its own. Renaming and growth keep it."""
    size: int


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
            shard.origin: min(
                shard.size, content_of(shard.origin).size_of(self.val.docs_per_source)
            )
            for name, shard in self.shards.items()
            if _matches(name, self.val.sources) and not _matches(name, self.val.exclude)
        }

    def reserved(self):
        names = [name for name in self.shards if _matches(name, self.val.reserved)]
        return {self.shards[name].origin for name in names}

    def validated_quotes(self):
        return _quotes_within(self.validated())

    def reserved_quotes(self):
        sizes = {shard.origin: shard.size for shard in self.shards.values()}
        return _quotes_within({origin: sizes[origin] for origin in self.reserved()})

    def masked(self):
        """The names of the shards that have a loss mask."""
        return {name for name, shard in self.shards.items() if is_masked(shard.origin)}


class Past:
    """What is true of each origin over all the files that any host has held."""

    def __init__(self):
        self.names, self._identities = defaultdict(set), defaultdict(set)
        self._most_held_out = Counter()
        self.held_out_quotes = set()
        """No stream has a reason to hold out any other."""

    def add(self, files):
        self._most_held_out |= Counter(files.validated())
        self.held_out_quotes |= files.validated_quotes() | files.reserved_quotes()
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


def _quotes_within(sizes):
    return {one for origin, size in sizes.items() for one in content_of(origin).quotes_within(size)}


def _matches(name, globs):
    return any(fnmatchcase(name, glob) for glob in globs)
