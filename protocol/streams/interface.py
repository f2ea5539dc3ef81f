"""What a kind of stream gives to feeders and clients, and what it may ask of the daemon."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.objects import StoredObject
from shardfeed.protocol.pages import PagedLedger
from shardfeed.protocol.settings import Settings, Share

S = TypeVar("S", bound=Settings)
T = TypeVar("T")
Plain = dict[str, Any]
Progress = dict[str, dict[str, float]]
Location = Plain
"""Where a segment's data lies on the daemon's host. Each kind has its own fields."""


class Pin(NamedTuple):
    snapshot: str
    attachment: bytes = b""
    """What else must stay known of that moment, for as long as the pin."""


class Shared(Protocol):
    """Work that all ranks of a job need, and that a feeder does once for them."""

    def __call__(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, or gave for an equal key. Nobody may change it."""


def unshared(key: Hashable, make: Callable[[], T]) -> T:
    return make()


class Host(Protocol):
    """The daemon, as one stream sees it. `kind` is a kind of object; by default, the stream's own."""

    @property
    def store_dir(self) -> str: ...

    @property
    def shards_dir(self) -> str: ...

    @property
    def shards_include(self) -> tuple[str, ...]: ...

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """As `Shared`, among the streams with these settings and this run."""

    def newest(self, kind: str | None = None) -> str:
        """The name of the newest snapshot."""

    def locate(self, snapshot: str, kind: str | None = None) -> list[StoredObject]:
        """The objects that make up a snapshot. Raises if the daemon does not hold them all."""

    def require_up_to_date(self) -> None:
        """Raise, and say why, if an object of the newest snapshot lags behind its inputs."""

    def follow_config(self) -> None:
        """Wait until a daemon that follows its configuration file has read it as it is now."""

    def facts(self) -> Any:
        """What the job behind the stream's objects knows today, and no snapshot holds."""

    def look_up(self, keys: list[str]) -> dict[str, str]:
        """What that job remembers under these keys. It may have forgotten any of them."""

    def store(self, data: bytes) -> str:
        """Add an object of the stream's kind, and give its name as a snapshot."""

    def pinned(self, pin_key: Plain, epoch: int = 0) -> Pin | None:
        """The pin of that epoch's first segment, in any stream of this run."""

    def pinned_snapshots(self) -> list[str]:
        """Each snapshot that this stream's pins name."""

    def pin_for_run(self, pin_key: Plain, choose: Callable[[], Pin]) -> bool:
        """Pin the first segment of another stream of this run, unless that has a pin.

        Returns whether it was without one until now. A query, or a stream with no run, pins nothing.
        """

    def agree(self, question: Plain, propose: Callable[[], str]) -> str:
        """One word, the same for every rank of the run: what the first to ask proposed."""


class SnapshotWanted(NamedTuple):
    """A segment that needs a snapshot chosen."""

    cursor: Cursor
    """It stands at the segment's start."""
    world_size: int
    is_first: bool = False
    """Whether a new stream begins here. Problems with the data refuse such a stream, and only warn
    one that is under way."""


class SegmentWanted(NamedTuple):
    cursor: Cursor
    snapshot: str
    """The cursor's own, or the one to read if it stands at a segment's start."""
    recover: bool
    """Whether a segment that can no longer be read may be given up."""


class Segment(NamedTuple):
    """A segment that is ready to be read."""

    cursor: Cursor
    """With its snapshot filled in."""
    location: Location
    warnings: tuple[str, ...] = ()
    skip_to: Cursor | None = None
    """If the rest of the segment is given up: where the stream goes on."""


class Reader(Protocol):
    """Reads one segment. In a feeder, the threads of many ranks use one reader at once."""

    sources: tuple[str, ...]
    """The names that a batch's `source` column indexes."""
    is_quick: bool
    """Whether a step takes only milliseconds once the store's files are cached."""

    def steps(self, cursor: Cursor, share: Share) -> Iterator[Step]:
        """One rank's steps from `cursor` to the segment's end."""

    def skip(self, cursor: Cursor, world_size: int, steps: int) -> Step:
        """Where those steps lead, or as many as the segment still has. It reads no data."""

    def origins(self, cursor: Cursor, share: Share) -> list[tuple[str, int]]:
        """Where each row of a rank's next batch comes from."""

    def progress(self, cursor: Cursor) -> Progress:
        """What the whole job has been dealt by then."""


def progress_of(counts: Mapping[str, tuple[int, int]], unit: str, per_row: int = 1) -> Progress:
    """From each source's rows that were dealt, and the rows that it has."""
    return {
        source: {unit: rows * per_row, "passes": rows / size if size else 0.0}
        for source, (rows, size) in counts.items()
    }


@dataclass(frozen=True)
class StreamKind(Generic[S]):
    settings: type[S]
    reads: str
    """The kind of stored object that its snapshots are made of."""
    start_segment: Callable[[S, SegmentWanted, Host], Segment]
    """Runs in a feeder."""
    open_reader: Callable[[S, Cursor, Location, Shared], Reader]
    """Runs in a feeder, or in a trainer that takes the shortcut. What the reader shares is kept
    for a while, and counts by its `nbytes`."""
    choose_snapshot: Callable[[S, SnapshotWanted, Host], Pin] = lambda _, __, host: Pin(
        host.newest()
    )
    """Runs in a feeder, before a pin is made. It raises if no snapshot could serve the segment."""
    check_start: Callable[[S, str, bool, Host], None] | None = None
    """Runs in a feeder, for a new stream whose first snapshot was pinned earlier (True) or given by
    the user (False). It raises if the stream must not read that snapshot today."""
    review: Callable[[S, Cursor, Host], list[str]] = lambda *_: []
    """Warnings on how the newest data differs from what the stream has read. Runs in a feeder,
    as a segment is opened and as the stream ends."""
    needs_its_snapshot: Callable[[S, Cursor], bool] = lambda _, cursor: cursor.snapshot is not None
    """Whether the cursor can go on only with the data that it has been reading."""
    other_snapshots: Callable[[S, Cursor], list[str]] = lambda *_: []
    """The snapshots that the cursor needs besides its own. An open stream keeps them in the store."""
    can_end_early: bool = False
    """Whether `start_segment` may give a segment up."""
    ledger_after_epoch: Callable[[S, Cursor], PagedLedger | None] = lambda _, cursor: cursor.ledger
    """What a later epoch inherits from this cursor."""
    cursor_after_change: Callable[[S, S, Cursor], Cursor] = lambda _, __, cursor: cursor
    """The same position under other settings, as `changeable` permits. Runs in the client."""
    steps_in_rounds: Callable[[S, Cursor, int], int] = lambda *_: 0
    """For a kind whose epochs have several segments: at this world size, the steps from an opened
    one's start to the epoch's end, if the data stays as it is."""
