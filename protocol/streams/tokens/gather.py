"""Reading ranges of many shards' tokens into rows."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import RejectedInputError
from shardfeed.protocol.streams.read_ahead import ColdProbe
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.shard import TOKEN_BYTES, Shard, ShardFolder
from shardfeed.protocol.streams.tokens.shard_maps import ShardMaps
from shardfeed.protocol.streams.tokens.shard_table import ShardTable

Rows = NDArray[np.integer]
_RANGES_PER_SAMPLE = 64


class Ranges(NamedTuple):
    """The tokens that fill some rows. Each field has one entry for each range, and counts in tokens."""

    entries: Ints
    """The index of the range's shard in the ledger. All the ranges of a row are of one shard."""
    starts: Ints
    lengths: Ints
    places: Ints
    """Where the range goes in the flat rows."""


class Gatherer:
    """Fills one rank's rows, a group at a time. It reuses its buffers, to save page faults."""

    def __init__(self, folder: ShardFolder, table: ShardTable, maps: ShardMaps, width: int) -> None:
        self._folder, self._table, self._maps, self._width = folder, table, maps, width
        self._probe = ColdProbe()
        self._are_cold: deque[bool] = deque()
        """For each group that has been announced and not yet read, whether it comes from the disk."""
        self._buffers: dict[str, Rows] = {}

    def announce(self, ranges: Ranges) -> None:
        """Have the kernel start to fetch these ranges, unless they seem to be in memory."""

        def touch(index: int) -> None:
            shard = self._table[ranges.entries.item(index)]
            self._folder.touch(
                shard, shard.start + ranges.starts.item(index) * TOKEN_BYTES[shard.dtype]
            )

        is_cold = self._probe.is_cold(touch, range(0, len(ranges.entries), _RANGES_PER_SAMPLE))
        self._are_cold.append(is_cold)
        if is_cold:
            order = np.lexsort([ranges.starts, ranges.entries])
            for shard, starts, lengths, _ in self._by_shard(ranges, order):
                self._folder.will_read(shard, zip(starts, lengths, strict=True))

    def read(self, ranges: Ranges, rows: int) -> Rows:
        """Return the rows of the next group that was announced. They last until the next call.

        Their type holds every shard's ids. What no range fills has any value.
        """
        entries = np.zeros(rows, np.int64)
        entries[ranges.places // self._width] = ranges.entries
        is_cold = self._are_cold.popleft()
        if self._maps.is_usable and len(ranges.entries) and not is_cold:
            buffer = self._buffer(self._table[0].dtype, rows)
            if self._maps.copy(*self._in_bytes(ranges), buffer.reshape(-1).view(np.uint8)):
                return self._checked(buffer, entries)
        dtypes: set[str] = set()
        order = np.argsort(ranges.entries, kind="stable")
        for shard, starts, lengths, places in self._by_shard(ranges, order):
            self._folder.read(
                shard, self._buffer(shard.dtype, rows).data.cast("B"), starts, lengths, places
            )
            dtypes.add(shard.dtype)
        if len(dtypes) == 1:
            return self._checked(self._buffer(dtypes.pop(), rows), entries)
        mixed = np.zeros((rows, self._width), np.int32)
        row_dtypes = np.array([self._table[entry].dtype for entry in entries.tolist()])
        for dtype in dtypes:
            own = np.flatnonzero(row_dtypes == dtype)
            mixed[own] = self._checked(self._buffers[dtype][own], entries[own])
        return mixed

    def _buffer(self, dtype: str, rows: int) -> Rows:
        if len(self._buffers.get(dtype, ())) < rows:
            self._buffers[dtype] = np.zeros((rows, self._width), dtype)
        return self._buffers[dtype][:rows]

    def _in_bytes(self, ranges: Ranges) -> Ranges:
        """Return the ranges with each start as an offset in its file, and all else in bytes too."""
        entries, starts, lengths, places = ranges
        headers, widths = (column[entries] for column in self._table.file_layouts)
        return Ranges(entries, headers + starts * widths, lengths * widths, places * widths)

    def _by_shard(
        self, ranges: Ranges, order: Ints
    ) -> Iterator[tuple[Shard, list[int], list[int], list[int]]]:
        """Yield each shard with the columns of its ranges, in bytes. `order` sorts the ranges by shard."""
        ordered = np.stack(self._in_bytes(ranges)).take(order, axis=1)
        entries, starts, lengths, places = ordered.tolist()
        firsts = np.flatnonzero(np.diff(ordered[0], prepend=-1)).tolist()
        for a, b in pairwise([*firsts, len(entries)]):
            yield self._table[entries[a]], starts[a:b], lengths[a:b], places[a:b]

    def _checked(self, rows: Rows, entries: Ints) -> Rows:
        may_be_no_ids = rows.itemsize > 2 or rows.dtype.kind == "i"
        for index in (rows.argmin(), rows.argmax()) if may_be_no_ids else ():
            if not 0 <= (value := rows.item(index)) < 1 << 31:
                shard = self._table[entries.item(index // self._width)]
                raise RejectedInputError(
                    f"The shard {shard.name} holds {value}, which is not a token id. "
                    "Check shards.dtype, or write the shard again."
                )
        return rows
