"""The builder's tasks for one part: taking its files' digests, and compiling them into one stored file."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.file_io import AlignedWriter, digest_of_file, unchanged
from shardfeed.daemon.jobs.calibration.contents import SetContents
from shardfeed.daemon.jobs.calibration.embeddings import MAX_ROWS, normalised
from shardfeed.daemon.jobs.calibration.parts.names import Part
from shardfeed.daemon.jobs.calibration.parts.rows import (
    read_rows,
    text_columns,
    with_special_tokens,
)
from shardfeed.daemon.jobs.calibration.parts.vectors import (
    Blocks,
    vectors_of_matrix,
    vectors_of_table,
)
from shardfeed.daemon.jobs.tokenizer.encoding import Encode, Encoded
from shardfeed.daemon.jobs.tokenizer.root_tokenizer import (
    Identity,
    TokenizerRequest,
    no_tokenizer_error,
    tokenizer_with,
)
from shardfeed.daemon.problems import InputError
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Stamp, sync_to_disk
from shardfeed.protocol.streams.calibration.layouts import PART_KIND, PARTS_FORMAT, pack_trailer
from shardfeed.protocol.streams.documents import Flags
from shardfeed.protocol.streams.shuffle import Ints

_LISTED_ROWS = 10


class PartSettings(NamedTuple):
    """All that a part's file depends on, besides the part."""

    text_column: str | None
    embedding_column: str | None
    dim: int | None
    identity: Identity | None
    """That of the root's tokenizer, if it has one."""


@dataclass(frozen=True)
class CompiledPart:
    key: str
    rows: int
    samples: int
    tokens: int
    longest: int
    width: int
    full_width: int
    has_queries: bool
    is_opened: bool
    is_closed: bool
    """Whether every row begins, and whether every row ends, with what the root's tokenizer puts there."""
    first_unusable: tuple[int, ...]


def read_part_contents(
    progress: Progress, folder: Path, files: tuple[str, ...], stamps: tuple[Stamp, ...]
) -> SetContents:
    paths = [folder / file for file in files]
    progress.begin_reading(files[-1])
    with unchanged(dict(zip(paths, stamps, strict=True))):
        digests = tuple([digest_of_file(path, lambda _: progress.tick()) for path in paths])
        return SetContents(stamps, digests, paths[0].parent.stat().st_ino)


def compile_part(
    progress: Progress,
    store: Store,
    folder: Path,
    part: Part,
    stamps: tuple[Stamp, ...],
    settings: PartSettings,
    tokenizer: TokenizerRequest,
    paced: bool,
) -> CompiledPart:
    """Compile and store the part. Its files must still have these `stamps`."""
    paths = [folder / file for file in part.files]
    total = stamps[0].size + stamps[-1].size  # a table is read twice

    def advance(length: int) -> None:
        progress.advance(length)
        progress.tick()

    with store.scratch_file() as (scratch, descriptor):
        writer = _PartWriter(descriptor, paths[0], paths[-1], settings, paced)

        def write_rows(encode: Encode) -> None:
            progress.begin_reading(part.name, total, stamps[-1].size)
            columns = text_columns(
                settings.text_column, has_tokenizer=settings.identity is not None
            )
            writer.write_rows(read_rows(paths[0], columns, encode, advance))

        with unchanged(dict(zip(paths, stamps, strict=True))):
            progress.begin_reading(part.name, total)
            if part.matrices:
                blocks = vectors_of_matrix(paths[1], settings.embedding_column, store, advance)
            else:
                blocks = vectors_of_table(paths[0], settings.embedding_column, advance)
            writer.write_vectors(blocks)
            try:
                write_rows(_raise_needs_tokenizer)
            except _NeedsTokenizerError:  # loading it takes seconds, and a part of ids needs none
                if (identity := settings.identity) is None:
                    raise no_tokenizer_error(tokenizer) from None
                encoder = tokenizer_with(identity, progress, tokenizer).encoder
                encoder.for_one_file(lambda one: write_rows(with_special_tokens(one, identity)))
            is_usable = writer.finish()
        sync_to_disk(descriptor)
        key = f"{PART_KIND}/{digest_of_file(scratch, lambda _: progress.tick())}"
        store.adopt(key, scratch, lambda _: progress.tick())
    return writer.result(key, is_usable)


class _NeedsTokenizerError(Exception):
    """The part has a text that is not yet ids."""


def _raise_needs_tokenizer(texts: list[str]) -> Encoded:
    raise _NeedsTokenizerError


class _PartWriter:
    """Writes a part's file: the vectors, then the rows, which may be written anew, and then the rest."""

    def __init__(
        self, descriptor: int, texts: Path, vectors: Path, settings: PartSettings, paced: bool
    ) -> None:
        self._descriptor, self._texts, self._vectors = descriptor, texts, vectors
        self._settings, self._paced = settings, paced
        self._output = AlignedWriter(descriptor, 0, paced=paced)
        self._roles = self._width = self._full_width = self._floats = self._tokens = 0
        self._has_vectors: Flags = np.empty(0, bool)
        self._lengths: Ints = np.empty(0, np.int64)
        self._is_opened = self._is_closed = False

    def write_vectors(self, blocks: Blocks) -> None:
        usable, rows = [self._has_vectors], 0
        for block in blocks:
            _, self._roles, self._full_width = block.shape
            self._width = min(self._settings.dim or self._full_width, self._full_width)
            vectors, is_usable = normalised(block[..., : self._width].reshape(-1, self._width))
            self._output.write(vectors.data)
            usable.append(np.logical_and.reduce(is_usable.reshape(-1, self._roles), axis=1))
            self._floats += vectors.size
            if (rows := rows + len(block)) > MAX_ROWS:
                cause = f"it passes the limit of {MAX_ROWS:,} rows in a part"
                raise InputError(self._vectors, cause, "Split it")
        self._output.flush()
        self._has_vectors = np.concatenate(usable)

    def write_rows(self, batches: Iterable[Encoded]) -> None:
        os.ftruncate(self._descriptor, 4 * self._floats)
        self._output = AlignedWriter(self._descriptor, 4 * self._floats, paced=self._paced)
        identity, lengths = self._settings.identity, [np.empty(0, np.int64)]
        opening, closing = (identity.opening, identity.closing) if identity else ((), ())
        self._is_opened, self._is_closed = bool(opening), bool(closing)
        for ids, own in batches:
            self._output.write(ids.astype("<i4").data)
            lengths.append(own)
            ends, own = np.cumsum(own)[own > 0], own[own > 0]
            self._is_opened &= _all_have(ids, ends - own, opening) and all(own >= len(opening))
            self._is_closed &= _all_have(ids, ends - len(closing), closing)
        self._lengths = np.concatenate(lengths)

    def finish(self) -> Flags:
        """Write the tables and the trailer, and return which rows are usable."""
        if len(self._lengths) != len(self._has_vectors):
            raise InputError(
                self._vectors,
                f"it has {len(self._has_vectors):,} rows, and {self._texts.name} has "
                f"{len(self._lengths):,} texts",
                "A matrix needs one row for each text, in the same order",
            )
        is_usable = self._has_vectors & (self._lengths > 0)
        starts = np.append(0, np.cumsum(self._lengths))
        padding = np.zeros((self._floats + starts[-1]) % 2, "<i4")
        self._tokens = int(starts[-1]) + len(padding)
        for array in (padding, starts.astype("<i8"), np.flatnonzero(is_usable).astype("<i8")):
            self._output.write(array.data)
        sizes = {"rows": len(is_usable), "samples": int(is_usable.sum()), "tokens": self._tokens}
        shape = {"vectors": self._roles, "width": self._width}
        self._output.write(pack_trailer({"format": PARTS_FORMAT, **sizes, **shape}))
        self._output.flush()
        return is_usable

    def result(self, key: str, is_usable: Flags) -> CompiledPart:
        return CompiledPart(
            key,
            rows=len(is_usable),
            samples=int(is_usable.sum()),
            tokens=self._tokens,
            longest=int(self._lengths.max(initial=0)),
            width=self._width,
            full_width=self._full_width,
            has_queries=self._roles == 2,
            is_opened=self._is_opened,
            is_closed=self._is_closed,
            first_unusable=tuple(np.flatnonzero(~is_usable)[:_LISTED_ROWS].tolist()),
        )


def _all_have(ids: NDArray[np.uint32], starts: Ints, wanted: tuple[int, ...]) -> bool:
    """Return whether the `wanted` ids lie at each of these starts."""
    found = ids.take(starts[:, None] + np.arange(len(wanted)), mode="clip")
    return bool((found == wanted).all())
