"""Counting what a corpus holds, from the shards' indexes alone. No shard is read."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardfeed.daemon.corpus.hashes import Documents, Hashes, are_among
from shardfeed.daemon.corpus.index_file import IndexFile, in_chunks
from shardfeed.protocol.streams.packing import packed_rows
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.shard import Shard

_HASHES_AT_ONCE = 1 << 23
"""A corpus with more documents is searched for duplicates in several sweeps, to bound the memory."""
_BUCKETS = 64


@dataclass
class Lengths:
    """A histogram. Bucket n counts the lengths that have n binary digits."""

    counts: Ints = field(default_factory=lambda: np.zeros(_BUCKETS, np.int64))
    total: int = 0
    longest: int = 0

    def add(self, lengths: Ints) -> None:
        self.counts += np.bincount(np.frexp(lengths)[1], minlength=_BUCKETS)
        self.total += int(lengths.sum())
        self.longest = max(self.longest, int(lengths.max(initial=0)))

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    def buckets(self) -> Iterator[tuple[int, int, int]]:
        """Yield each bucket's least length, greatest length and count, from the first used to the last."""
        used = np.flatnonzero(self.counts).tolist()
        for digits in range(used[0], used[-1] + 1) if used else ():
            yield (1 << digits) // 2, (1 << digits) - 1, self.counts.item(digits)


@dataclass
class RowCensus:
    """What rows of one length do to the documents that are trained on."""

    documents: int = 0
    cut_by_windows: int = 0
    split_by_packing: int = 0
    packed_rows: int = 0
    packed_tokens: int = 0


@dataclass
class SourceCensus:
    shards: int = 0
    tokens: int = 0
    duplicates: int = 0
    """The documents that equal an earlier one of any source. Shards count in the order of their names."""
    validation_copies: int = 0
    lengths: Lengths = field(default_factory=Lengths)
    rows: RowCensus = field(default_factory=RowCensus)


@dataclass(frozen=True)
class Validation:
    """The documents that are held out, and where their originals lie."""

    hashes: Hashes
    taken: Mapping[str, int]
    """The number of documents that val.bin has from each source."""
    matched: Collection[str]
    """The shards that val.bin may take from. It takes from the heads of a source's first ones."""
    reserved: Collection[str]


class Census:
    """`sources` names the source of each shard. `tell` hears what is being done, and how far that is."""

    def __init__(
        self,
        store_dir: str,
        shards: Sequence[Shard],
        sources: Sequence[str],
        tell: Callable[[str, int, int], None],
    ) -> None:
        self._store_dir, self._tell = store_dir, tell
        self._shards = list(zip(shards, sources, strict=True))

    def take(self, validation: Validation, seq_len: int | None) -> dict[str, SourceCensus]:
        by_source = {source: SourceCensus() for _, source in self._shards}
        left = dict(validation.taken)
        for shard, source, index in self._indexes("counting documents"):
            census, originals = by_source[source], 0
            if shard.name in validation.reserved:
                originals = len(index.documents)
            if shard.name in validation.matched:
                taken = min(left.get(source, 0), len(index.overlapping(0, shard.held_out)))
                originals, left[source] = max(originals, taken), left.get(source, 0) - taken
            census.shards += 1
            census.tokens += shard.tokens
            for documents in in_chunks(index.documents):
                census.lengths.add(documents["stop"] - documents["start"])
            for documents in in_chunks(index.documents[originals:]):
                census.validation_copies += int(
                    are_among(documents["hash"], validation.hashes).sum()
                )
            if seq_len:
                trained = index.overlapping(shard.held_out, shard.tokens)
                _count_rows(census.rows, trained, shard.held_out, validation.hashes, seq_len)
        self._count_duplicates(by_source)
        return by_source

    def _count_duplicates(self, by_source: dict[str, SourceCensus]) -> None:
        """Each sweep takes the hashes with one remainder, and finds those among them that repeat."""
        numbers = {source: number for number, source in enumerate(by_source)}
        sweeps = -(-sum([one.lengths.count for one in by_source.values()]) // _HASHES_AT_ONCE)
        for sweep in range(sweeps):
            parts, owners = [], []
            for _, source, index in self._indexes("looking for copies", sweep, sweeps):
                for documents in in_chunks(index.documents):
                    own = documents["hash"][(documents["hash"] >> 1) % sweeps == sweep]
                    distinct = np.unique(own)  # a document's copies then take no room
                    by_source[source].duplicates += len(own)
                    parts.append(distinct)
                    owners.append(np.full(len(distinct), numbers[source], np.int32))
            _, firsts = np.unique(np.concatenate(parts), return_index=True)
            originals = np.bincount(np.concatenate(owners)[firsts], minlength=len(numbers))
            for census, count in zip(by_source.values(), originals.tolist(), strict=True):
                census.duplicates -= count

    def _indexes(
        self, doing: str, sweep: int = 0, sweeps: int = 1
    ) -> Iterator[tuple[Shard, str, IndexFile]]:
        count = len(self._shards)
        for done, (shard, source) in enumerate(self._shards, sweep * count):
            self._tell(doing, done, sweeps * count)
            yield shard, source, IndexFile(self._store_dir, shard.index_version)


def _count_rows(
    rows: RowCensus, documents: Documents, first: int, held_out: Hashes, seq_len: int
) -> None:
    """Add one shard's documents to `rows`. Its windows begin at the token `first`."""

    def bounds() -> Iterator[Ints]:
        for chunk in in_chunks(documents):
            trained = chunk[~are_among(chunk["hash"], held_out)]
            yield np.stack([np.maximum(trained["start"], first), trained["stop"]], axis=1)

    for starts, stops in map(np.transpose, bounds()):
        rows.documents += len(starts)
        rows.cut_by_windows += int(
            ((starts - first) % seq_len + stops - starts > seq_len + 1).sum()
        )
        rows.split_by_packing += int((stops - starts > seq_len + 1).sum())
    for runs in packed_rows(bounds(), seq_len):
        rows.packed_rows += len(runs.counts)
        rows.packed_tokens += int(runs.lengths.sum())
