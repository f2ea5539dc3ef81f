"""What a kind of stream gives to feeders and clients, and what it may ask of the daemon."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.objects import StoredObject
from shardfeed.protocol.settings import Settings, Share

S = TypeVar("S", bound=Settings)
Location = dict[str, Any]
"""Where a segment's data lies on the daemon's host, as plain data. Each kind has its own fields."""


class Host(Protocol):
    """The daemon, as one stream sees it."""

    @property
    def store_dir(self) -> str: ...

    @property
    def shards_dir(self) -> str: ...

    def newest(self) -> str:
        """The name of the newest snapshot for this stream."""

    def locate(self, snapshot: str) -> list[StoredObject]:
        """The objects that make up a snapshot. Raises if the daemon does not hold them all."""


@dataclass(frozen=True)
class Segment:
    """A segment that is ready to be read."""

    cursor: Cursor
    """With its snapshot filled in."""
    location: Location
    warnings: tuple[str, ...] = ()
    skip_to: Cursor | None = None
    """If the rest of the segment is given up: where the stream goes on."""


class Reader(Protocol):
    sources: tuple[str, ...]
    """The names that a batch's `source` column indexes."""
    is_quick: bool
    """Whether a step takes only milliseconds once the store's files are cached."""

    def steps(self, cursor: Cursor, share: Share) -> Iterator[Step]:
        """One rank's steps from `cursor` to the segment's end."""


@dataclass(frozen=True)
class StreamKind(Generic[S]):
    settings: type[S]
    reads: str
    """The kind of stored object that its snapshots are made of."""
    start_segment: Callable[[S, Cursor, str, bool, Host], Segment]
    """Runs in a feeder. It gets the cursor, the snapshot to read if the cursor has none, and
    whether a segment that can no longer be read may be given up."""
    open_reader: Callable[[S, Cursor, Location], Reader]
    """Runs in a feeder, or in a trainer that takes the shortcut."""
    has_shortcut: bool
    features: frozenset[str] = frozenset()
    """The features of its cursor that this release knows. See `Cursor.features`."""
