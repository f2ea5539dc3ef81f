"""Builder tasks on shards: find out what each one is, and store its head as a piece of val.bin."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.config.schema import CONFIG_NAME
from shardfeed.daemon.file_io import unchanged
from shardfeed.daemon.jobs.shards.formats import recognise
from shardfeed.daemon.jobs.shards.guesses import (
    ends_in_zeros,
    other_dtype,
    written_part,
    wrong_width,
)
from shardfeed.daemon.jobs.shards.head import (
    Document,
    first_documents,
    held_out_tokens,
    joined,
    no_document,
)
from shardfeed.daemon.jobs.shards.layout import (
    ContradictionError,
    NotAShardError,
    ShardFile,
    ShardLayout,
    opened,
)
from shardfeed.daemon.jobs.shards.names import ShardFiles, shard_files
from shardfeed.daemon.jobs.shards.position import Position, shown_position
from shardfeed.daemon.jobs.shards.separators import separator_doubt
from shardfeed.daemon.problems import InputError, Problem, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.errors import NotReadyError
from shardfeed.protocol.files import Stamp
from shardfeed.protocol.streams.tokens.shard import Shard, ShardFolder, prefix_bytes, sampled_digest
from shardfeed.protocol.streams.validation.format import pack_piece

JUDGED_KEYS = "dtype", "separator", "separator_position"
"""The keys of `[shards]` whose defaults apply only to a shard that does not contradict them."""


@dataclass(frozen=True)
class SurveySettings:
    dtype: str
    separator: int
    before: bool
    allow_zero_tail: bool
    documents: int
    """0 for a shard that `[val]` does not match."""
    unset: tuple[str, ...] = ()
    """Those of `JUDGED_KEYS` that the configuration does not give."""
    is_first: bool = False
    """Whether the shard is the first of its series; see `position`."""
    is_followed: bool = False
    """Whether `[val]` matches a later shard of the series that this one is the first of."""
    checks: int = 4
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
    is_before: bool = False
    """Whether it is read with its separators before its documents."""
    prefix: str = ""
    """The digest of the shard's first bytes; see `prefixes`."""
    is_refuted: bool = False
    """Whether an earlier survey gave val.bin a head that has proved wrong. The job fills it in."""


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
    with (
        unchanged(stamps),
        opened(path, settings.dtype, progress.tick) as file,
        _mentioning_init(settings.unset),
    ):
        try:
            layout = recognise(file)
        except NotAShardError as what:
            return Survey(not_a_shard=str(what))
        if layout.assumed and (dtype := other_dtype(file, settings.separator)):
            raise wrong_width(file, dtype)
        shown = shown_position(file, layout, settings.separator, settings.is_first)
        # A shard that begins with a separator has one head under either position. So by itself it
        # needs no setting, but the later shards of its series do.
        is_followed = shown and not shown.is_stated and settings.is_followed
        if shown and not is_followed and "separator_position" in settings.unset:
            settings = replace(settings, before=shown.is_before)
        if not settings.allow_zero_tail and ends_in_zeros(file, layout):
            return _unfinished(file, layout, store, settings)
        documents = _first_documents(file, layout, settings)
        warnings = layout.warnings + _doubts(file, layout, settings, shown)
        head = _stored_head(file, layout, documents, store, settings)
        held_out = held_out_tokens(layout, documents, settings.documents)
        digest = sampled_digest(
            file.descriptor, layout.start, layout.tokens * layout.dtype.itemsize
        )
        shard = Shard(request.name, layout.dtype.str, layout.start, layout.tokens, digest, held_out)
        is_unseparated = bool(layout.documents) and not _has(file, layout, settings.separator)
        return Survey(
            shard,
            head,
            warnings,
            is_unseparated=is_unseparated,
            is_before=settings.before,
            prefix=sampled_digest(file.descriptor, layout.start, prefix_bytes(shard.nbytes)),
        )


@contextmanager
def _mentioning_init(unset: tuple[str, ...]) -> Iterator[None]:
    """Add `shardfeed init` to a rejection whose remedy is to give a key that has its default."""
    try:
        yield
    except InputError as failure:
        _, file, place, cause, remedy = failure.problem
        if not any(re.search(rf"\bshards\.{key}\b", remedy) for key in unset):
            raise
        remedy += f". For a root with no {CONFIG_NAME}, `shardfeed init` writes one from the shards"
        raise type(failure)(file, cause, remedy, place) from None


def _has(file: ShardFile, layout: ShardLayout, separator: int) -> bool:
    """Going by its end and its start, the cheapest look first."""
    spans = (layout.tokens - 1, layout.tokens), (0, 1 << 14), (0, 1 << 20)
    return any(separator in file.read(layout, *span) for span in spans)


def _first_documents(
    file: ShardFile, layout: ShardLayout, settings: SurveySettings
) -> list[Document]:
    if not settings.documents:
        return []
    documents = first_documents(
        file, layout, settings.separator, settings.before, settings.documents
    )
    if not documents:
        raise no_document(file, layout, settings.separator, layout.tokens)
    return documents


def _stored_head(
    file: ShardFile,
    layout: ShardLayout,
    documents: list[Document],
    store: Store,
    settings: SurveySettings,
) -> Head | None:
    if not documents:
        return None
    tokens, ends = joined(file, layout, documents, settings.separator, settings.dtype)
    piece = store.put("piece", pack_piece(tokens.tobytes(), ends))
    return Head(piece, len(documents), settings.dtype, settings.separator)


def _unfinished(
    file: ShardFile, layout: ShardLayout, store: Store, settings: SurveySettings
) -> Survey:
    """Token streams must wait for the rest. val.bin need not, if all its documents are there."""
    head = None
    with suppress(InputError):
        documents = _first_documents(file, layout, settings)
        if len(documents) == settings.documents:
            _doubts(file, written_part(file, layout), settings, None)
            head = _stored_head(file, layout, documents, store, settings)
    val_waits = settings.documents and not head
    waiting = "val.bin and token streams leave" if val_waits else "token streams leave"
    problem = warning(
        file.path,
        f"it ends in a long run of zeros, so it looks unfinished, and {waiting} it out",
        "Let its writer finish, or set shards.allow_zero_tail = true if the zeros are meant",
    )
    return Survey(None, head, (problem,), unfinished=True)


def _doubts(
    file: ShardFile, layout: ShardLayout, settings: SurveySettings, shown: Position | None
) -> tuple[Problem, ...]:
    """Warn of a setting that the shard contradicts. Reject the shard if it contradicts a default."""
    if not (settings.documents or settings.is_followed):  # val.bin does not depend on it
        return ()
    key = "separator"
    doubt = separator_doubt(file, layout, settings.separator) if settings.documents else None
    if doubt is None and shown and shown.is_before != settings.before:
        key = "separator_position"
        cause = f"{shown.evidence} shards.separator = {settings.separator}"
        doubt = warning(file.path, cause, f'Set shards.{key} = "{shown.value}"')
    if doubt and key in settings.unset:
        raise ContradictionError(doubt.file, doubt.cause, doubt.remedy)
    return (doubt,) if doubt else ()
