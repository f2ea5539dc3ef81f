"""An output as `fetch` sends it: a chunk at a time, at any stored version."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from shardfeed.daemon.store.objects import Store

CHUNK_BYTES = 1 << 20


class Chunk(NamedTuple):
    data: bytes
    size: int
    sha256: str
    """Like `size`, of the whole file."""


ReadChunk = Callable[[Store, str, int], Chunk]
"""From the key of a version, and an offset. It runs in a feeder, so it must pickle."""


def chunk_of(whole: bytes, offset: int) -> Chunk:
    data = whole[offset : offset + CHUNK_BYTES]
    return Chunk(data, len(whole), hashlib.sha256(whole).hexdigest())


def read_object_chunk(store: Store, key: str, offset: int) -> Chunk:
    """For an output that is a copy of one object."""
    return chunk_of(store.read(key), offset)
