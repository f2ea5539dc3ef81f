"""The files that a feeder reads for a round: the corpus, which shards it may open, and how they grew."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from shardfeed.daemon.corpus.hashes import IDS
from shardfeed.daemon.corpus.index_file import BLOCK_TOKENS, IndexFile
from shardfeed.daemon.corpus.snapshot import Corpus, CorpusFacts
from shardfeed.daemon.feeder.segments.interface import Host
from shardfeed.protocol.errors import NotReadyError, ProtocolError, ShardChangedError
from shardfeed.protocol.objects import read_object, versions_in
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.names import (
    MAX_SHARD_NAME_LENGTH,
    is_shard_name,
    is_visible,
    may_match,
)
from shardfeed.protocol.streams.tokens.settings import TokenSettings, names_read
from shardfeed.protocol.streams.tokens.shard import Shard, folder_at, prefix_bytes


def read_corpus(host: Host, snapshot: str) -> Corpus:
    """Return a snapshot's corpus. A snapshot's name is the corpus's version, and then that of val.bin."""
    versions = versions_in(snapshot)
    (stored,) = host.locate(versions[0] if len(versions) == 2 else snapshot)
    return _parsed(host.store_dir, stored.key)


def validation_in(host: Host, snapshot: str) -> str:
    """Return the version of val.bin that a snapshot holds out, if any. Raise if the store lacks it."""
    for version in versions_in(snapshot)[1:]:
        host.locate(version, "val")
        return version
    return ""


@functools.lru_cache(maxsize=2)
def _parsed(store_dir: str, key: str) -> Corpus:
    return Corpus.parse(read_object(store_dir, key))


class FileGrowth:
    """Tells whether one shard is another that has grown, by reading the larger one's file.

    A shard that has both grown and been renamed can be known only by its beginning. The daemon remembers
    a digest of each shard's beginning, so that not every new file is tried against every shard that has
    gone. That only saves time: without those digests the answers are the same.
    """

    def __init__(self, settings: TokenSettings, host: Host) -> None:
        self._settings, self._host, self._folder = settings, host, folder_at(host.shards_dir)

    def has_grown(self, before: Shard, now: Shard) -> bool:
        if now.tokens <= before.tokens or (now.dtype, now.start) != (before.dtype, before.start):
            return False
        if self._digests(now, [before.nbytes]) != [before.digest]:
            return False
        return (
            not (before.index_version and now.index_version)
            or self._digest_of_start(now, before.tokens) == before.full_digest
        )

    def candidates(self, gone: Sequence[Shard], new: Sequence[Shard]) -> Iterator[list[int]]:
        prefixes = self._host.look_up([shard.digest for shard in gone])
        by_length: defaultdict[int, dict[str, list[int]]] = defaultdict(dict)
        for index, shard in enumerate(gone):
            if prefix := prefixes.get(shard.digest):
                by_length[prefix_bytes(shard.nbytes)].setdefault(prefix, []).append(index)
            else:
                by_length[shard.nbytes].setdefault(shard.digest, []).append(index)
        for shard in new:
            lengths = [length for length in by_length if length < shard.nbytes]
            digests = zip(lengths, self._digests(shard, lengths), strict=False)
            yield sorted(at for length, one in digests for at in by_length[length].get(one, ()))

    def _digest_of_start(self, shard: Shard, tokens: int) -> str:
        """Return the full digest that the shard would have if it were cut to this many tokens."""
        last_block = np.empty(tokens % BLOCK_TOKENS, shard.dtype)
        offset = shard.start + (tokens - len(last_block)) * last_block.itemsize
        self._folder.read(shard, last_block.view(np.uint8).data, [offset], [last_block.nbytes], [0])
        index = IndexFile(self._host.store_dir, shard.index_version)
        return index.digest_of_start(tokens, last_block.astype(IDS))

    def _digests(self, shard: Shard, lengths: list[int]) -> list[str]:
        """Return the digests that the shard would have if it were cut to these lengths, in bytes.

        A file that this stream does not read may go or change at any time, and that is no error.
        """
        try:
            return self._folder.digests(shard, lengths) if lengths else []
        except (ShardChangedError, NotReadyError):
            if names_read(self._settings, [shard.name]):
                raise
            return []


def edited_among(settings: TokenSettings, shards: Iterable[Shard], host: Host) -> set[Shard]:
    """Return the shards whose tokens have changed, though their files pass a reader's check."""
    facts: CorpusFacts = host.facts()
    if not (facts.is_index_on and facts.corpus):
        return set()
    newest = {shard.name: shard for shard in read_corpus(host, facts.corpus).shards}
    for shard in facts.unindexed:
        newest.pop(shard.name, None)
    growth, folder, edited = FileGrowth(settings, host), folder_at(host.shards_dir), set()
    for shard in shards:
        now = newest.get(shard.name, shard)
        if (
            shard.index_version
            and now.index_version
            and not shard.reads_like(now)
            and shard.tokens <= now.tokens
        ):
            with suppress(ShardChangedError):  # a later check sees the next change
                if folder.holds(shard) and not growth.has_grown(shard, now):
                    edited.add(shard)
    return edited


def require_only_shards(ledger: Ledger, snapshot: str | None, host: Host) -> None:
    """Refuse a ledger that would have the feeder open a file that is not a shard, and never was."""
    names = [shard.name for shard in ledger.shards]
    unusual = {
        name for name in names if len(name) > MAX_SHARD_NAME_LENGTH or not is_shard_name(name)
    }
    if not all(map(is_visible, unusual)):
        raise ProtocolError("The ledger names a file that cannot be a shard.")
    unusual = {name for name in unusual if not may_match(name, host.shards_include)}
    # A round that has yet to start opens only what its snapshot lists.
    if unusual and snapshot is not None:
        indexes = {index for index, _ in ledger.carry}
        indexes.update(index for index, is_live in enumerate(ledger.live) if is_live)
        unusual &= {ledger.shards[index].name for index in indexes}
        if unusual and unusual - {shard.name for shard in read_corpus(host, snapshot).shards}:
            raise ProtocolError("The ledger names a file that cannot be a shard.")
