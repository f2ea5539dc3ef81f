"""The builder task that compiles a set's three files into one snapshot.

The three files are read in parallel threads, each writing its own part of the file, and a fourth keeps
the disk busy syncing. Memory use is a few blocks, and some bytes for each row.

Saving a pin syncs the disk, and so waits for all that the drive has been given. While trainers read, the
build is therefore `paced`: it takes about a fifth longer, and a pin waits some 10 ms, not some 200.
"""

import functools
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.file_io import AlignedWriter, digest_of_file, unchanged
from shardfeed.daemon.jobs.calibration.embeddings import Embeddings, normalised, open_embeddings
from shardfeed.daemon.jobs.calibration.framing import ORIGINAL_BOS_EOS, CompileSettings, Framing
from shardfeed.daemon.jobs.calibration.lines import Lines
from shardfeed.daemon.jobs.calibration.names import set_files
from shardfeed.daemon.jobs.calibration.padding import find_padding
from shardfeed.daemon.jobs.calibration.token_file import read_blocks
from shardfeed.daemon.problems import InputError, Problem, TransientError, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Stamp, sync_data, sync_to_disk
from shardfeed.protocol.streams.calibration.layouts import Trailer
from shardfeed.protocol.text import listed

T = TypeVar("T")
_TOLERATED_ROWS, _TOLERATED_PERCENT = 10, 1
"""The limits on unusable rows. A set that passes both is rejected."""


@dataclass(frozen=True)
class CompiledSet:
    """What the catalog holds of a set's snapshot."""

    key: str
    samples: int
    width: int
    warnings: tuple[Problem, ...]
    framing: Framing | None = None
    full_width: int | None = None
    """The embeddings' width before any cut. Release 0.1 recorded neither this nor the framing."""

    @property
    def summary(self) -> str:
        if self.framing is None:
            return ""
        cut = "uncut" if self.full_width == self.width else f"cut from {self.full_width:,}"
        return f"Its embeddings are {self.width:,} wide, {cut}. Its rows have {self.framing}."


def compile_set(
    progress: Progress,
    store: Store,
    folder: Path,
    name: str,
    stamps: tuple[Stamp, ...],
    settings: CompileSettings,
    paced: bool = False,
) -> CompiledSet:
    """Compile and store the set `name`. Its files must still have these `stamps`."""
    paths = [folder / file for file in set_files(name)]
    (text, query_archive, doc_archive), (text_stamp, _, _) = paths, stamps
    _require_eos(text, settings)
    item = f"set {name}"
    progress.begin_reading(item)
    with store.scratch_file() as (scratch, descriptor):
        with (
            unchanged(dict(zip(paths, stamps, strict=True))),
            open_embeddings(query_archive) as queries,
            open_embeddings(doc_archive) as documents,
        ):
            roles = queries, documents
            writer = _SnapshotWriter(progress, store, descriptor, settings, text, roles, paced)
            total = text_stamp.size + 2 * writer.embedding_bytes
            progress.begin_reading(item, total)
            writer.require_room(text_stamp.size)
            trailer, framing, warnings = writer.write(name)
        progress.begin(item, total, done=total)
        with ThreadPoolExecutor(1) as syncing:
            synced = syncing.submit(sync_to_disk, descriptor)
            key = f"calibration/{digest_of_file(scratch, lambda _: progress.tick())}"
            synced.result()
        store.adopt(key, scratch, lambda _: progress.tick())
    return CompiledSet(key, trailer.samples, trailer.width, tuple(warnings), framing, queries.width)


def is_tolerable(lost: int, rows: int) -> bool:
    """Return whether a set may be served with so many of its rows left out."""
    return lost < rows and (lost <= _TOLERATED_ROWS or 100 * lost <= _TOLERATED_PERCENT * rows)


def _require_eos(text: Path, settings: CompileSettings) -> None:
    """Reject the set if bos is another tokenizer's, while eos still has its default."""
    if "eos" in settings.defaulted and not settings.has_original_ids:
        raise InputError(
            text,
            f"calibration.bos is {settings.bos}, and calibration.eos is not set: its default, "
            f"{settings.eos}, is that of a tokenizer whose bos is {ORIGINAL_BOS_EOS[0]}",
            "Set calibration.eos to the id that ends each row",
        )


class _CancelledError(Exception):
    """Ends one of the writer's threads, because another has failed."""


class _SnapshotWriter:
    """Writes a snapshot: the queries' embeddings, the documents', and then the tokens and the indexes."""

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
        self._width, doc_width = (min(settings.dim or role.width, role.width) for role in roles)
        self._failed = threading.Event()
        self.embedding_bytes = self._rows * self._width * 4
        self._margin = settings.longest_prefix
        self._writer_at = functools.partial(AlignedWriter, descriptor, paced=paced)
        self._tail = self._writer_at(2 * self.embedding_bytes)
        if doc_width != self._width:
            cause = f"it is {queries.width} wide, and {documents.path.name} is {documents.width}"
            raise InputError(
                queries.path, cause, "Embed both with one teacher, or lower calibration.dim"
            )
        if documents.rows != self._rows or not self._rows:
            raise self._count_mismatch(self._read_lines(rows=0))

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

    def write(self, name: str) -> tuple[Trailer, Framing, list[Problem]]:
        self._append(np.zeros(self._margin, "<i4"))
        (lines, lengths), usable = self._in_parallel()
        lines.require_fitting_defaults()
        kept, framing = self._kept_rows(usable), lines.framing
        warnings = list(lines.warnings())
        for role, is_usable in zip(self._roles, usable, strict=True):
            if not is_usable.all():
                cause, place = self._describe_unusable(is_usable)
                remedy = "Embed those samples again"
                warnings.append(warning(role.path, f"{cause}, and left out", remedy, place))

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
            query_prefix=list(framing.query_prefix),
            doc_prefix=list(framing.doc_prefix),
            eos=framing.eos,
            pad=framing.pad,
        )
        self._tail.write(trailer.pack())
        self._tail.flush()
        return trailer, framing, warnings

    def _kept_rows(self, usable: list[NDArray[np.bool_]]) -> NDArray[np.intp]:
        """Return the samples whose two rows are both usable. Reject a set that loses more than a few."""
        kept = np.flatnonzero(np.logical_and(*usable))
        lost = self._rows - len(kept)
        if is_tolerable(lost, self._rows):
            return kept
        role, is_usable = min(zip(self._roles, usable, strict=True), key=lambda pair: pair[1].sum())
        cause, place = self._describe_unusable(is_usable)
        outcome = f"the set would lose {lost:,} samples" if len(kept) else "no sample is left"
        remedy = "Embed those samples again, or remove them from all three files"
        raise InputError(role.path, f"{cause}, so {outcome}", remedy, place)

    def _describe_unusable(self, is_usable: NDArray[np.bool_]) -> tuple[str, str]:
        """Return the `cause` and the `place` of the problem with one archive's unusable rows."""
        bad = np.flatnonzero(~is_usable)
        cause = f"{len(bad):,} of {self._rows:,} rows are zero or not finite"
        return cause, f"row {listed(bad, 10)} (from 0)"

    def _in_parallel(self) -> tuple[tuple[Lines, NDArray[np.int64]], list[NDArray[np.bool_]]]:
        """Write the tokens and both embeddings at once. Return the lines, and the usable rows."""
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
        """Pass the items on, and end this thread as soon as another has failed."""
        for item in items:
            if self._failed.is_set():
                raise _CancelledError
            yield item

    def _append(self, array: NDArray[Any]) -> None:
        self._tail.write(array.data)

    def _read_lines(self, rows: int) -> Lines:
        with closing(read_blocks(self._text, lambda _: self._progress.tick())) as preview:
            padding = find_padding(self._until_failure(preview), self._settings)
        blocks = self._until_failure(read_blocks(self._text, self._progress.advance))
        return Lines(self._text, blocks, self._settings, padding, rows, self._append)

    def _write_tokens(self) -> tuple[Lines, NDArray[np.int64]]:
        lines = self._read_lines(self._rows)
        if (lengths := lines.text_lengths()) is None:
            raise self._count_mismatch(lines)
        return lines, lengths

    def _write_role(self, index: int) -> NDArray[np.bool_]:
        """Write the queries' embeddings (0) or the documents' (1), and return which rows are usable."""
        writer, usable = self._writer_at(index * self.embedding_bytes), []
        for block in self._until_failure(self._roles[index].blocks(self._width, self._store)):
            rows, is_usable = normalised(block)
            writer.write(rows.data)
            usable.append(is_usable)
            self._progress.advance(rows.nbytes)
        writer.flush()
        return np.concatenate(usable)

    def _count_mismatch(self, lines: Lines) -> InputError:
        blanks = f" ({lines.total:,} with the blank ones)" if lines.total > lines.filled else ""
        counts = " and ".join(f"{role.path.name} has {role.rows:,} rows" for role in self._roles)
        return InputError(
            self._text,
            f"it has {lines.filled:,} lines{blanks}, {counts}",
            "A set needs one line and one row in each archive for every sample, and at least one",
        )
