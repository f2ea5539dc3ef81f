"""What a feeder asks of each kind of stream, and what the kind may ask of the daemon."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from shardfeed.daemon.feeder.resumable import Work
from shardfeed.daemon.store.pins import Pin
from shardfeed.protocol.objects import StoredObject
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.interface import Location, Plain
from shardfeed.protocol.streams.settings import Settings

S = TypeVar("S", bound=Settings)
T = TypeVar("T")


class Host(Protocol):
    """The daemon, as one stream sees it.

    `kind` is a kind of stored object. By default it is the one that the stream reads.
    """

    @property
    def state_dir(self) -> Path: ...

    @property
    def store_dir(self) -> str: ...

    @property
    def shards_dir(self) -> str: ...

    @property
    def shards_include(self) -> tuple[str, ...]: ...

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gives, computed once for all streams with these settings and this run."""

    def resumable(self, key: Hashable, begin: Callable[[], Work[T]]) -> T:
        """Return the work's result, or have the trainer ask again if it takes long.

        Those who ask with an equal key share the work. Its result is not kept.
        """

    def newest(self, kind: str | None = None) -> str:
        """Return the name of the newest snapshot."""

    def locate(self, snapshot: str, kind: str | None = None) -> list[StoredObject]:
        """Return the objects that make up a snapshot. Raise if the daemon does not hold them all."""

    def locate_all(self, versions: list[str], kind: str) -> list[StoredObject]:
        """Return these objects of one kind. Raise if the daemon does not hold them all."""

    def require_up_to_date(self) -> None:
        """Raise, and say why, if an object of the newest snapshot lags behind its inputs."""

    def follow_config(self) -> None:
        """Wait until a daemon that follows its configuration file has read it as it is now."""

    def facts(self, kind: str | None = None) -> Any:
        """Return what the job behind the stream's objects knows today, and no snapshot holds."""

    def look_up(self, keys: list[str]) -> dict[str, str]:
        """Return what that job remembers under these keys. It may have forgotten any of them."""

    def store(self, data: bytes) -> str:
        """Add an object of the stream's kind to the store, and return its name as a snapshot."""

    def pinned(self, pin_key: Plain, epoch: int = 0) -> Pin | None:
        """Return the pin of an epoch's first segment, in the run's stream that has this key."""

    def pinned_snapshots(self) -> list[str]:
        """Return each snapshot that this stream's pins name."""

    def pin_for_run(self, pin_key: Plain, choose: Callable[[], Pin]) -> bool:
        """Pin the first segment of another of this run's streams, unless it already has a pin.

        Return whether it had none until now. A query, or a stream with no run, pins nothing.
        """

    def decide_once(self, question: Plain, propose: Callable[[], str]) -> str:
        """Store the answer that the run's first rank proposes, and return it to all other ranks.

        The answer is kept as a pin, so it must be a single word.
        """


class SnapshotWanted(NamedTuple):
    """A segment that needs a snapshot chosen for it."""

    cursor: Cursor
    """The cursor at the segment's start."""
    world_size: int
    is_first: bool = False
    """Whether a new stream begins here. Problems with the data refuse such a stream, and only warn
    one that is under way."""


class Segment(NamedTuple):
    """A segment that is ready to be read."""

    cursor: Cursor
    """The cursor, with its snapshot and its ledger filled in."""
    location: Location
    warnings: tuple[str, ...] = ()
    skip_to: Cursor | None = None
    """Where the stream goes on, if the rest of this segment is given up."""


class Segments(ABC, Generic[S]):
    """Chooses and starts the segments of one stream."""

    def __init__(self, settings: S, host: Host) -> None:
        self.settings, self.host = settings, host

    def choose_snapshot(self, wanted: SnapshotWanted) -> Pin:
        """Return the snapshot for a segment that has no pin. Raise if no snapshot can serve it."""
        return Pin(self.host.newest())

    def check_first_snapshot(self, snapshot: str, *, is_pinned: bool) -> None:
        """Raise if a new stream must not read a snapshot that was pinned earlier, or that a user chose."""
        return

    @abstractmethod
    def start(self, cursor: Cursor, snapshot: str, *, may_end_early: bool = False) -> Segment:
        """Return the segment that `cursor` is in, or the one that begins there and reads `snapshot`.

        With `may_end_early`, a segment that can no longer be read may be given up.
        """

    def warnings_about_newest_data(self, cursor: Cursor) -> list[str]:
        """Return what the trainer should know about data that is newer than its segment's snapshot.

        This is asked as each segment is opened, and once more as the stream ends.
        """
        return []

    def needs_its_snapshot(self, cursor: Cursor) -> bool:
        """Return whether the cursor can go on only with the data that it has been reading."""
        return cursor.snapshot is not None

    def steps_to_epochs_end(self, cursor: Cursor, world_size: int) -> int:
        """Return the steps from a started segment to its epoch's end, if the data stays as it is.

        This is asked only of a kind whose epochs have several segments.
        """
        raise NotImplementedError
