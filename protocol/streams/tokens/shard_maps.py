"""Copying a group of rows out of mapped shards, with one system call in place of one for each row.

No code ever reads a shard's map itself, since that would raise SIGBUS if the file had been cut. Whenever
anything is in doubt, the copy is given up, and the rows are read with `pread`, which gives the right error.
"""

import os
import resource
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import ShardfeedError
from shardfeed.protocol.files import Stamp, stamp_at, stamp_of
from shardfeed.protocol.maps import Region, can_copy_ranges, copy_ranges
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.shard import Shard, ShardFolder
from shardfeed.protocol.streams.tokens.shard_table import ShardTable

_MOST_SHARDS = 4096
"""A process may have only 65,530 maps by default, and each shard takes up to three."""


@dataclass(frozen=True)
class _MappedShard:
    region: Region
    stamp: Stamp
    """The file's stamp when it was last found to be this shard."""


_in_use: WeakValueDictionary[tuple[str, Shard], _MappedShard] = WeakValueDictionary()
"""A round takes over the last round's maps, whose pages are faulted in."""


class ShardMaps:
    """The maps of a round's shards. Each is made when a row first needs it. Threads may share this."""

    def __init__(self, folder: ShardFolder, table: ShardTable) -> None:
        self._folder, self._table = folder, table
        self.is_usable = _suit_maps(table)
        self._maps = [_in_use.get((folder.path, one)) for one in table] if self.is_usable else []

    def copy(
        self, entries: Ints, starts: Ints, lengths: Ints, places: Ints, into: NDArray[np.uint8]
    ) -> bool:
        """Copy ranges of the entries' files to their rising `places`, and return whether that worked.

        All three count bytes. Zeros fill the gaps between the ranges.
        """
        distinct = np.flatnonzero(np.bincount(entries)).tolist()
        try:
            maps = [self._maps[entry] or self._renewed(entry) for entry in distinct]
        except _CannotMapError:
            self.is_usable = False
            return False
        bases = np.empty(len(self._maps), np.int64)
        bases[distinct] = [one.region.address + one.region.offsets[0] for one in maps]
        stamps, addresses = [one.stamp for one in maps], bases[entries] + starts
        gaps = places - np.cumsum(lengths) + lengths
        if gaps[-1]:
            gaps = np.diff(gaps, prepend=0)
            zeros, at = np.zeros(gaps.max(), np.uint8), np.flatnonzero(gaps)
            addresses, lengths = (
                np.insert(addresses, at, zeros.ctypes.data),
                np.insert(lengths, at, gaps[at]),
            )
        is_sound = copy_ranges(addresses, lengths, into)
        for entry, stamp in zip(distinct, stamps, strict=True):
            if stamp_at(f"{self._folder.path}/{self._table[entry].name}") != stamp:
                is_sound = False
                with suppress(ShardfeedError, _CannotMapError):  # `pread` meets the same fault
                    self._renewed(entry)
        return is_sound

    def _renewed(self, entry: int) -> _MappedShard:
        """Check the entry's file, and map it unless that same file is mapped already."""
        shard = self._table[entry]
        earlier = _in_use.get(key := (self._folder.path, shard))

        def map_file(descriptor: int) -> _MappedShard:
            stamp = stamp_of(os.fstat(descriptor))
            if earlier and earlier.stamp.inode == stamp.inode:
                return _MappedShard(earlier.region, stamp)
            try:
                (region := Region([shard.start + shard.nbytes])).map(0, descriptor)
                region.expect_random_reads()
            except OSError:  # some file systems in user space cannot be mapped
                raise _CannotMapError from None
            return _MappedShard(region, stamp)

        mapped = self._maps[entry] = _in_use[key] = self._folder.from_file(shard, map_file)
        return mapped


class _CannotMapError(Exception):
    """The system will not map a shard."""


def _suit_maps(table: ShardTable) -> bool:
    """Return whether to map these shards. If they are larger than memory, most reads are cold."""
    if (
        len(table) > _MOST_SHARDS
        or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    ):
        return False
    if not can_copy_ranges() or len({shard.dtype for shard in table}) != 1:
        return False
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return sum([shard.nbytes for shard in set(table)]) <= memory
