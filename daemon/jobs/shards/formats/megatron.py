"""Megatron: headerless tokens in NAME.bin, described by NAME.idx."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.shards.layout import (
    Format,
    ShardFile,
    ShardLayout,
    bad_index,
    read_column,
)

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 1 << 18


def _companions(name: str) -> tuple[str, ...]:
    stem, dot, _ = name.rpartition(".")
    return (f"{stem}.idx", f"{stem}.IDX") if dot and "/" not in name[len(stem) :] else ()


@dataclass(frozen=True)
class _Index:
    path: Path
    width: int
    sequences: int
    bounds: int

    def offsets(self, first: int, length: int) -> NDArray[np.int64]:
        return read_column(self.path, "<i8", _HEADER.size + 4 * self.sequences + 8 * first, length)

    def document_bounds(self, first: int, length: int) -> NDArray[np.int64]:
        return read_column(self.path, "<i8", _HEADER.size + 12 * self.sequences + 8 * first, length)

    def check(self, file: ShardFile) -> int:
        """Check every entry, and return how many bytes the sequences cover."""
        end = 0
        for first in range(0, self.sequences, _CHUNK):
            length = min(_CHUNK, self.sequences - first)
            sizes = read_column(self.path, "<i4", _HEADER.size + 4 * first, length) * self.width
            ends = end + np.cumsum(sizes)
            wrong = np.flatnonzero((sizes < 0) | (self.offsets(first, length) != ends - sizes))
            if len(wrong):
                cause = "its offsets go backwards, overflowed, or do not follow from its lengths"
                raise bad_index(self.path, cause, f"sequence {first + wrong[0]:,}")
            end = int(ends[-1])
            file.tick()
        for first in range(0, self.bounds, _CHUNK):
            bounds = self.document_bounds(first, min(_CHUNK + 1, self.bounds - first))
            if bounds[0] < 0 or (np.diff(bounds) < 0).any() or bounds.max() > self.sequences:
                raise bad_index(self.path, "its document bounds go backwards or past its sequences")
            file.tick()
        return end

    def documents(self, tokens: int) -> Iterator[tuple[int, int]]:
        def edges() -> Iterator[int]:
            for first in range(0, self.bounds, 1024):
                for at in self.document_bounds(first, min(1024, self.bounds - first)).tolist():
                    yield (
                        int(self.offsets(at, 1)[0]) // self.width if at < self.sequences else tokens
                    )

        return pairwise(edges())


def _recognise(file: ShardFile) -> ShardLayout | None:
    paths = (file.path.with_name(name) for name in _companions(file.path.name))
    if (path := next((path for path in paths if path.is_file()), None)) is None:
        return None
    with open(path, "rb") as stream:
        start = stream.read(_HEADER.size)
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise bad_index(path, "it does not start like a Megatron index")
    size = path.stat().st_size
    _, version, code, sequences, bounds = _HEADER.unpack(start.ljust(_HEADER.size, b"\0"))
    if size < (expected := _HEADER.size + 12 * sequences + 8 * bounds):
        raise bad_index(path, f"it is cut short: it has {size:,} bytes and needs {expected:,}")
    if version != 1:
        raise bad_index(path, f"it has version {version}, and only version 1 is known")
    if code not in _DTYPES:
        raise bad_index(path, f"its dtype code is {code}, which is not an integer type")
    dtype = np.dtype(_DTYPES[code])
    index = _Index(path, dtype.itemsize, sequences, bounds)
    file.require_indexed(path, index.check(file))
    tokens = file.size // dtype.itemsize
    return ShardLayout("Megatron", dtype, 0, tokens, lambda: index.documents(tokens))


FORMAT = Format(priority=11, recognise=_recognise, companions=_companions)
