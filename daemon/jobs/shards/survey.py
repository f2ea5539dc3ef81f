"""Builder tasks on shards: find out what each one is, and store its head as a piece of val.bin."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.jobs.shards.formats import recognise
from shardfeed.daemon.jobs.shards.guesses import ends_in_zeros, other_dtype, wrong_width
from shardfeed.daemon.jobs.shards.head import first_documents, joined, no_document
from shardfeed.daemon.jobs.shards.layout import NotAShardError, ShardFile, ShardLayout, mapped
from shardfeed.daemon.jobs.shards.names import ShardFiles, shard_files
from shardfeed.daemon.jobs.shards.separators import separator_warnings
from shardfeed.daemon.problems import InputError, Problem, warning
from shardfeed.daemon.reading import unchanged
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.errors import NotReadyError
from shardfeed.protocol.stamp import Stamp
from shardfeed.protocol.streams.tokens.shard import Shard, ShardFolder, sampled_digest
from shardfeed.protocol.streams.validation.piece import pack_piece


@dataclass(frozen=True)
class SurveySettings:
    dtype: str
    separator: int
    before: bool
    allow_zero_tail: bool
    documents: int
    """0 for a shard that `[val]` does not match."""
    checks: int = 3
    """Raised by a release that surveys differently, so that each shard is surveyed once more."""


class SurveyRequest(NamedTuple):
    name: str
    files: ShardFiles
    settings: SurveySettings


@dataclass(frozen=True)
class Head:
    """A shard's first documents, in the store."""

    piece: str
    documents: int
    dtype: str
    separator: int


@dataclass(frozen=True)
class Survey:
    shard: Shard | None = None
    """None while token streams cannot read it."""
    head: Head | None = None
    warnings: tuple[Problem, ...] = ()
    unfinished: bool = False
    not_a_shard: str = ""
    """What the file is instead, if it is no shard."""
    files: ShardFiles = ()
    """What was surveyed. The job fills in this and the next."""
    was_edited: bool = False
    """Whether it was written to in place, with no change to its size or its sampled blocks."""
    is_unseparated: bool = False
    """Whether only an index shows where its documents end."""


def survey_shards(
    progress: Progress, folder: Path, store: Store, requests: list[SurveyRequest]
) -> list[Outcome]:
    outcomes = []
    for done, request in enumerate(requests):
        progress.begin_reading(request.name, len(requests), done)
        outcomes.append(Task(_survey, folder, store, request).run(progress))
    return outcomes


def no_longer_held(progress: Progress, folder: Path, shards: list[Shard]) -> list[str]:
    """Which of these shards token streams could not read any more."""
    files, lost = ShardFolder(str(folder)), []
    for done, shard in enumerate(shards):
        progress.begin(shard.name, len(shards), done)
        try:
            held = files.holds(shard)
        except NotReadyError:
            held = False
        if not held:
            lost.append(shard.name)
    return lost


def _survey(progress: Progress, folder: Path, store: Store, request: SurveyRequest) -> Survey:
    stamps: dict[Path, Stamp | None] = {folder / name: stamp for name, stamp in request.files}
    for name in shard_files(request.name):
        # On a file system that ignores case, a listed companion also answers to its other spelling.
        if not any(name.lower() == listed.lower() for listed, _ in request.files):
            stamps[folder / name] = None
    path, settings = folder / request.name, request.settings
    with unchanged(stamps), mapped(path, settings.dtype, progress.tick) as file:
        try:
            layout = recognise(file)
        except NotAShardError as what:
            return Survey(not_a_shard=str(what))
        if layout.assumed and (dtype := other_dtype(file, settings.separator)):
            raise wrong_width(file, dtype)
        if not settings.allow_zero_tail and ends_in_zeros(file, layout):
            return _unfinished(file, layout, store, settings)
        head, held_out = _head(file, layout, store, settings) if settings.documents else (None, 0)
        digest = sampled_digest(
            file.descriptor, layout.start, layout.tokens * layout.dtype.itemsize
        )
        shard = Shard(request.name, layout.dtype.str, layout.start, layout.tokens, digest, held_out)
        warnings = layout.warnings + _doubts(file, layout, settings)
        is_unseparated = bool(layout.documents) and not _has(file, layout, settings.separator)
        return Survey(shard, head, warnings, is_unseparated=is_unseparated)


def _has(file: ShardFile, layout: ShardLayout, separator: int) -> bool:
    """Going by its end and its start, the cheapest look first."""
    spans = (layout.tokens - 1, layout.tokens), (0, 1 << 14), (0, 1 << 20)
    return any(separator in file.read(layout, *span) for span in spans)


def _head(
    file: ShardFile, layout: ShardLayout, store: Store, settings: SurveySettings
) -> tuple[Head, int]:
    """The stored head, and how many tokens it keeps out of training."""
    documents = first_documents(
        file, layout, settings.separator, settings.before, settings.documents
    )
    if not documents:
        raise no_document(file, layout, settings.separator, layout.tokens)
    tokens, ends = joined(file, layout, documents, settings.separator, settings.dtype)
    piece = store.put("piece", pack_piece(tokens.tobytes(), ends))
    head = Head(piece, len(documents), settings.dtype, settings.separator)
    return head, documents[-1].end if len(documents) == settings.documents else layout.tokens


def _unfinished(
    file: ShardFile, layout: ShardLayout, store: Store, settings: SurveySettings
) -> Survey:
    """Token streams must wait for the rest. val.bin need not, if all its documents are there."""
    try:
        head, _ = _head(file, layout, store, settings) if settings.documents else (None, 0)
    except InputError:
        head = None
    if head and head.documents < settings.documents:
        head = None
    val_waits = settings.documents and not head
    waiting = "val.bin and token streams leave" if val_waits else "token streams leave"
    problem = warning(
        file.path,
        f"it ends in a long run of zeros, so it looks unfinished, and {waiting} it out",
        "Let its writer finish, or set shards.allow_zero_tail = true if the zeros are meant",
    )
    return Survey(None, head, (problem,), unfinished=True)


def _doubts(file: ShardFile, layout: ShardLayout, settings: SurveySettings) -> tuple[Problem, ...]:
    if not settings.documents:  # it needs no separator
        return ()
    return separator_warnings(file, layout, settings.separator, settings.before)
