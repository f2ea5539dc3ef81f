"""Writing documents in Megatron's format, under temporary names, and putting those files in place."""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from shardfeed.daemon.file_io import digest_of_file
from shardfeed.daemon.jobs.text.documents import Documents
from shardfeed.daemon.jobs.text.receipt import MadeFile
from shardfeed.protocol.files import (
    Audience,
    create_for,
    sync_folder,
    sync_to_disk,
    temporary_beside,
)

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {"uint16": ("<u2", 8), "uint32": ("<i4", 4)}
"""Megatron's type and its code for each `shards.dtype`. It has no uint32, and no id needs the last bit."""
_ENTRIES_AT_ONCE = 1 << 18


class ShardPaths(NamedTuple):
    shard: Path
    megatron_index: Path
    mask: Path


class Draft(NamedTuple):
    """A shard that has been written whole, and is not yet in place."""

    documents: int
    tokens: int
    files: dict[str, MadeFile]


def write_draft(
    paths: ShardPaths, batches: Iterable[Documents], dtype: str, audience: Audience
) -> Draft:
    stored, code = _DTYPES[dtype]
    documents = tokens = masked = 0
    with (
        _temporary(paths.shard, audience) as shard,
        _temporary(paths.megatron_index, audience) as index,
        _temporary(paths.mask, audience) as mask,
    ):
        index.seek(_HEADER.size)
        for batch in batches:
            shard.write(batch.ids.astype(stored).data)
            index.write(batch.lengths.astype("<i4").data)
            if batch.mask is not None:
                _write_ones(mask, tokens - masked)
                mask.write(batch.mask.data)
                masked = tokens + len(batch.ids)
            documents, tokens = documents + len(batch.lengths), tokens + len(batch.ids)
        if masked:
            _write_ones(mask, tokens - masked)
        _finish_index(index, temporary_beside(paths.megatron_index), documents, stored, code)
    made = paths[: 3 if masked else 2] if documents else ()
    return Draft(
        documents, tokens, {path.name: _made_file(temporary_beside(path)) for path in made}
    )


def put_in_place(paths: ShardPaths, draft: Draft) -> None:
    """Replace the shard's files. At no moment is a shard there beside another one's index or mask."""
    for path in paths:
        path.unlink(missing_ok=True)
    for path in reversed(paths):
        if path.name in draft.files:
            os.replace(temporary_beside(path), path)
    sync_folder(paths.shard.parent)


def remove_draft(paths: ShardPaths) -> None:
    for path in paths:
        with suppress(OSError):
            temporary_beside(path).unlink()


@contextmanager
def _temporary(path: Path, audience: Audience) -> Iterator[BinaryIO]:
    temporary = temporary_beside(path)
    temporary.unlink(missing_ok=True)
    with open(create_for(temporary, audience), "wb") as file:
        yield file
        if file.tell():
            file.flush()
            sync_to_disk(file.fileno())


def _write_ones(mask: BinaryIO, count: int) -> None:
    for first in range(0, count, _ENTRIES_AT_ONCE):
        mask.write(b"\1" * min(_ENTRIES_AT_ONCE, count - first))


def _finish_index(index: BinaryIO, path: Path, documents: int, stored: str, code: int) -> None:
    """After the lengths that `index` has, write the offsets and the documents' bounds. Add the header."""
    index.flush()
    end = 0
    for first in range(0, documents, _ENTRIES_AT_ONCE):
        count = min(_ENTRIES_AT_ONCE, documents - first)
        lengths = np.fromfile(path, "<i4", count, offset=_HEADER.size + 4 * first)
        sizes = lengths.astype("<i8") * np.dtype(stored).itemsize
        index.write((end + np.cumsum(sizes) - sizes).data)
        end += int(sizes.sum())
    for first in range(0, documents + 1, _ENTRIES_AT_ONCE):
        index.write(
            np.arange(first, min(first + _ENTRIES_AT_ONCE, documents + 1), dtype="<i8").data
        )
    index.seek(0)
    index.write(_HEADER.pack(_MAGIC, _VERSION, code, documents, documents + 1))


def _made_file(path: Path) -> MadeFile:
    status = path.stat()
    return MadeFile(status.st_size, status.st_mtime_ns, digest_of_file(path))
