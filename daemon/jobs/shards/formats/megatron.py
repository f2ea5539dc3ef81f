"""Megatron, GPT-NeoX and fairseq: headerless tokens in NAME.bin, described by NAME.idx.

The index has each sequence's length and offset, and then the sequences at which documents begin.
fairseq writes neither those bounds nor their count, and NeoX's merger leaves them as [0]. Each
sequence is then a document.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.shards.contents.layout import (
    Format,
    ShardFile,
    ShardLayout,
    bad_index_error,
    read_column,
)
from shardfeed.daemon.jobs.shards.contents.lookalikes import refuse_floats
from shardfeed.daemon.problems import InputError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FLOAT_CODES = 6, 7
"""The dtype codes of float32 and float64. The writers do not agree on which is which."""
_FAIRSEQ_HEADER_BYTES = _HEADER.size - 8
_FAIRSEQ_DTYPES = _DTYPES | {9: "<u4", 10: "<u8"}
_UNREAD_INDEXES = {
    b"TNTIDX\0\0": 'a "lazy" or "cached" index of fairseq or Megatron',
    b"HUFFIDX\0": 'a "huffman" index of fairseq',
}
_CHUNK = 1 << 18


def _companions(name: str) -> tuple[str, ...]:
    stem, dot, _ = name.rpartition(".")
    return (f"{stem}.idx", f"{stem}.IDX") if dot and "/" not in name[len(stem) :] else ()


@dataclass(frozen=True)
class _Index:
    path: Path
    header_bytes: int
    width: int
    sequences: int
    bounds: int
    """The number of document bounds in the index."""

    def offsets(self, first: int, length: int) -> NDArray[np.int64]:
        return read_column(
            self.path, "<i8", self.header_bytes + 4 * self.sequences + 8 * first, length
        )

    def document_bounds(self, first: int, length: int) -> NDArray[np.int64]:
        start = self.header_bytes + 12 * self.sequences
        return read_column(self.path, "<i8", start + 8 * first, length)

    def check(self, file: ShardFile) -> int:
        """Check every entry, and return how many bytes the sequences cover."""
        end = 0
        for first in range(0, self.sequences, _CHUNK):
            length = min(_CHUNK, self.sequences - first)
            sizes = (
                read_column(self.path, "<i4", self.header_bytes + 4 * first, length) * self.width
            )
            ends = end + np.cumsum(sizes)
            wrong = np.flatnonzero((sizes < 0) | (self.offsets(first, length) != ends - sizes))
            if len(wrong):
                cause = "its offsets go backwards, overflowed, or do not follow from its lengths"
                raise bad_index_error(self.path, cause, f"sequence {first + wrong[0]:,}")
            end = int(ends[-1])
            file.tick()
        for first in range(0, self.bounds, _CHUNK):
            bounds = self.document_bounds(first, min(_CHUNK + 1, self.bounds - first))
            if bounds[0] < 0 or (np.diff(bounds) < 0).any() or bounds.max() > self.sequences:
                raise bad_index_error(
                    self.path, "its document bounds go backwards or past its sequences"
                )
            file.tick()
        return end

    def documents(self, tokens: int) -> Iterator[tuple[int, int]]:
        return pairwise(
            self._document_edges(tokens) if self.bounds > 1 else self._sequence_edges(tokens)
        )

    def _sequence_edges(self, tokens: int) -> Iterator[int]:
        for first in range(0, self.sequences, 1024):
            offsets = self.offsets(first, min(1024, self.sequences - first))
            yield from (offsets // self.width).tolist()
        yield tokens

    def _document_edges(self, tokens: int) -> Iterator[int]:
        offsets, first_held = np.empty(0, np.int64), 0
        for first in range(0, self.bounds, 1024):
            for at in self.document_bounds(first, min(1024, self.bounds - first)).tolist():
                if at == self.sequences:
                    yield tokens
                    continue
                if at >= first_held + len(offsets):
                    offsets, first_held = self.offsets(at, min(1024, self.sequences - at)), at
                yield int(offsets[at - first_held]) // self.width


def _recognise(file: ShardFile) -> ShardLayout | None:
    paths = (file.path.with_name(name) for name in _companions(file.path.name))
    if (path := next((path for path in paths if path.is_file()), None)) is None:
        return None
    with open(path, "rb") as stream:
        start = stream.read(_HEADER.size)
    if what := _UNREAD_INDEXES.get(start[:8]):
        remedy = "Write the dataset again with `--dataset-impl mmap`"
        raise InputError(path, f"it is {what}, which shardfeed does not read", remedy)
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise bad_index_error(path, "it does not start like a Megatron index")
    size = path.stat().st_size
    _, version, code, sequences, bounds = _HEADER.unpack(start.ljust(_HEADER.size, b"\0"))
    name, header_bytes, dtypes = "Megatron", _HEADER.size, _DTYPES
    if size == _FAIRSEQ_HEADER_BYTES + 12 * sequences:
        name, header_bytes, dtypes, bounds = "fairseq", _FAIRSEQ_HEADER_BYTES, _FAIRSEQ_DTYPES, 0
    if size < (expected := header_bytes + 12 * sequences + 8 * bounds):
        raise bad_index_error(
            path, f"it is cut short: it has {size:,} bytes and needs {expected:,}"
        )
    if version != 1:
        raise bad_index_error(path, f"it has version {version}, and only version 1 is known")
    if code in _FLOAT_CODES:
        refuse_floats(file, 0, "<f8", "<f4")
    if code not in dtypes:
        raise bad_index_error(path, f"its dtype code is {code}, which is not an integer type")
    dtype = np.dtype(dtypes[code])
    index = _Index(path, header_bytes, dtype.itemsize, sequences, bounds)
    file.require_indexed(path, index.check(file))
    tokens = file.size // dtype.itemsize
    return ShardLayout(name, dtype, 0, tokens, lambda: index.documents(tokens))


FORMAT = Format(priority=11, recognise=_recognise, companions=_companions)
