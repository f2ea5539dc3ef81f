"""What a feeder and the supervisor say to each other."""

from pathlib import Path
from typing import Any, NamedTuple

from shardfeed.protocol.errors import ShardfeedError
from shardfeed.protocol.settings import Settings
from shardfeed.protocol.stamp import Stamp


class Door(NamedTuple):
    """A listening socket that the feeder inherited."""

    descriptor: int
    transport: str
    curve: bool


class Keys(NamedTuple):
    public: bytes
    secret: bytes
    allowed: frozenset[bytes]


class FeedOrder(NamedTuple):
    doors: tuple[Door, ...]
    keys: Keys | None
    state_dir: Path
    shards_dir: Path


class Resolve(NamedTuple):
    """Which snapshot does this segment read? With a run, the answer is pinned."""

    settings: Settings
    run: str | None = None
    epoch: int = 0
    round: int = 0


class Locate(NamedTuple):
    """Which objects make up this snapshot?"""

    settings: Settings
    snapshot: str


class LocateOutput(NamedTuple):
    name: str
    version: str | None


class GetStatus(NamedTuple):
    pass


Question = Resolve | Locate | LocateOutput | GetStatus
Located = list[tuple[str, Stamp]]


class Ask(NamedTuple):
    ticket: int
    question: Question


class Answer(NamedTuple):
    ticket: int
    value: Any
    error: ShardfeedError | None


class Events(NamedTuple):
    current: list[dict[str, Any]]


class Damage(NamedTuple):
    """A stored object was not as it should be."""


class Activity(NamedTuple):
    """The feeder's heartbeat. Samples and bytes count from its last one."""

    subscribers: list[dict[str, Any]]
    samples: int
    bytes: int


_OBJECT_KINDS = {"calibration": "calibration", "tokens": "corpus", "validation": "val"}


def keys_of(stream_kind: str, snapshot: str) -> list[str]:
    """A snapshot of several sets is their digests, joined by plus signs."""
    kind = _OBJECT_KINDS.get(stream_kind)
    return [f"{kind}/{digest}" for digest in snapshot.split("+")] if kind else []
