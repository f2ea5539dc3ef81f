"""Reading one shard through and storing its index, which runs in a builder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardfeed.daemon.corpus import index_file
from shardfeed.daemon.corpus.hashes import DOCUMENT, IDS, Documents, Ids, describe
from shardfeed.daemon.corpus.index_file import BLOCK_TOKENS, INDEX_KIND, IndexFile, IndexWriter
from shardfeed.daemon.file_io import digest_of_file, unchanged
from shardfeed.daemon.jobs.shards.contents.head import MAX_DOCUMENT_TOKENS
from shardfeed.daemon.jobs.shards.contents.layout import ShardFile, ShardLayout, open_shard
from shardfeed.daemon.jobs.shards.contents.masks import find_mask
from shardfeed.daemon.jobs.shards.folder import ShardFiles
from shardfeed.daemon.jobs.shards.formats import recognise
from shardfeed.daemon.jobs.shards.index.beginnings import Beginnings
from shardfeed.daemon.problems import InputChangedError, InputError
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Stamp, stamp_of
from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.runs import mask_edges
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.shard import Shard, sampled_digest

_BLOCKS_AT_ONCE = 2


class IndexRequest(NamedTuple):
    """A shard as it was surveyed, and all else that its index depends on."""

    shard: Shard
    files: ShardFiles
    separator: Separator


@dataclass(frozen=True)
class Indexed:
    """The catalog's record of a shard's index."""

    shard: Shard
    """The shard that was read, with its full digest and the version of its index."""
    files: ShardFiles
    separator: Separator
    documents: int
    is_masked: bool
    """Whether the shard has a loss mask that leaves something out."""
    grown_from: str = ""
    """The full digest that the shard had before it grew, if it is taken to have kept those tokens."""

    @property
    def key(self) -> str:
        return f"{INDEX_KIND}/{self.shard.index_version}"


def index_shard(
    progress: Progress,
    folder: Path,
    store: Store,
    request: IndexRequest,
    earlier: Indexed | None,
    bytes_done: int,
    bytes_in_all: int,
) -> Indexed:
    """Return the shard's index. `earlier` is the last index of the file with this inode, if any."""
    shard = request.shard
    progress.begin_reading(shard.name, bytes_in_all, bytes_done)
    with _opened(folder, request, progress) as (file, layout):
        if earlier and not _has_kept_its_tokens(file, earlier, request):
            earlier = None
        if earlier and earlier.shard.tokens == shard.tokens:
            return replace(earlier, shard=shard.indexed_as(earlier.shard), files=request.files)
        with (
            store.scratch_file() as (path, descriptor),
            store.scratch_file() as (_, spare_descriptor),
            open(descriptor, "wb", closefd=False) as output,
            open(spare_descriptor, "r+b", closefd=False) as spare,
        ):
            writer = IndexWriter(output, spare)
            reading = _Reading(file, layout, request.separator, writer)
            if earlier:
                with suppress(DamagedObjectError):  # then the whole shard is read
                    reading.take_over(
                        IndexFile(store.folder, earlier.shard.index_version), earlier.shard
                    )
            full_digest = reading.finish(progress)
            version = digest_of_file(path, lambda _: progress.tick())
            store.adopt(f"{INDEX_KIND}/{version}", path, lambda _: progress.tick(), durable=False)
    return Indexed(
        shard._replace(full_digest=full_digest, index_version=version),
        request.files,
        request.separator,
        writer.documents,
        is_masked=writer.mask_edges > 0,
        grown_from=earlier.shard.full_digest if earlier else "",
    )


def is_still_readable(surveyed: ShardFiles, now: Stamp | None) -> bool:
    """Return whether a shard with this stamp may be indexed as it was surveyed.

    One that is being appended to may, or else a shard that grows all the time would never be served.
    """
    (_, then), *companions = surveyed
    return now == then or (
        now is not None and not companions and now.inode == then.inode and now.size > then.size
    )


@contextmanager
def _opened(
    folder: Path, request: IndexRequest, progress: Progress
) -> Iterator[tuple[ShardFile, ShardLayout]]:
    """Open the shard, and raise `InputChangedError` unless it stays the one that was surveyed."""
    shard, (_, *companions) = request.shard, request.files
    dtype, path = np.dtype(shard.dtype), folder / shard.name

    def check(file: ShardFile) -> None:
        is_same = is_still_readable(request.files, stamp_of(os.fstat(file.descriptor)))
        if not (is_same and _begins_with(file, shard)):
            raise InputChangedError

    try:
        with (
            unchanged({folder / name: stamp for name, stamp in companions}),
            open_shard(path, dtype.name, progress.tick, is_read_through=True) as file,
        ):
            check(file)
            plain = ShardLayout("raw", dtype, shard.start, shard.tokens)
            yield file, recognise(file) if companions else plain
            check(file)
    except FileNotFoundError:
        if path.exists():
            raise
        raise InputChangedError from None


def _begins_with(file: ShardFile, shard: Shard) -> bool:
    return sampled_digest(file.descriptor, shard.start, shard.nbytes) == shard.digest


def _has_kept_its_tokens(file: ShardFile, earlier: Indexed, now: IndexRequest) -> bool:
    """Return whether the shard has only grown or been renamed since it was indexed."""
    before, shard = earlier.shard, now.shard
    if (before.dtype, before.start, earlier.separator) != (shard.dtype, shard.start, now.separator):
        return False
    stamps, new_stamps = (
        [stamp._replace(ctime_ns=0) for _, stamp in files] for files in (earlier.files, now.files)
    )
    is_renamed = before.name != shard.name and stamps == new_stamps
    has_grown = before.tokens < shard.tokens and len(stamps) == len(new_stamps) == 1
    return (is_renamed or has_grown) and _begins_with(file, before)


class _Reading:
    """One pass over a shard's tokens, two blocks at a time, so that the memory it needs is small."""

    def __init__(
        self, file: ShardFile, layout: ShardLayout, separator: Separator, writer: IndexWriter
    ) -> None:
        self._file, self._layout, self._separator = file, layout, separator.token
        self._writer, self._beginnings = writer, Beginnings(file, layout, separator)
        self._mask = find_mask(file, layout)
        self._first = 0
        """The token at which the reading begins."""
        self._open_start = 0
        """The start of the document whose end has yet to be found."""

    def take_over(self, earlier: IndexFile, before: Shard) -> None:
        """Copy what the index from before the shard grew says of its whole blocks."""
        blocks = before.tokens // BLOCK_TOKENS
        if blocks and earlier.follows_separators == self._beginnings.follow_separators:
            self._first = blocks * BLOCK_TOKENS
            rest = earlier.overlapping(self._first - 1, before.tokens)
            self._writer.take_over(earlier, blocks, len(earlier.documents) - len(rest))
            self._open_start = min([self._first - 1, *rest["start"][:1].tolist()])

    def finish(self, progress: Progress) -> str:
        """Read the rest of the shard, and return its full digest."""
        layout, writer, is_trained = self._layout, self._writer, True
        progress.advance(self._first * layout.dtype.itemsize)
        step = _BLOCKS_AT_ONCE * BLOCK_TOKENS
        for first in range(self._first, layout.tokens, step):
            origin = max(0, first - 2)  # a beginning depends on the two tokens before it
            if first - self._open_start <= BLOCK_TOKENS:
                origin = min(origin, self._open_start)
            tokens = self._file.read(layout, origin, first + step)
            ids, marks = tokens.astype(IDS, copy=False), np.flatnonzero(tokens == self._separator)
            writer.add_blocks(ids[first - origin :])
            self._add_documents(ids, marks, origin, first)
            if self._mask:
                flags = self._mask.read(first, origin + len(ids))
                writer.add_mask_edges(mask_edges(flags, first, value_before=is_trained))
                is_trained = bool(flags[-1])
            progress.advance(tokens[first - origin :].nbytes)
        self._beginnings.finish()
        return writer.finish(follows_separators=self._beginnings.follow_separators)

    def _add_documents(self, ids: Ids, marks: Ints, origin: int, first: int) -> None:
        """Add the documents that end in the blocks from `first`. `ids` and `marks` count from `origin`."""
        stop = origin + len(ids)
        bounds = self._beginnings.in_block(origin + marks, first, stop)
        if stop == self._layout.tokens:
            bounds = np.append(bounds, stop)
        if not len(bounds):
            return
        if self._open_start < origin:
            self._writer.add_documents(self._read_alone(self._open_start, bounds.item(0)))
        else:
            bounds = np.append(self._open_start, bounds)
        documents = describe(ids, marks, bounds[:-1] - origin, bounds[1:] - origin)
        self._writer.add_documents(_moved(documents, origin))
        self._open_start = bounds.item(-1)
        if self._writer.documents > index_file.MAX_DOCUMENTS:
            raise InputError(
                self._file.path,
                f"it passes the limit of {index_file.MAX_DOCUMENTS:,} documents in a shard",
                "Check shards.separator, or split the shard",
            )

    def _read_alone(self, start: int, stop: int) -> Documents:
        """Return the record of a long document that began in an earlier block."""
        if stop - start > MAX_DOCUMENT_TOKENS + 2:  # val.bin cannot have it, so it needs no hash
            return np.array([(start, stop, 0, 0, 0)], DOCUMENT)
        tokens = self._file.read(self._layout, start, stop)
        ids, marks = tokens.astype(IDS, copy=False), np.flatnonzero(tokens == self._separator)
        return _moved(describe(ids, marks, np.array([0]), np.array([len(ids)])), start)


def _moved(documents: Documents, origin: int) -> Documents:
    documents["start"] += origin
    documents["stop"] += origin
    return documents
