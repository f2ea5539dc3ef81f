"""Where a shard's documents begin, found one block of tokens at a time.

Every token belongs to some document. So the fragment at either end of a shard that was cut by size is
one, and so are any tokens that the shard's own index leaves between two of its entries.
"""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from shardfeed.daemon.jobs.shards.contents.head import listed_documents
from shardfeed.daemon.jobs.shards.contents.layout import ShardFile, ShardLayout
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.shuffle import Ints

_BOUNDS_AT_ONCE = 1 << 13
_SAMPLE_TOKENS = 1 << 18
_PAIRED_SHARE, _FEWEST_PAIRS = 0.9, 8


class Beginnings:
    """The beginnings in one shard. Its blocks must be asked for in order."""

    def __init__(self, file: ShardFile, layout: ShardLayout, separator: Separator) -> None:
        self._separator = separator
        listed = listed_documents(file, layout, separator.token)
        self._listed = _ListedBounds(listed()) if listed else None
        self._is_paired = not listed and _is_paired(file, layout, separator.token)
        self.follow_separators = not self._is_paired
        """Whether the beginnings so far are those that the separators give by the usual rule."""

    def in_block(self, marks: Ints, first: int, stop: int) -> Ints:
        """Return the beginnings from `first` to `stop`, other than the shard's own start.

        `marks` has the offsets of the separators in that range, and in at least two tokens before it.
        """
        usual = _within(marks if self._separator.is_before else marks + 1, first, stop)
        if self._listed:
            listed = _within(self._listed.before(stop), first, stop)
            self.follow_separators &= np.array_equal(listed, usual)
            return listed
        if self._is_paired:
            opens = (np.diff(marks, prepend=-2) == 1) | (marks == 0)
            # A document begins at a separator that opens it, and after one that closes the last.
            return _within(np.unique(np.where(opens, marks, marks + 1)), first, stop)
        return usual

    def finish(self) -> None:
        """Read the rest of the shard's own index, so that a fault in it is found."""
        if self._listed:
            self._listed.before(np.iinfo(np.int64).max)


class _ListedBounds:
    def __init__(self, documents: Iterator[tuple[int, int]]) -> None:
        self._bounds, self._waiting = chain.from_iterable(documents), np.empty(0, np.int64)

    def before(self, stop: int) -> Ints:
        """Return the distinct bounds below `stop` that no earlier call has returned."""
        parts = [self._waiting]
        while not len(parts[-1]) or parts[-1][-1] < stop:
            if not len(more := np.fromiter(islice(self._bounds, _BOUNDS_AT_ONCE), np.int64)):
                break
            parts.append(more)
        bounds = np.unique(np.concatenate(parts)) if len(parts) > 1 else self._waiting
        taken, self._waiting = np.split(bounds, [bounds.searchsorted(stop)])
        return taken


def _within(offsets: Ints, first: int, stop: int) -> Ints:
    low, high = offsets.searchsorted([max(1, first), stop])
    return offsets[low:high]


def _is_paired(file: ShardFile, layout: ShardLayout, separator: int) -> bool:
    """Return whether the separator both opens and closes each document, and so comes in pairs."""
    is_mark = file.read(layout, 0, _SAMPLE_TOKENS) == separator
    starts, stops = np.flatnonzero(np.diff(is_mark, prepend=False, append=False)).reshape(-1, 2).T
    lengths = (stops - starts)[(starts > 0) & (stops < len(is_mark))]
    if np.count_nonzero(lengths == 2) < _PAIRED_SHARE * len(lengths):
        return False
    ends = file.read(layout, layout.tokens - 2, layout.tokens) == separator
    if is_mark[:1].any():
        return len(lengths) > 0 or bool(ends[-1])
    # A shard that was cut by size can begin within a document. One that also ends in a pair was not
    # cut, and closes each document twice.
    return len(lengths) >= _FEWEST_PAIRS and not ends.all()
