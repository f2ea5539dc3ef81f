"""The builder task that compiles a set's three files into one snapshot.

The three are read in parallel threads, each writing its own part of the file, and a fourth keeps
the disk busy syncing. Memory use is a few blocks, and some bytes for each row.
"""

import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.building.builder import Progress
from shardfeed.daemon.calibration.embeddings import Embeddings, normalised, open_embeddings
from shardfeed.daemon.calibration.lines import Lines
from shardfeed.daemon.calibration.names import files_of
from shardfeed.daemon.calibration.text import read_blocks
from shardfeed.daemon.files import AlignedWriter, digest_of_file, sync_data, unchanged
from shardfeed.daemon.problems import InputError, Problem, SetbackError, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.stamp import Stamp
from shardfeed.protocol.streams.calibration.snapshot import Trailer
from shardfeed.protocol.text import listed

T = TypeVar("T")


class Recipe(NamedTuple):
    dim: int
    query_prefix: tuple[int, ...]
    doc_prefix: tuple[int, ...]
    bos: int
    eos: int
    pad: int


class Compiled(NamedTuple):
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
    recipe: Recipe,
) -> Compiled:
    text, *archives = paths = [folder / file for file in files_of(name)]
    progress.begin(f"set {name}")
    with store.scratch_file() as (scratch, descriptor):
        with (
            unchanged(dict(zip(paths, stamps, strict=True))),
            open_embeddings(archives[0]) as queries,
            open_embeddings(archives[1]) as documents,
        ):
            writer = _Writer(progress, store, descriptor, recipe, text, (queries, documents))
            progress.begin(f"set {name}", stamps[0][0] + 2 * writer.embedding_bytes)
            writer.require_room(stamps[0][0])
            trailer, warnings = writer.write(name)
        with ThreadPoolExecutor(1) as syncing:
            synced = syncing.submit(os.fsync, descriptor)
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
        recipe: Recipe,
        text: Path,
        roles: tuple[Embeddings, Embeddings],
    ) -> None:
        self._progress, self._store, self._descriptor = progress, store, descriptor
        self._recipe, self._text, self._roles = recipe, text, roles
        self._rows = roles[0].rows
        self._width = min(recipe.dim, roles[0].width)
        self._failed = threading.Event()
        self.embedding_bytes = self._rows * self._width * 4
        self._margin = max(len(recipe.query_prefix), len(recipe.doc_prefix))
        self._tail = AlignedWriter(descriptor, 2 * self.embedding_bytes)
        if min(recipe.dim, roles[1].width) != self._width:
            cause = f"it is {roles[0].width} wide, and {roles[1].path.name} is {roles[1].width}"
            raise InputError(
                roles[0].path, cause, "Embed both with one teacher, or lower calibration.dim"
            )
        if roles[1].rows != self._rows or not self._rows:
            raise self._miscounted(self._read_lines(rows=0))

    def require_room(self, text_bytes: int) -> None:
        scratch = sum(role.scratch_bytes(self._width) for role in self._roles)
        needed = 2 * self.embedding_bytes + scratch + text_bytes
        if needed > shutil.disk_usage(self._store.state_dir).free:
            raise SetbackError(
                self._roles[0].path,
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
        kept = np.flatnonzero(usable[0] & usable[1])
        if not len(kept):
            raise InputError(
                self._roles[0].path, "no sample has two usable rows", "Embed the set again"
            )

        starts = self._margin + np.concatenate([[0], np.cumsum(lengths)])
        slack = int(lengths.max()) + self._margin + 1
        slack += int(starts[-1] + slack) % 2  # the int64 arrays that follow must be aligned
        for array in (np.zeros(slack, "<i4"), starts.astype("<i8"), kept.astype("<i8")):
            self._append(array)
        _, query_prefix, doc_prefix, _, eos, pad = self._recipe
        sizes = self._rows, len(kept), self._width, int(starts[-1]) + slack
        trailer = Trailer(name, *sizes, list(query_prefix), list(doc_prefix), eos, pad)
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
        return Lines(blocks, self._recipe.bos, self._recipe.eos, rows, self._append)

    def _write_tokens(self) -> tuple[Lines, NDArray[np.int64]]:
        lines = self._read_lines(self._rows)
        if (lengths := lines.text_lengths(self._rows)) is None:
            raise self._miscounted(lines)
        return lines, lengths

    def _write_role(self, index: int) -> NDArray[np.bool_]:
        writer, usable = AlignedWriter(self._descriptor, index * self.embedding_bytes), []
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
