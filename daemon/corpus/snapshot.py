"""A corpus as it is stored, and what else the daemon knows about its shards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import NamedTuple

import msgpack

from shardfeed.daemon.corpus.index_file import INDEX_KIND
from shardfeed.daemon.store.objects import Entry, ListForm, Store
from shardfeed.protocol.errors import NotReadyError
from shardfeed.protocol.records import pack
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.tokens.shard import Shard

_FIELDS_OF_FORMAT_1 = 6


@dataclass(frozen=True)
class CorpusFacts:
    """What the daemon knows about the shards today, and no snapshot holds.

    Shards are named by their paths below `shards.dir`.
    """

    separator: Separator
    """The separator that the configuration gives."""
    other_position: frozenset[str] = frozenset()
    """The shards whose header or index puts the separator at the other end of each document."""
    masked: frozenset[str] = frozenset()
    """The shards with a loss mask that leaves something out."""
    corpus: str = ""
    """The version of the newest corpus, if there is one."""
    validation: str = ""
    """The version of val.bin that is in service, if there is one."""
    has_validation: bool = False
    """Whether a shard gives documents to val.bin."""
    reserved: frozenset[str] = frozenset()
    """The shards that `val.reserved` matches."""
    reserved_content: tuple[Shard, ...] = ()
    """The reserved shards that can be read. Their copies are recognised by these."""
    missing_reserved: tuple[str, ...] = ()
    """The entries of `val.reserved` that are names, not globs, and match no shard."""
    named_as_validation: frozenset[str] = frozenset()
    """The shards with a path such as `val.bin` or `test/a.bin`, if `val.reserved` is not set."""
    default_documents: int | None = None
    """`val.docs_per_source`, if it is not set and so has its default."""
    rejected: Mapping[str, str] = field(default_factory=dict)
    """The error of each shard that is rejected or unreadable. A folder's name ends in a slash."""
    rejected_reserved: Mapping[str, str] = field(default_factory=dict)
    """The error of each reserved shard whose documents should be looked for, and cannot be read."""
    orphaned_masks: Mapping[str, str] = field(default_factory=dict)
    """The error of each loss mask that has no shard."""
    wrongly_separated: Mapping[str, str] = field(default_factory=dict)
    """Why the default separator does not fit, for each shard of which only token streams need it."""
    doubted: Mapping[str, str] = field(default_factory=dict)
    """A warning for each shard that has one."""
    landing: frozenset[str] = frozenset()
    """The files that are still being written."""
    landing_masks: frozenset[str] = frozenset()
    """The shards whose loss masks are still being written."""
    is_index_on: bool = False
    unindexed: tuple[Shard, ...] = ()
    """The readable shards that lack an index of their files as they are now. If the corpus lists one of
    these, then that entry is of an earlier state of the file."""
    coming: frozenset[str] = frozenset()
    """Those of them that are being indexed, or wait their turn."""
    indexing: NotReadyError | None = None
    """The error that tells a trainer how far that work is, if there is any."""


class Corpus(NamedTuple):
    """The shards that token streams may read, in the order of their names.

    Format 1 is a list of each shard's first six fields. It is still written if `shards.index` is false.
    Format 2 is a map, with the shards whole.
    """

    shards: Sequence[Shard]
    reserved: Sequence[str] = ()
    """The versions of the indexes of the shards that are in `val.reserved`."""
    is_indexed: bool = False

    def dump(self) -> bytes:
        shards = sorted(self.shards)
        if not self.is_indexed:
            return pack([shard[:_FIELDS_OF_FORMAT_1] for shard in shards])
        return pack({"format": 2, "shards": shards, "reserved": sorted(set(self.reserved))})

    @classmethod
    def parse(cls, data: bytes) -> "Corpus":
        plain = msgpack.unpackb(data, unicode_errors="surrogateescape")
        if isinstance(plain, list):
            return cls(tuple(starmap(Shard, plain)))
        return cls(tuple(map(Shard._make, plain["shards"])), tuple(plain["reserved"]), True)


def indexes_of(store: Store, key: str) -> list[str]:
    """Return the keys of the indexes that a stored corpus refers to."""
    return list(_indexes_in(_split(store.read(key))))


def _split(data: bytes) -> list[Entry]:
    corpus = Corpus.parse(data)
    return [(corpus.is_indexed, *corpus.reserved), *corpus.shards]


def _join(entries: list[Entry]) -> bytes:
    (is_indexed, *reserved), *shards = entries
    return Corpus(shards, reserved, is_indexed).dump()  # type: ignore[arg-type]


def _indexes_in(entries: Iterable[Entry]) -> Iterator[str]:
    for entry in entries:
        versions = entry[1:] if isinstance(entry[0], bool) else [Shard(*entry).index_version]
        yield from (f"{INDEX_KIND}/{version}" for version in versions if version)


CORPUS_AS_LIST = ListForm(_split, _join, _indexes_in)
"""The first entry has `is_indexed` and the reserved indexes. Each other entry is a shard."""
