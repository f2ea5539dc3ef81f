"""A corpus snapshot: the shards that token streams may read, in name order."""

from collections.abc import Iterable

import msgpack

from shardfeed.protocol.streams.tokens.shard import Shard


def pack_corpus(shards: Iterable[Shard]) -> bytes:
    packed: bytes = msgpack.packb(sorted(shards), unicode_errors="surrogateescape")
    return packed


def unpack_corpus(data: bytes) -> list[Shard]:
    return list(map(Shard._make, msgpack.unpackb(data, unicode_errors="surrogateescape")))
