"""What each kind of stream gives to clients and feeders."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from shardfeed.protocol.objects import keys_in
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.outlook import Outlook
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.streams.world import World

S = TypeVar("S", bound=Settings)
T = TypeVar("T")
Plain = dict[str, Any]
"""A map of values that JSON and msgpack can hold."""
SourceProgress = dict[str, dict[str, float]]
"""What `Stream.progress` returns."""
Location = Plain
"""Where a segment's data lies on the daemon's host. Each kind has its own fields."""


class Cache(Protocol):
    """Lets a feeder do a piece of work once for all the ranks that need it."""

    def __call__(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gives, or what it gave for an equal key. The result must not be changed."""


def uncached(key: Hashable, make: Callable[[], T]) -> T:
    """The `Cache` of a reader that serves one rank, and so has nothing to keep."""
    return make()


class SegmentReader(Protocol):
    """Reads one segment. In a feeder, the threads of many ranks use one reader at once."""

    sources: tuple[str, ...]
    """The names that a batch's `source` column indexes."""
    is_quick: bool
    """Whether a step takes only milliseconds once the store's files are in memory."""

    def steps(self, cursor: Cursor, world: World, *, narrow: bool = False) -> Iterator[Step]:
        """Yield one rank's steps from `cursor` to the segment's end.

        With `narrow`, an array that a trainer gets as int32 may have one of the types in `NARROW_IDS`.
        """

    def skip(self, cursor: Cursor, world_size: int, steps: int) -> Step:
        """Return where that many steps lead, stopping at the segment's end. No data is read."""

    def origins(self, cursor: Cursor, world: World) -> list[tuple[str, int]]:
        """Return where each row of a rank's next batch comes from."""

    def progress(self, cursor: Cursor) -> SourceProgress:
        """Return how much of each source the whole job has been served when it reaches `cursor`."""

    def outlook(self, cursor: Cursor) -> Outlook | None:
        """Return how far the job is at `cursor`, for `status`. A validation stream has no outlook."""


def progress_of(
    counts: Mapping[str, tuple[int, int]], unit: str, per_row: int = 1
) -> SourceProgress:
    """Build the progress from two counts for each source: the rows served, and the rows that it has."""
    return {
        source: {unit: rows * per_row, "passes": rows / size if size else 0.0}
        for source, (rows, size) in counts.items()
    }


@dataclass(frozen=True)
class StreamKind(Generic[S]):
    settings: type[S]
    reads: str
    """The kind of stored object that this kind's snapshots are made of."""
    open_reader: Callable[[S, Cursor, Location, Cache], SegmentReader]
    """Opens a segment, in a feeder or in a trainer that takes the shortcut. A feeder's cache has a
    limited size, and measures each result by its `nbytes`."""
    also_reads: tuple[str, ...] = ()
    """The other kinds of object whose versions may be in a snapshot's name."""

    # Only clients use the fields below.

    other_snapshots: Callable[[S, Cursor], list[str]] = lambda *_: []
    """Lists the snapshots that a cursor needs besides its own, so that the daemon keeps them."""
    ledger_after_epoch: Callable[[S, Cursor], PagedLedger | None] = lambda _, cursor: cursor.ledger
    """Gives the ledger with which a later epoch starts, if the rest of this one is skipped."""
    cursor_after_change: Callable[[S, S, Cursor], Cursor] = lambda _, __, cursor: cursor
    """Converts a cursor from the first settings to the second, when `allow` permits a change."""
    can_end_early: bool = False
    """Whether the daemon can end a segment early if its data is gone."""
    may_refuse_snapshot: bool = False
    """Whether the daemon must be asked before a new stream reads a snapshot that the user chose."""

    def keys_needed(self, snapshot: str) -> list[str]:
        """Return the keys that a snapshot may stand for. The store must keep those that it has."""
        return [key for kind in (self.reads, *self.also_reads) for key in keys_in(snapshot, kind)]
