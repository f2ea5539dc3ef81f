"""The messages that open a stream and report on it. Each is written and read in one place."""

import math
from typing import NamedTuple, Self

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.messages import Header, count, field, optional, texts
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
    """Which snapshot does this segment read? With a run, the answer is pinned."""

    settings: Settings
    run: str | None = None
    epoch: int = 0
    round: int = 0

    def to_header(self) -> Header:
        return {**self._asdict(), "settings": self.settings.to_plain()}

    @classmethod
    def from_header(cls, header: Header) -> Self:
        run = header.get("run")
        return cls(
            settings_from_plain(field(header, "settings", dict)),
            None if run is None else short_name("run", run),
            count(header, "epoch"),
            count(header, "round"),
        )


class Resolved(NamedTuple):
    snapshot: str
    applied: list[str]
    """The names of the settings that the daemon went by. The first release names none."""

    def to_header(self) -> Header:
        return self._asdict()

    @classmethod
    def from_header(cls, header: Header) -> Self:
        return cls(field(header, "snapshot", str), texts(header, "applied"))


class SubscribeRequest(NamedTuple):
    settings: Settings
    share: Share
    cursor: Cursor
    snapshot: str
    """The cursor's own, or the one to read if it stands at a segment's start."""
    credit: int
    recover: bool
    shortcut: bool
    features: frozenset[str]
    """The features of the cursor that the client knows."""

    def to_header(self) -> Header:
        return {
            "settings": self.settings.to_plain(),
            "cursor": self.cursor.to_plain(),
            "snapshot": self.snapshot,
            "rank": self.share.rank,
            "world_size": self.share.world_size,
            "credit": self.credit,
            "recover": self.recover,
            "shortcut": self.shortcut,
            "features": sorted(self.features),
        }

    @classmethod
    def from_header(cls, header: Header) -> Self:
        settings = settings_from_plain(field(header, "settings", dict))
        cursor = Cursor.from_plain(field(header, "cursor", dict))
        snapshot = cursor.snapshot or field(header, "snapshot", str)
        if len(snapshot) > MAX_SNAPSHOT_LENGTH or cursor.snapshot == "":
            raise ProtocolError("That is not the name of a snapshot.")
        return cls(
            settings,
            Share.checked(header.get("rank"), header.get("world_size"), settings),
            cursor,
            snapshot,
            count(header, "credit"),
            recover=bool(optional(header, "recover", bool)),
            shortcut=bool(optional(header, "shortcut", bool)),
            features=frozenset(texts(header, "features")),
        )


class Opened(NamedTuple):
    cursor: Cursor
    warnings: list[str]
    sources: list[str]
    shortcut: Location | None
    """If given, no batches follow: the client reads the segment from there."""
    applied: list[str]
    """As in `Resolved`."""
    features: list[str]
    """The features of the cursor that the daemon knows."""

    def to_header(self) -> Header:
        return {**self._asdict(), "cursor": self.cursor.to_plain()}

    @classmethod
    def from_header(cls, header: Header) -> Self:
        return cls(
            Cursor.from_plain(field(header, "cursor", dict)),
            texts(header, "warnings"),
            texts(header, "sources"),
            optional(header, "shortcut", dict),
            texts(header, "applied"),
            texts(header, "features"),
        )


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
