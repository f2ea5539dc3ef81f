"""A corpus as it is stored, and what else the daemon knows about its shards."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import msgpack

from shardfeed.protocol.records import pack
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.tokens.shard import Shard


@dataclass(frozen=True)
class CorpusFacts:
    """What the daemon knows about the shards today, and no snapshot holds.

    Shards are named by their paths below `shards.dir`.
    """

    separator: Separator
    """The separator that the configuration gives."""
    other_position: frozenset[str] = frozenset()
    """The shards whose header or index puts the separator at the other end of each document."""
    unseparated: frozenset[str] = frozenset()
    """The shards in which only an index shows where documents end."""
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
    doubted: Mapping[str, str] = field(default_factory=dict)
    """A warning for each shard that has one."""
    landing: frozenset[str] = frozenset()
    """The files that are still being written."""


def pack_corpus(shards: Iterable[Shard]) -> bytes:
    """Return the bytes of a corpus snapshot, which lists the shards in the order of their names."""
    return pack(sorted(shards))


def unpack_corpus(data: bytes) -> list[Shard]:
    return list(map(Shard._make, msgpack.unpackb(data, unicode_errors="surrogateescape")))
