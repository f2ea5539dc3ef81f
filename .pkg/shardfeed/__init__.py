"""shardfeed: exact, resumable batches from a daemon that watches your data."""

from shardfeed.clients.batch import Batch, BatchInfo
from shardfeed.clients.client import Client
from shardfeed.clients.documents import cu_seqlens
from shardfeed.clients.events import Event
from shardfeed.clients.stream import Stream
from shardfeed.protocol.errors import (
    AccessError,
    NotReadyError,
    ProtocolError,
    RejectedInputError,
    ShardChangedError,
    ShardfeedError,
    SnapshotGoneError,
    StateError,
    StreamExhaustedError,
    UnknownNameError,
    UnreachableError,
    UsageError,
    VersionMismatchError,
)

__all__ = [
    "AccessError",
    "Batch",
    "BatchInfo",
    "Client",
    "Event",
    "NotReadyError",
    "ProtocolError",
    "RejectedInputError",
    "ShardChangedError",
    "ShardfeedError",
    "SnapshotGoneError",
    "StateError",
    "Stream",
    "StreamExhaustedError",
    "UnknownNameError",
    "UnreachableError",
    "UsageError",
    "VersionMismatchError",
    "cu_seqlens",
]
