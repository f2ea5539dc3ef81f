"""Any stored version of an output, a chunk at a time."""

import functools
import hashlib
from typing import NamedTuple

from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.streams.validation.manifest import Manifest, val_json
from shardfeed.protocol.streams.validation.piece import tokens_in

CHUNK_BYTES = 1 << 20


class Chunk(NamedTuple):
    data: bytes
    size: int
    sha256: str
    """Of the whole file."""


def read_chunk(store: Store, name: str, key: str, offset: int) -> Chunk:
    if name == "val.bin":
        return _val_chunk(store, _manifest(store, key), offset)
    whole = store.read(key)
    if name == "val.json":
        whole = val_json(version_of(key), whole)
    return Chunk(
        whole[offset : offset + CHUNK_BYTES], len(whole), hashlib.sha256(whole).hexdigest()
    )


@functools.lru_cache(maxsize=2)
def _manifest(store: Store, key: str) -> Manifest:
    return Manifest.parse(store.read(key))


def _val_chunk(store: Store, manifest: Manifest, offset: int) -> Chunk:
    header, width, stop = manifest.header, manifest.encoding.width, offset + CHUNK_BYTES
    parts = [header[offset:stop]]
    for source in manifest.sources:
        start, end = len(header) + source.start * width, len(header) + source.end * width
        if offset <= start < stop:
            parts.append(tokens_in(store.read(source.piece))[: stop - start])
        elif start < offset < end:  # it was verified with its first chunk
            with open(store.path(source.piece), "rb") as file:
                file.seek(offset - start)
                parts.append(file.read(min(end, stop) - offset))
    return Chunk(b"".join(parts), len(header) + manifest.tokens * width, manifest.sha256)
