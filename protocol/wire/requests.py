"""The records that open a stream and report on it.

A client first sends `resolve` to learn which snapshot a segment reads, and then `subscribe`. The
daemon answers `opened`, and sends the segment's batches. A `query` asks about a stream without
moving it, and a `report` tells the daemon how a trainer is doing.
"""

from collections.abc import Callable, Container, Mapping
from typing import Annotated, NamedTuple, TypeVar

from shardfeed.protocol.checks import MAX_NAME_LENGTH, short_name
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.records import read_record, required, texts
from shardfeed.protocol.streams.cursor import Cursor, SnapshotName
from shardfeed.protocol.streams.interface import Location
from shardfeed.protocol.streams.kinds import settings_from_plain
from shardfeed.protocol.streams.outlook import Amount, JobProgress, Outlook
from shardfeed.protocol.streams.paged_ledger import Page
from shardfeed.protocol.streams.settings import MAX_SNAPSHOT_LENGTH, Settings
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.messages import Header
from shardfeed.protocol.wire.pages import read_cursor, write_cursor

PINS_KEPT, PINS_LOST, RANKS_PARTED = "kept", "lost", "parted"
"""The answers to the question `pins`. The ranks have parted if lost pins were made anew, and the new
pins give the cursor's segment another snapshot."""


def _name(header: Header, name: str) -> str:
    return short_name(name, header.get(name))


def _text_cut_to(longest: int) -> Callable[[Header, str], str]:
    return lambda header, name: required(header, name, str)[:longest]


_Name = Annotated[str, _name]
_Texts = Annotated[list[str], texts]
_Label = Annotated[str, _text_cut_to(MAX_NAME_LENGTH)]


class ResolveRequest(NamedTuple):
    """Asks which snapshot the segment at a cursor reads. With a run, the answer is pinned."""

    settings: Settings
    world: World
    cursor: Cursor
    run: _Name | None = None
    receipt: _Name | None = None
    """The last receipt that the daemon gave this rank for its run's pins."""
    is_first: bool = False
    """Whether the stream is new: it has given no batch, and has loaded no state saved after a batch."""
    snapshot: SnapshotName | None = None
    """The snapshot that the user chose. The daemon then only checks that a new stream may read it."""


class Resolved(NamedTuple):
    snapshot: str
    receipt: _Name | None = None
    pins_lost: bool = False
    """Whether the pins on the request's receipt are gone. If so, `snapshot` is empty."""


class SubscribeRequest(NamedTuple):
    """Asks for one rank's batches, from a cursor to the end of its segment."""

    settings: Settings
    world: World
    cursor: Cursor
    snapshot: SnapshotName
    """The cursor's own snapshot, or the one to read if the cursor is at a segment's start."""
    credit: int
    """How many batches the daemon may send before the client grants more."""
    recover: bool = False
    """Whether a segment that can no longer be read may be ended early."""
    shortcut: bool = False
    """Whether the client can read the daemon's files itself."""
    run: _Name | None = None
    """The run's name. It is sent only to the endpoint that holds the run's pins."""
    receipt: _Name | None = None
    has_ended: bool = False
    """Whether the stream is at its end, and wants only the daemon's last warnings."""
    compact: bool = False
    """Whether the client takes outlines of ledgers, and several batches in one message."""
    skip: int = 0
    """The number of steps to pass over. One `batch` with no arrays then says where that leads."""


class Opened(NamedTuple):
    cursor: Cursor
    warnings: _Texts
    sources: _Texts
    shortcut: Location | None
    """Where the client should read the segment itself. If this is given, no batches follow."""
    receipt: _Name | None = None
    pins_lost: bool = False
    """Whether the run's pins were made anew, and give this segment another snapshot."""
    ends_early: bool = False
    outlook: Outlook | None = None
    """This is given with the batches of a stream for training."""


class QueryRequest(NamedTuple):
    """Asks a question about a stream at a cursor. It makes no pin."""

    question: str
    settings: Settings
    world: World
    cursor: Cursor
    run: _Name | None
    """The run whose pins the answer follows, as far as they go."""
    snapshot: SnapshotName | None
    """The snapshot that the user chose for the stream, if any."""
    receipt: _Name | None = None


class TrainerReport(NamedTuple):
    """Where a trainer is and how fast it goes. This is also the trainer's row in `status`."""

    host: _Label | None = None
    run: _Label | None = None
    kind: _Label | None = None
    snapshot: Annotated[str, _text_cut_to(MAX_SNAPSHOT_LENGTH)] | None = None
    pid: int | None = None
    rank: int | None = None
    world_size: int | None = None
    epoch: int | None = None
    step: int | None = None
    samples_per_second: Amount = 0.0
    waiting: bool = False
    """Whether the trainer waits for a segment now, or `waiting_share` is more than a tenth."""
    waiting_share: Amount = 0.0
    """The share of its recent time that the trainer spent asking for batches."""
    shortcut: bool = False
    stream: _Label | None = None
    """A name that all ranks give to one stream for training. Validation streams and replays have none."""
    progress: JobProgress | None = None


StreamRequest = ResolveRequest | SubscribeRequest | QueryRequest
Request = TypeVar("Request", ResolveRequest, SubscribeRequest, QueryRequest)


def write_request(request: StreamRequest, left_out: Container[str] | None = None) -> Header:
    """Return the request's header, without the ledger's pages that are `left_out`."""
    header = request._asdict()
    world = header.pop("world")
    return header | {
        "settings": request.settings.to_plain(),
        "cursor": write_cursor(request.cursor, left_out),
        "rank": world.rank,
        "world_size": world.size,
    }


def read_request(kind: type[Request], header: Header, known: Mapping[str, Page]) -> Request:
    """Read what `write_request` gave. `known` has the pages that the client may leave out."""
    settings = settings_from_plain(required(header, "settings", dict))
    cursor = read_cursor(required(header, "cursor", dict), known)
    world = World.checked(header.get("rank"), header.get("world_size"), settings)
    if kind is ResolveRequest and cursor.snapshot:
        raise ProtocolError("The cursor has a snapshot already, so there is none to resolve.")
    # What the cursor implies wins over what the header says.
    if kind is SubscribeRequest and cursor.snapshot:
        header = header | {"snapshot": cursor.snapshot}
    if cursor == Cursor():
        header = header | {"is_first": True}
    return read_record(kind, header, settings=settings, world=world, cursor=cursor)


def write_opened(opened: Opened, left_out: Container[str] | None = None) -> Header:
    outlook = opened.outlook and opened.outlook._asdict()
    return {**opened._asdict(), "cursor": write_cursor(opened.cursor, left_out), "outlook": outlook}


def write_report(report: TrainerReport) -> Header:
    return {**report._asdict(), "progress": report.progress and report.progress._asdict()}


def read_opened(header: Header, known: Mapping[str, Page]) -> Opened:
    return read_record(Opened, header, cursor=read_cursor(required(header, "cursor", dict), known))
