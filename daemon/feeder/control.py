"""What a feeder and the supervisor say to each other."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from shardfeed.daemon.store.outputs import ReadChunk
from shardfeed.daemon.store.pins import Pin, SegmentId
from shardfeed.protocol.errors import ShardfeedError
from shardfeed.protocol.objects import StoredObject
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.wire.requests import TrainerReport


class Listener(NamedTuple):
    """A listening socket that the feeder inherited."""

    descriptor: int
    transport: str
    curve: bool


class Keys(NamedTuple):
    """The daemon's CURVE key pair, and the public keys of the clients that may connect."""

    public: bytes
    secret: bytes
    allowed: frozenset[bytes]


class FeederConfig(NamedTuple):
    """The first message that a feeder gets. If any of it changes, the feeders are replaced."""

    listeners: tuple[Listener, ...]
    keys: Keys | None
    state_dir: Path
    shards_dir: Path
    shards_include: tuple[str, ...]


class Objects(NamedTuple):
    """What a snapshot is made of: objects of one kind, one for each name."""

    kind: str
    names: tuple[str | None, ...] = (None,)


class JournalKey(NamedTuple):
    """Names the journal that holds the pins of one run and one pin key."""

    run: str
    settings: dict[str, Any]


class FoundPin(NamedTuple):
    pin: Pin | None
    receipt: str | None
    """A receipt for the journal, or None if there is no pin."""
    pins_lost: bool = False
    """Whether the pins on the caller's receipt are gone."""


class LocatedOutput(NamedTuple):
    """The object that holds a version of an output, and the function that reads the output from it."""

    key: str
    read_chunk: ReadChunk


class SupervisorService(Protocol):
    """The supervisor's methods that feeders call. A feeder sends each call by name, as a `Call`."""

    def newest(self, objects: Objects) -> str:
        """Return the name of the newest snapshot of these objects."""

    def locate(self, objects: Objects, snapshot: str) -> list[StoredObject]:
        """Return the objects that make up a snapshot. Raise if the store does not hold them all."""

    def require_up_to_date(self, objects: Objects) -> None:
        """Raise, and say why, if one of the newest objects lags behind its inputs."""

    def problems(self, objects: Objects) -> list[str]:
        """Return the problems that a trainer who reads these objects should hear of."""

    def facts(self, objects: Objects) -> Any:
        """Return `Product.facts` of these objects."""

    def look_up(self, objects: Objects, keys: list[str]) -> dict[str, str]:
        """Return `Product.look_up` of these objects."""

    def register(self, key: str) -> None:
        """Take note of an object that the feeder has put in the store."""

    def locate_output(self, name: str, version: str | None) -> LocatedOutput:
        """Return the object that holds a version of an output, by default the newest."""

    def catch_up(self, objects: Objects, stream: Hashable, refuses_bad_config: bool) -> object:
        """Wait until these objects are made from the files and the configuration as they are now.

        After a long wait this raises `NotReadyError`. The next call for an equal `stream` then goes on
        with the same wait.
        """

    def follow_config(self) -> object:
        """Wait until the daemon has taken or refused the configuration file as it is now."""

    def find_pin(
        self, journal: JournalKey, segment: SegmentId, receipt: str | None = None
    ) -> FoundPin:
        """Return a segment's pin, without its attachment, and whether `receipt` still holds."""

    def read_pin(self, journal: JournalKey, segment: SegmentId) -> Pin | None:
        """Return a segment's pin with its attachment."""

    def make_pin(self, journal: JournalKey, segment: SegmentId, pin: Pin) -> FoundPin:
        """Pin a segment, unless another rank has done so by now. Return the pin that holds."""

    def receipt(self, journal: JournalKey) -> str:
        """Return a receipt for the journal's pins as they are now."""

    def pinned_snapshots(self, journal: JournalKey) -> list[str]:
        """Return each snapshot that a journal names."""

    def status(self) -> dict[str, Any]:
        """Return what `shardfeed status --json` shows."""


class Call(NamedTuple):
    """A feeder's call of the supervisor. The `Answer` carries the same ticket."""

    ticket: int
    method: str
    """The name of a method of `SupervisorService`."""
    arguments: tuple[Any, ...]


class Answer(NamedTuple):
    ticket: int
    value: Any
    error: ShardfeedError | None


class CurrentEvents(NamedTuple):
    """An event for each version in service and each problem, for the clients that wait for events."""

    current: list[dict[str, Any]]


class NewData(NamedTuple):
    """The newest data or its problems have changed, so answers from before may be out of date."""


class DamageFound(NamedTuple):
    """A feeder has met a damaged object, so the store must be audited."""


class PinsInUse(NamedTuple):
    """An open stream of a run, which will follow that run's pins from `segment` on."""

    run: str
    settings: Settings
    segment: SegmentId


class Activity(NamedTuple):
    """A feeder's report on its trainers. It is sent at the start, and then whenever there is news.

    `samples` and `bytes` are what has been served since the last report.
    """

    subscribers: list[TrainerReport]
    samples: int
    bytes: int
    has_event_clients: bool = False
    """Whether a client waits for events."""
    needs: frozenset[str] = frozenset()
    """The keys of the objects that streams need besides the snapshots that they read."""
    pins: frozenset[PinsInUse] = frozenset()
