"""What a feeder and the supervisor say to each other."""

from pathlib import Path
from typing import Any, NamedTuple

from shardfeed.daemon.store.chunks import ReadChunk
from shardfeed.protocol.errors import ShardfeedError
from shardfeed.protocol.requests import ResolveRequest, TrainerReport
from shardfeed.protocol.settings import Settings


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


class Locate(NamedTuple):
    """Which objects make up this snapshot?"""

    settings: Settings
    snapshot: str


class LocateOutput(NamedTuple):
    """Which object is this version of an output, and how is it read?"""

    name: str
    version: str | None


class LocatedOutput(NamedTuple):
    key: str
    read_chunk: ReadChunk


class GetStatus(NamedTuple):
    pass


Question = ResolveRequest | Locate | LocateOutput | GetStatus


class Ask(NamedTuple):
    ticket: int
    question: Question


class Answer(NamedTuple):
    ticket: int
    value: Any
    error: ShardfeedError | None


class Events(NamedTuple):
    current: list[dict[str, Any]]


class DamageFound(NamedTuple):
    """A stored object was not as it should be."""


class Activity(NamedTuple):
    """Sent at the start, and then whenever there is news. Samples and bytes count from the last."""

    subscribers: list[TrainerReport]
    samples: int
    bytes: int
