"""A corpus snapshot: the shards that token streams may read, in name order."""

import functools
from collections.abc import Iterable, Sequence

import msgpack

from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.interface import Host
from shardfeed.protocol.streams.tokens.shard import Shard


def pack_corpus(shards: Iterable[Shard]) -> bytes:
    packed: bytes = msgpack.packb(sorted(shards), unicode_errors="surrogateescape")
    return packed


def unpack_corpus(data: bytes) -> list[Shard]:
    return list(map(Shard._make, msgpack.unpackb(data, unicode_errors="surrogateescape")))


def read_corpus(host: Host, snapshot: str) -> Sequence[Shard]:
    (stored,) = host.locate(snapshot)
    return _read(host.store_dir, stored.key)


@functools.lru_cache(maxsize=2)
def _read(store_dir: str, key: str) -> Sequence[Shard]:
    return tuple(unpack_corpus(read_object(store_dir, key)))
