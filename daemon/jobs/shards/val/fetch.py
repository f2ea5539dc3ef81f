"""Serves val.bin and val.json at any stored version, a chunk at a time. This runs in a feeder."""

import functools

from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.store.outputs import CHUNK_BYTES, Chunk, chunk_of
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.streams.validation.format import Manifest, val_json
from shardfeed.protocol.streams.validation.piece import Piece


def read_val_json_chunk(store: Store, key: str, offset: int) -> Chunk:
    return chunk_of(_val_json, store, key, offset)


def _val_json(store: Store, key: str) -> bytes:
    return val_json(version_of(key), store.read(key))


@functools.lru_cache(maxsize=2)
def _manifest(store: Store, key: str) -> Manifest:
    return Manifest.parse(store.read(key))


def read_val_bin_chunk(store: Store, key: str, offset: int) -> Chunk:
    manifest = _manifest(store, key)
    header, width, stop = manifest.header, manifest.encoding.width, offset + CHUNK_BYTES
    parts = [header[offset:stop]]
    for source in manifest.sources:
        start, end = len(header) + source.start * width, len(header) + source.end * width
        if offset <= start < stop:
            parts.append(Piece.parse(store.read(source.piece)).tokens[: stop - start])
        elif start < offset < end:  # the piece was verified when its first chunk was read
            with open(store.path(source.piece), "rb") as file:
                file.seek(offset - start)
                parts.append(file.read(min(end, stop) - offset))
    return Chunk(b"".join(parts), len(header) + manifest.tokens * width, manifest.sha256)
