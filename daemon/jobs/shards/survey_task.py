"""The survey of one shard, which runs in a builder: what is asked, what is found, and how."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.config.schema import CONFIG_NAME
from shardfeed.daemon.file_io import unchanged
from shardfeed.daemon.jobs.shards.contents.guesses import (
    ends_in_zeros,
    other_dtype,
    written_part,
    wrong_width_error,
)
from shardfeed.daemon.jobs.shards.contents.head import (
    Document,
    first_documents,
    held_out_tokens,
    join_documents,
    joined_mask,
    no_document_error,
)
from shardfeed.daemon.jobs.shards.contents.layout import (
    ContradictionError,
    NotAShardError,
    ShardFile,
    ShardLayout,
    open_shard,
)
from shardfeed.daemon.jobs.shards.contents.masks import find_mask
from shardfeed.daemon.jobs.shards.contents.separator_position import (
    SeparatorPosition,
    shown_position,
)
from shardfeed.daemon.jobs.shards.contents.separators import separator_doubt
from shardfeed.daemon.jobs.shards.folder import ShardFiles, shard_files
from shardfeed.daemon.jobs.shards.formats import recognise
from shardfeed.daemon.jobs.text.receipt import receipt_of_shard
from shardfeed.daemon.problems import InputError, Problem, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.errors import NotReadyError
from shardfeed.protocol.files import Stamp
from shardfeed.protocol.streams.tokens.shard import Shard, ShardFolder, prefix_bytes, sampled_digest
from shardfeed.protocol.streams.validation.piece import Piece

JUDGED_KEYS = "dtype", "separator", "separator_position"
"""The keys of `[shards]` whose defaults are checked: a shard that contradicts a default is rejected."""


@dataclass(frozen=True)
class SurveySettings:
    """All that a survey depends on, besides the shard's files.

    The fields go into each shard's fingerprint in this order, so never reorder them.
    """

    dtype: str
    separator: int
    before: bool
    """Whether separators come before their documents."""
    allow_zero_tail: bool
    documents: int
    """The number of documents in the head. It is 0 for a shard that `[val]` does not take."""
    unset: tuple[str, ...] = ()
    """The `JUDGED_KEYS` that the configuration leaves at their defaults."""
    is_first: bool = False
    """Whether the shard is the first of its series, in which `[val]` takes some shard."""
    is_followed: bool = False
    """Whether the shard is the first of its series, and `[val]` takes a later shard of that series."""
    checks: int = 5
    """The version of the survey itself. Raise it to have every shard surveyed once more."""


class SurveyRequest(NamedTuple):
    name: str
    files: ShardFiles
    settings: SurveySettings


@dataclass(frozen=True)
class StoredHead:
    """A shard's first documents as a piece in the store, and the encoding that they were stored in."""

    piece: str
    """The key of the stored piece."""
    documents: int
    dtype: str
    separator: int


@dataclass(frozen=True)
class Survey:
    """What was learned from one shard.

    The builder leaves out `files` and `is_refuted`. `merge_with_last_survey` fills them in.
    """

    shard: Shard | None = None
    """The shard as token streams read it, or None while they cannot."""
    head: StoredHead | None = None
    warnings: tuple[Problem, ...] = ()
    unfinished: bool = False
    """Whether the shard ends in a long run of zeros, which its writer has yet to fill."""
    not_a_shard: str = ""
    """What the file is, such as "a loss mask", if it proved not to be a shard."""
    files: ShardFiles = ()
    """The files that were surveyed, with the stamps that they had."""
    is_masked: bool = False
    """Whether samples of the shard's loss mask leave something out. Only the index can be sure."""
    separator: int | None = None
    """The separator that the shard was surveyed with."""
    is_before: bool = False
    """Whether the shard is read with its separators before its documents."""
    prefix: str = ""
    """The digest of the shard's first bytes; prefixes.py says what it is for."""
    is_refuted: bool = False
    """Whether an earlier survey gave val.bin a head that has proved wrong."""
    separator_doubt: Problem | None = None
    """Why the default separator does not fit a shard that `[val]` does not take. Windows need none."""
    head_ends: tuple[int, ...] | None = None
    """Where each document of the head ends, if the shard was made from text."""


def survey_shards(
    progress: Progress, folder: Path, store: Store, requests: list[SurveyRequest]
) -> list[Outcome]:
    """Survey these shards, and return an outcome for each, so that a bad one does not stop the rest."""
    outcomes = []
    for done, request in enumerate(requests):
        progress.begin_reading(request.name, len(requests), done)
        outcomes.append(Task(_survey, folder, store, request).run(progress))
    return outcomes


def find_changed_shards(progress: Progress, folder: Path, shards: list[Shard]) -> list[str]:
    """Return the names of the shards whose files no longer hold the tokens that were surveyed."""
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
        # A companion that was not listed must stay absent. But on a file system that ignores case, a
        # listed one also answers to its other spelling.
        if not any(name.lower() == listed.lower() for listed, _ in request.files):
            stamps[folder / name] = None
    path, settings = folder / request.name, request.settings
    with (
        unchanged(stamps),
        open_shard(path, settings.dtype, progress.tick) as file,
        _mentioning_init(settings.unset),
    ):
        try:
            layout = recognise(file)
        except NotAShardError as what:
            return Survey(not_a_shard=str(what))
        if layout.assumed and (dtype := other_dtype(file, settings.separator)):
            raise wrong_width_error(file, dtype)
        shown, receipt = None, receipt_of_shard(path)
        if receipt:
            # Its separators follow its documents, and the text job checks which id they are.
            settings = replace(settings, before=False)
        else:
            shown = shown_position(file, layout, settings.separator, settings.is_first)
        # A shard that begins with a separator has the same head under either position, so it needs
        # no setting. But the later shards of its series do, and they cannot show the position.
        needs_setting = shown and not shown.is_stated and settings.is_followed
        if shown and not needs_setting and "separator_position" in settings.unset:
            settings = replace(settings, before=shown.is_before)
        if not settings.allow_zero_tail and ends_in_zeros(file, layout):
            return _survey_unfinished(file, layout, store, settings)
        documents = _head_documents(file, layout, settings)
        warnings = (
            () if receipt else layout.warnings + _check_settings(file, layout, settings, shown)
        )
        head = _store_head(file, layout, documents, store, settings)
        held_out = held_out_tokens(layout, documents, settings.documents)
        digest = sampled_digest(
            file.descriptor, layout.start, layout.tokens * layout.dtype.itemsize
        )
        shard = Shard(request.name, layout.dtype.str, layout.start, layout.tokens, digest, held_out)
        mask = find_mask(file, layout)
        return Survey(
            shard,
            head,
            warnings,
            is_masked=mask is not None and mask.is_seen_to_mask(),
            separator=settings.separator,
            is_before=settings.before,
            prefix=sampled_digest(file.descriptor, layout.start, prefix_bytes(shard.nbytes)),
            separator_doubt=(
                separator_doubt(file, layout, settings.separator)
                if "separator" in settings.unset and not settings.documents
                else None
            ),
            head_ends=tuple(document.end for document in documents) if receipt else None,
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


def _head_documents(
    file: ShardFile, layout: ShardLayout, settings: SurveySettings
) -> list[Document]:
    if not settings.documents:
        return []
    documents = first_documents(
        file, layout, settings.separator, settings.before, settings.documents
    )
    if not documents:
        raise no_document_error(file, layout, settings.separator, layout.tokens)
    return documents


def _store_head(
    file: ShardFile,
    layout: ShardLayout,
    documents: list[Document],
    store: Store,
    settings: SurveySettings,
) -> StoredHead | None:
    if not documents:
        return None
    tokens, ends = join_documents(file, layout, documents, settings.separator, settings.dtype)
    mask = joined_mask(find_mask(file, layout), documents)
    piece = store.put("piece", Piece(tokens.tobytes(), ends, mask).dump())
    return StoredHead(piece, len(documents), settings.dtype, settings.separator)


def _survey_unfinished(
    file: ShardFile, layout: ShardLayout, store: Store, settings: SurveySettings
) -> Survey:
    """Survey a shard whose end is still zeros.

    Token streams must wait for the rest of it. val.bin need not, if the whole head is there.
    """
    head = None
    with suppress(InputError):
        documents = _head_documents(file, layout, settings)
        if len(documents) == settings.documents:
            _check_settings(file, written_part(file, layout), settings, None)
            head = _store_head(file, layout, documents, store, settings)
    val_waits = settings.documents and not head
    waiting = "val.bin and token streams leave" if val_waits else "token streams leave"
    problem = warning(
        file.path,
        f"it ends in a long run of zeros, so it looks unfinished, and {waiting} it out",
        "Let its writer finish, or set shards.allow_zero_tail = true if the zeros are meant",
    )
    return Survey(None, head, (problem,), unfinished=True)


def _check_settings(
    file: ShardFile, layout: ShardLayout, settings: SurveySettings, shown: SeparatorPosition | None
) -> tuple[Problem, ...]:
    """Return a warning if the shard contradicts a setting. Raise if it contradicts a default."""
    if not (settings.documents or settings.is_followed):  # val.bin does not depend on this shard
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
