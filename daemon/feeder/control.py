"""What a feeder and the supervisor say to each other."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed.daemon.store.chunks import ReadChunk
from shardfeed.daemon.store.pins import Pin, SegmentId
from shardfeed.protocol.errors import ShardfeedError
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.wire.requests import TrainerReport


class Listener(NamedTuple):
    """A listening socket that the feeder inherited."""

    descriptor: int
    transport: str
    curve: bool


class Keys(NamedTuple):
    public: bytes
    secret: bytes
    allowed: frozenset[bytes]


class FeederConfig(NamedTuple):
    listeners: tuple[Listener, ...]
    keys: Keys | None
    state_dir: Path
    shards_dir: Path
    shards_include: tuple[str, ...]


class Objects(NamedTuple):
    """What a snapshot is made of: objects of one kind, one for each name."""

    kind: str
    names: tuple[str | None, ...] = (None,)


class FindNewest(NamedTuple):
    objects: Objects


class Locate(NamedTuple):
    """Where is this snapshot?"""

    objects: Objects
    snapshot: str


class RequireUpToDate(NamedTuple):
    objects: Objects


class CatchUp(NamedTuple):
    """Answered once these objects are of the files and the configuration as they are now."""

    objects: Objects
    stream: Hashable
    """After a long wait the answer is `NotReadyError`. An equal stream then goes on with that wait."""
    refuses_bad_config: bool


class FollowConfig(NamedTuple):
    """Answered once the daemon has taken or refused the configuration as it is now."""


class GetProblems(NamedTuple):
    """Asks for the problems that a trainer who reads these objects should hear of."""

    objects: Objects


class GetFacts(NamedTuple):
    objects: Objects


class LookUp(NamedTuple):
    objects: Objects
    keys: list[str]


class Register(NamedTuple):
    """The feeder has put this object in the store."""

    key: str


class JournalKey(NamedTuple):
    run: str
    settings: dict[str, Any]


class FindPin(NamedTuple):
    journal: JournalKey
    segment: SegmentId
    receipt: str | None = None
    with_attachment: bool = False


class MakePin(NamedTuple):
    """Unless there is one by now."""

    journal: JournalKey
    segment: SegmentId
    pin: Pin


class GetReceipt(NamedTuple):
    journal: JournalKey


class ListPins(NamedTuple):
    """Asks for each snapshot that a journal names."""

    journal: JournalKey


class FoundPin(NamedTuple):
    pin: Pin | None
    receipt: str | None
    """None without a pin."""
    pins_lost: bool = False
    """Whether the receipt in the question no longer holds."""


class LocateOutput(NamedTuple):
    """Which object is this version of an output, and how is it read?"""

    name: str
    version: str | None


class LocatedOutput(NamedTuple):
    key: str
    read_chunk: ReadChunk


class GetStatus(NamedTuple):
    pass


DataQuestion = (
    FindNewest
    | Locate
    | RequireUpToDate
    | GetFacts
    | GetProblems
    | LookUp
    | Register
    | LocateOutput
)
PinQuestion = FindPin | MakePin | GetReceipt | ListPins
Question = DataQuestion | PinQuestion | CatchUp | FollowConfig | GetStatus


class Ask(NamedTuple):
    ticket: int
    question: Question


class Answer(NamedTuple):
    ticket: int
    value: Any
    error: ShardfeedError | None


class Events(NamedTuple):
    current: list[dict[str, Any]]


class NewData(NamedTuple):
    """The newest data or its problems have changed, so answers from before may be out of date."""


class DamageFound(NamedTuple):
    """A stored object was not as it should be."""


class PinsInUse(NamedTuple):
    """An open stream of a run, which will follow that run's pins from `segment` on."""

    run: str
    settings: Settings
    segment: SegmentId


class Activity(NamedTuple):
    """Sent at the start, and then whenever there is news. Samples and bytes count from the last."""

    subscribers: list[TrainerReport]
    samples: int
    bytes: int
    has_listeners: bool = False
    """Whether a client waits for events."""
    needs: frozenset[str] = frozenset()
    """The keys of the objects that streams need besides the snapshots that they read."""
    pins: frozenset[PinsInUse] = frozenset()
