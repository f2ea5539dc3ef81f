"""The messages that open a stream and report on it. Each is written and read in one place."""

import math
from collections.abc import Container, Mapping
from typing import NamedTuple, Self

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.messages import Header, count, field, optional, texts
from shardfeed.protocol.pages import Page
from shardfeed.protocol.settings import (
    MAX_NAME_LENGTH,
    MAX_SNAPSHOT_LENGTH,
    Settings,
    Share,
    short_name,
)
from shardfeed.protocol.streams.interface import Location
from shardfeed.protocol.streams.kinds import settings_from_plain


class ResolveRequest(NamedTuple):
    """Asks which snapshot the segment at a cursor reads. With a run, the answer is pinned."""

    settings: Settings
    share: Share
    cursor: Cursor
    run: str | None = None
    mark: str | None = None
    """The last that the daemon gave: it stands for the run's pins as this rank has known them."""
    is_first: bool = False
    """Whether the stream is new: it has given no batch, and has loaded no state of one that has."""
    snapshot: str | None = None
    """The one that the user chose. The daemon then only checks that a new stream may read it."""

    def to_header(self, left_out: Container[str] | None = None) -> Header:
        return {
            **_reading_to_header(self, left_out),
            "run": self.run,
            "mark": self.mark,
            "is_first": self.is_first,
            "snapshot": self.snapshot,
        }

    @classmethod
    def from_header(cls, header: Header, known: Mapping[str, Page]) -> Self:
        settings, share, cursor = _reading_in(header, known)
        if cursor.snapshot is not None:
            raise ProtocolError("The cursor has a snapshot already, so there is none to resolve.")
        snapshot = optional(header, "snapshot", str)
        _require_snapshot_names(snapshot)
        is_first = bool(optional(header, "is_first", bool)) or cursor == Cursor()
        run, mark = _name(header, "run"), _name(header, "mark")
        return cls(settings, share, cursor, run, mark, is_first, snapshot)


class Resolved(NamedTuple):
    snapshot: str
    mark: str | None = None
    pins_lost: bool = False
    """Whether the request's mark no longer holds. The snapshot is then empty, and nothing is pinned."""

    def to_header(self) -> Header:
        return self._asdict()

    @classmethod
    def from_header(cls, header: Header) -> Self:
        return cls(
            field(header, "snapshot", str),
            _name(header, "mark"),
            bool(optional(header, "pins_lost", bool)),
        )


class SubscribeRequest(NamedTuple):
    settings: Settings
    share: Share
    cursor: Cursor
    snapshot: str
    """The cursor's own, or the one to read if it stands at a segment's start."""
    credit: int
    recover: bool
    shortcut: bool
    run: str | None = None
    """Given only to the endpoint that holds the run's pins."""
    mark: str | None = None
    has_ended: bool = False
    """The stream is at its end, and wants only the daemon's last warnings."""
    compact: bool = False
    """Whether the client takes outlines of ledgers, and small arrays within a batch's header."""
    skip: int = 0
    """Steps to pass over. One `batch` with no arrays then says how far that has led."""

    def to_header(self, left_out: Container[str] | None = None) -> Header:
        return {
            **_reading_to_header(self, left_out),
            "snapshot": self.snapshot,
            "credit": self.credit,
            "recover": self.recover,
            "shortcut": self.shortcut,
            "run": self.run,
            "mark": self.mark,
            "has_ended": self.has_ended,
            "compact": self.compact,
            "skip": self.skip,
        }

    @classmethod
    def from_header(cls, header: Header, known: Mapping[str, Page]) -> Self:
        settings, share, cursor = _reading_in(header, known)
        snapshot = cursor.snapshot or field(header, "snapshot", str)
        _require_snapshot_names(snapshot, cursor.snapshot)
        return cls(
            settings,
            share,
            cursor,
            snapshot,
            count(header, "credit"),
            recover=bool(optional(header, "recover", bool)),
            shortcut=bool(optional(header, "shortcut", bool)),
            run=_name(header, "run"),
            mark=_name(header, "mark"),
            has_ended=bool(optional(header, "has_ended", bool)),
            compact=bool(optional(header, "compact", bool)),
            skip=count(header, "skip") if header.get("skip") else 0,
        )


class Opened(NamedTuple):
    cursor: Cursor
    warnings: list[str]
    sources: list[str]
    shortcut: Location | None
    """If given, no batches follow: the client reads the segment from there."""
    mark: str | None = None
    pins_lost: bool = False
    """Whether the run's pins were made anew, and give this segment another snapshot."""
    ends_early: bool = False

    def to_header(self, left_out: Container[str] | None = None) -> Header:
        return {**self._asdict(), "cursor": self.cursor.to_plain(left_out)}

    @classmethod
    def from_header(cls, header: Header, known: Mapping[str, Page]) -> Self:
        return cls(
            Cursor.from_plain(field(header, "cursor", dict), known),
            texts(header, "warnings"),
            texts(header, "sources"),
            optional(header, "shortcut", dict),
            _name(header, "mark"),
            bool(optional(header, "pins_lost", bool)),
            bool(optional(header, "ends_early", bool)),
        )


class QueryRequest(NamedTuple):
    """A question about a stream at a cursor. It makes no pin."""

    question: str
    settings: Settings
    share: Share
    cursor: Cursor
    run: str | None
    """Whose pins are followed, as far as they go."""
    snapshot: str | None
    """The stream's own, if it was opened with one."""
    mark: str | None = None

    def to_header(self, left_out: Container[str] | None = None) -> Header:
        return {
            "question": self.question,
            **_reading_to_header(self, left_out),
            "run": self.run,
            "snapshot": self.snapshot,
            "mark": self.mark,
        }

    @classmethod
    def from_header(cls, header: Header, known: Mapping[str, Page]) -> Self:
        settings, share, cursor = _reading_in(header, known)
        snapshot = optional(header, "snapshot", str)
        _require_snapshot_names(snapshot, cursor.snapshot)
        question = field(header, "question", str)
        run, mark = _name(header, "run"), _name(header, "mark")
        return cls(question, settings, share, cursor, run, snapshot, mark)


class TrainerReport(NamedTuple):
    """Where a trainer is and how fast it goes. It is also that trainer's row in `status`."""

    host: str | None = None
    run: str | None = None
    kind: str | None = None
    snapshot: str | None = None
    pid: int | None = None
    rank: int | None = None
    world_size: int | None = None
    epoch: int | None = None
    step: int | None = None
    samples_per_second: float = 0.0
    waiting: bool = False
    shortcut: bool = False

    def to_header(self) -> Header:
        return self._asdict()

    @classmethod
    def from_header(cls, header: Header) -> Self:
        def text(name: str, longest: int = MAX_NAME_LENGTH) -> str | None:
            value = optional(header, name, str)
            return value and value[:longest]

        rate = field(header, "samples_per_second", float)
        return cls(
            host=text("host"),
            run=text("run"),
            kind=text("kind", 20),
            snapshot=text("snapshot", MAX_SNAPSHOT_LENGTH),
            pid=count(header, "pid"),
            rank=count(header, "rank"),
            world_size=count(header, "world_size"),
            epoch=count(header, "epoch"),
            step=count(header, "step"),
            samples_per_second=rate if math.isfinite(rate) else 0.0,
            waiting=field(header, "waiting", bool),
            shortcut=bool(optional(header, "shortcut", bool)),
        )


StreamRequest = ResolveRequest | SubscribeRequest | QueryRequest

PINS_KEPT, PINS_LOST, RANKS_PARTED = "kept", "lost", "parted"
"""The answers to the question `pins`. Ranks have parted if lost pins were made anew, and give the
cursor's segment another snapshot."""


def _reading_to_header(request: StreamRequest, left_out: Container[str] | None) -> Header:
    """Which stream is read, by which rank, and from where."""
    return {
        "settings": request.settings.to_plain(),
        "cursor": request.cursor.to_plain(left_out),
        "rank": request.share.rank,
        "world_size": request.share.world_size,
    }


def _reading_in(header: Header, known: Mapping[str, Page]) -> tuple[Settings, Share, Cursor]:
    settings = settings_from_plain(field(header, "settings", dict))
    cursor = Cursor.from_plain(field(header, "cursor", dict), known)
    return settings, Share.checked(header.get("rank"), header.get("world_size"), settings), cursor


def _require_snapshot_names(*names: str | None) -> None:
    if not all(name is None or 0 < len(name) <= MAX_SNAPSHOT_LENGTH for name in names):
        raise ProtocolError("That is not the name of a snapshot.")


def _name(header: Header, name: str) -> str | None:
    value = header.get(name)
    return None if value is None else short_name(name, value)
