"""The builder task that compiles a set's three files into one snapshot.

The three are read in parallel threads, each writing its own part of the file, and a fourth keeps
the disk busy syncing. Memory use is a few blocks, and some bytes for each row.

A pin's sync waits for all that the drive has been given. So while trainers read, the build is
`paced`: it takes about a fifth longer, and a pin waits some 10 ms, not some 200.
"""

import functools
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.calibration.embeddings import Embeddings, normalised, open_embeddings
from shardfeed.daemon.jobs.calibration.lines import Lines
from shardfeed.daemon.jobs.calibration.names import set_files
from shardfeed.daemon.jobs.calibration.text import read_blocks
from shardfeed.daemon.problems import InputError, Problem, TransientError, warning
from shardfeed.daemon.reading import digest_of_file, unchanged
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.daemon.writing import AlignedWriter
from shardfeed.protocol.atomic import sync_data, sync_to_disk
from shardfeed.protocol.stamp import Stamp
from shardfeed.protocol.streams.calibration.snapshot import Trailer
from shardfeed.protocol.text import listed

T = TypeVar("T")


@dataclass(frozen=True)
class CompileSettings:
    dim: int
    query_prefix: tuple[int, ...]
    doc_prefix: tuple[int, ...]
    bos: int
    eos: int
    pad: int


@dataclass(frozen=True)
class Compiled:
    key: str
    samples: int
    width: int
    warnings: tuple[Problem, ...]


def compile_set(
    progress: Progress,
    store: Store,
    folder: Path,
    name: str,
    stamps: tuple[Stamp, ...],
    settings: CompileSettings,
    paced: bool = False,
) -> Compiled:
    paths = [folder / file for file in set_files(name)]
    (text, query_archive, doc_archive), (text_stamp, _, _) = paths, stamps
    item = f"set {name}"
    progress.begin_reading(item)
    with store.scratch_file() as (scratch, descriptor):
        with (
            unchanged(dict(zip(paths, stamps, strict=True))),
            open_embeddings(query_archive) as queries,
            open_embeddings(doc_archive) as documents,
        ):
            roles = queries, documents
            writer = _Writer(progress, store, descriptor, settings, text, roles, paced)
            total = text_stamp.size + 2 * writer.embedding_bytes
            progress.begin_reading(item, total)
            writer.require_room(text_stamp.size)
            trailer, warnings = writer.write(name)
        progress.begin(item, total, done=total)
        with ThreadPoolExecutor(1) as syncing:
            synced = syncing.submit(sync_to_disk, descriptor)
            key = f"calibration/{digest_of_file(scratch, lambda _: progress.tick())}"
            synced.result()
        store.adopt(key, scratch, lambda _: progress.tick())
    return Compiled(key, trailer.samples, trailer.width, tuple(warnings))


class _CancelledError(Exception):
    pass


class _Writer:
    def __init__(
        self,
        progress: Progress,
        store: Store,
        descriptor: int,
        settings: CompileSettings,
        text: Path,
        roles: tuple[Embeddings, Embeddings],
        paced: bool,
    ) -> None:
        self._progress, self._store, self._descriptor = progress, store, descriptor
        self._settings, self._text, self._roles = settings, text, roles
        queries, documents = roles
        self._queries, self._rows = queries, queries.rows
        self._width = min(settings.dim, queries.width)
        self._failed = threading.Event()
        self.embedding_bytes = self._rows * self._width * 4
        self._margin = max(len(settings.query_prefix), len(settings.doc_prefix))
        self._writer_at = functools.partial(AlignedWriter, descriptor, paced=paced)
        self._tail = self._writer_at(2 * self.embedding_bytes)
        if min(settings.dim, documents.width) != self._width:
            cause = f"it is {queries.width} wide, and {documents.path.name} is {documents.width}"
            raise InputError(
                queries.path, cause, "Embed both with one teacher, or lower calibration.dim"
            )
        if documents.rows != self._rows or not self._rows:
            raise self._miscounted(self._read_lines(rows=0))

    def require_room(self, text_bytes: int) -> None:
        scratch = sum(role.scratch_bytes(self._width) for role in self._roles)
        needed = 2 * self.embedding_bytes + scratch + text_bytes
        if needed > shutil.disk_usage(self._store.state_dir).free:
            raise TransientError(
                self._queries.path,
                f"unpacked, the set takes {needed / 1e6:,.1f} MB, more than the free disk space "
                "in server.state_dir",
                "Free some space, or lower calibration.dim or server.retention_days",
            )

    def write(self, name: str) -> tuple[Trailer, list[Problem]]:
        self._append(np.zeros(self._margin, "<i4"))
        (lines, lengths), usable = self._in_parallel()
        warnings = lines.warnings(self._text, self._rows)
        for role, fine in zip(self._roles, usable, strict=True):
            if len(bad := np.flatnonzero(~fine)):
                cause = f"{len(bad):,} of {self._rows:,} rows are zero or not finite, and left out"
                place = f"row {listed(bad, 10)} (from 0)"
                warnings.append(warning(role.path, cause, "Embed those samples again", place))
        kept = np.flatnonzero(np.logical_and(*usable))
        if not len(kept):
            raise InputError(
                self._queries.path, "no sample has two usable rows", "Embed the set again"
            )

        starts = self._margin + np.concatenate([[0], np.cumsum(lengths)])
        slack = int(lengths.max()) + self._margin + 1
        slack += int(starts[-1] + slack) % 2  # the int64 arrays that follow must be aligned
        for array in (np.zeros(slack, "<i4"), starts.astype("<i8"), kept.astype("<i8")):
            self._append(array)
        trailer = Trailer(
            name=name,
            rows=self._rows,
            samples=len(kept),
            width=self._width,
            tokens=int(starts[-1]) + slack,
            query_prefix=list(self._settings.query_prefix),
            doc_prefix=list(self._settings.doc_prefix),
            eos=self._settings.eos,
            pad=self._settings.pad,
        )
        self._tail.write(trailer.pack())
        self._tail.flush()
        return trailer, warnings

    def _in_parallel(self) -> tuple[tuple[Lines, NDArray[np.int64]], list[NDArray[np.bool_]]]:
        with ThreadPoolExecutor(3) as pool:
            tokens = pool.submit(self._write_tokens)
            roles = [pool.submit(self._write_role, index) for index in range(2)]
            futures: list[Any] = [tokens, *roles]
            try:
                while wait(futures, 0.01, FIRST_EXCEPTION).not_done:
                    if any(future.done() and future.exception() for future in futures):
                        break
                    sync_data(self._descriptor)
            finally:
                self._failed.set()
        for future in futures:
            if not isinstance(future.exception(), _CancelledError):
                future.result()
        return tokens.result(), [role.result() for role in roles]

    def _until_failure(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if self._failed.is_set():
                raise _CancelledError
            yield item

    def _append(self, array: NDArray[Any]) -> None:
        self._tail.write(array.data)

    def _read_lines(self, rows: int) -> Lines:
        blocks = self._until_failure(read_blocks(self._text, self._progress.advance))
        return Lines(blocks, self._settings.bos, self._settings.eos, rows, self._append)

    def _write_tokens(self) -> tuple[Lines, NDArray[np.int64]]:
        lines = self._read_lines(self._rows)
        if (lengths := lines.text_lengths(self._rows)) is None:
            raise self._miscounted(lines)
        return lines, lengths

    def _write_role(self, index: int) -> NDArray[np.bool_]:
        writer, usable = self._writer_at(index * self.embedding_bytes), []
        for block in self._until_failure(self._roles[index].blocks(self._width, self._store)):
            rows, fine = normalised(block)
            writer.write(rows.data)
            usable.append(fine)
            self._progress.advance(rows.nbytes)
        writer.flush()
        return np.concatenate(usable)

    def _miscounted(self, lines: Lines) -> InputError:
        blanks = f" ({lines.total:,} with the blank ones)" if lines.total > lines.filled else ""
        counts = " and ".join(f"{role.path.name} has {role.rows:,} rows" for role in self._roles)
        return InputError(
            self._text,
            f"it has {lines.filled:,} lines{blanks}, {counts}",
            "A set needs one line and one row in each archive for every sample, and at least one",
        )
