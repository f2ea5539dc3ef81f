"""What the daemon knows of the shards today, beyond the list that a corpus snapshot holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.tokens.shard import Shard


@dataclass(frozen=True)
class CorpusFacts:
    """Shards are named by their paths below `shards.dir`."""

    separator: Separator
    """As it is configured."""
    other_position: frozenset[str] = frozenset()
    """The shards whose header or index puts the separator at the other end of each document."""
    unseparated: frozenset[str] = frozenset()
    """The shards in which only an index shows where documents end."""
    has_validation: bool = False
    """Whether a shard gives documents to val.bin."""
    reserved: frozenset[str] = frozenset()
    """The shards that `val.reserved` matches."""
    reserved_content: tuple[Shard, ...] = ()
    """Those of the reserved shards that can be read, by which their copies are known."""
    missing_reserved: tuple[str, ...] = ()
    """The entries of `val.reserved` that are names, not globs, and match no shard."""
    named_as_validation: frozenset[str] = frozenset()
    """While `val.reserved` is not set: the shards with a path such as `val.bin` or `test/a.bin`."""
    default_documents: int | None = None
    """`val.docs_per_source`, if it is not set and so has its default."""
    rejected: Mapping[str, str] = field(default_factory=dict)
    """The error of each shard that is rejected or unreadable. A folder's name ends in a slash."""
    doubted: Mapping[str, str] = field(default_factory=dict)
    """A warning for each shard that has one."""
    landing: frozenset[str] = frozenset()
    """The files that are still being written."""
