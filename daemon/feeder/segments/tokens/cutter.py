"""Finding the copies in a ledger's spans and cutting them, with the results remembered between rounds."""

import functools
import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from shardfeed.daemon.corpus.hashes import Hashes
from shardfeed.daemon.corpus.index_file import INDEX_KIND, IndexFile
from shardfeed.daemon.feeder.resumable import HowFar, Work
from shardfeed.daemon.feeder.segments.interface import Host
from shardfeed.daemon.feeder.segments.tokens.files import FileGrowth, read_corpus
from shardfeed.daemon.feeder.segments.tokens.spans import Chunked, RowShape, cut, find_copies
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.errors import ShardChangedError
from shardfeed.protocol.objects import CACHE_FOLDER, DamagedObjectError
from shardfeed.protocol.streams.tokens.ledger import MAX_SHARDS, Ledger
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard, folder_at, shard_lost
from shardfeed.protocol.streams.tokens.shard_table import Span

T = TypeVar("T")
_MOST_REMEMBERED = 2 * MAX_SHARDS
_remembered: dict[Hashable, Any] = {}
"""What has been worked out from the indexes. With it, a later epoch need not read them again."""


def hashes_in(text: str) -> Hashes:
    """Return the hashes that a ledger lists, in its order."""
    return np.frombuffer(bytes.fromhex(text), ">u8").astype(np.uint64)


def as_text(hashes: Hashes) -> str:
    return hashes.astype(">u8").tobytes().hex()


class Cutter:
    """Works on one stream's spans. `how_far` is what it yields, and its user keeps that up to date."""

    def __init__(self, settings: TokenSettings, host: Host) -> None:
        self._shape = RowShape(settings.seq_len, settings.pack, settings.documents)
        self._host, self._store = host, Store(host.state_dir)
        self._growth = FileGrowth(settings, host)
        self.how_far = HowFar("")

    def copies(self, shard: Shard, span: Span, held_out: Hashes, held_out_id: str) -> Work[str]:
        """Return those of the `held_out` hashes that occur in the span, as a ledger lists them."""

        def find(index: IndexFile) -> Chunked[str]:
            return as_text((yield from find_copies(index, span, held_out)))

        if not len(held_out):
            return ""
        return (yield from self._once(shard, (span[:2], held_out_id), find))

    def cut(self, shard: Shard, span: Span, copies: str) -> Work[Span]:
        """Return the span cut into rows that leave out these copies."""
        if not (copies or self._shape.pack or self._shape.documents):
            return Span.of_windows(span.first, span.stop, self._shape.seq_len)
        key = span[:2], self._shape, copies
        return (yield from self._once(shard, key, self._cutting(span, hashes_in(copies))))

    def make_again(self, ledger: Ledger, entries: list[int]) -> Work[None]:
        """Make the files of these entries' spans again, from what the ledger says they leave out."""
        listed = hashes_in(ledger.by_content.copies)
        sorted_start = functools.lru_cache(1)(lambda count: np.sort(listed[:count]))
        for done, entry in enumerate(entries):
            self.how_far = how_far(done, len(entries))
            shard, span = self._with_stored_index(ledger.shards[entry]), ledger.table.spans[entry]
            again = yield from self._on_index(shard, self._cutting(span, sorted_start(span.copies)))
            if again._replace(copies=span.copies) != span:
                raise ShardChangedError(
                    f"The documents of {shard.name} have other bounds than when this stream began to "
                    "read it, so its rows cannot be found again. Put back the shard's earlier index "
                    "or separator, or load the state and call skip_to_epoch with the next epoch."
                )

    def _with_stored_index(self, shard: Shard) -> Shard:
        """Return the shard with today's index of its file, if the store lacks its own.

        The daemon indexes a file only as it is now, so the index of one that has grown never comes back.
        """
        if os.path.exists(self._store.path(f"{INDEX_KIND}/{shard.index_version}")):
            return shard
        now = self._newest.get(shard.name)
        if (
            now
            and now.index_version
            and (shard.reads_like(now) or self._growth.has_grown(shard, now))
        ):
            return shard.indexed_as(now)
        return shard

    @functools.cached_property
    def _newest(self) -> dict[str, Shard]:
        return {one.name: one for one in read_corpus(self._host, self._host.newest()).shards}

    def _cutting(self, span: Span, copies: Hashes) -> Callable[[IndexFile], Chunked[Span]]:
        return lambda index: cut(self._store, index, span, self._shape, copies)

    def _once(
        self, shard: Shard, what: Hashable, work: Callable[[IndexFile], Chunked[T]]
    ) -> Work[T]:
        result: T | None = _remembered.get(key := (shard.index_version, what))
        if result is None:
            result = yield from self._on_index(shard, work)
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            _remembered[key] = result
        return result

    def _on_index(self, shard: Shard, work: Callable[[IndexFile], Chunked[T]]) -> Work[T]:
        try:
            chunks = work(IndexFile(self._host.store_dir, shard.index_version))
        except DamagedObjectError:
            if folder_at(self._host.shards_dir).holds(shard):
                raise
            raise shard_lost(shard, "is gone or changed") from None  # so no index is coming
        while True:
            try:
                next(chunks)
            except StopIteration as end:
                result: T = end.value
                return result
            yield self.how_far


def how_far(done: int, total: int) -> HowFar:
    doing = "The daemon is cutting the shards into this stream's rows"
    return HowFar(f"{doing}, and has done {done:,} of {total:,}.", done / total)


def entries_that_lack_files(ledger: Ledger, store_dir: str) -> list[int]:
    """Return the live entries with a file that is not in the cache, and mark the rest as used."""
    spans, folder = ledger.table.spans, f"{store_dir}/{CACHE_FOLDER}"
    needed = [
        (entry, name)
        for entry, span in spans.items()
        for name in (span.skips, span.table)
        if name and ledger.live[entry]
    ]
    if not needed:
        return []
    present: set[str] = set()
    with suppress(FileNotFoundError):
        present.update(os.listdir(folder))
    today = int(time.time() // 86_400)
    for _, name in needed:
        if name in present:
            _mark_as_used(folder, name, today)
    return sorted({entry for entry, name in needed if name not in present})


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _mark_as_used(folder: str, name: str, day: int) -> None:
    """Put off a file's expiry. The cache makes this happen once a day."""
    with suppress(OSError):
        os.utime(f"{folder}/{name}")
