"""The builder's task that exports the BPE table and the pipeline, and the record that it returns."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.file_io import unchanged
from shardfeed.daemon.jobs.bpe.table import BpeTable, TableBuilder
from shardfeed.daemon.jobs.tokenizer.loader import import_transformers, load_tokenizer
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from shardfeed.daemon.jobs.tokenizer.source import download, read_files
from shardfeed.daemon.problems import InputError, Problem, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Stamp
from shardfeed.protocol.objects import DamagedObjectError, digest_of

REVISION = 3
"""Raise this when an export makes something else of the same files. They are then exported again."""
_RENUMBERED = "its last change renumbered or removed"


@dataclass(frozen=True)
class ExportSettings:
    source: str
    special_tokens: tuple[str, ...]
    entries: str


@dataclass(frozen=True)
class ExportedTable:
    """What the catalog holds of an export."""

    key: str
    """The table's key in the store."""
    content: str
    """The digest of the tokenizer's files."""
    settings: ExportSettings
    tokens: int
    merges: int
    added_ids: tuple[int, ...]
    warnings: tuple[Problem, ...]
    end_of_text: int | None = None
    """The id that most likely ends a document."""
    revision: int = 0
    pipeline: str = ""
    """The pipeline's key in the store. It is empty in a record of release 0.1 that has no pipeline."""


def concerns_shards(problem: Problem) -> bool:
    """Return whether an export's warning matters only if the shards were made with this tokenizer."""
    return problem.cause.startswith(_RENUMBERED)


def export_table(
    progress: Progress,
    store: Store,
    settings: ExportSettings,
    location: Path | str,
    stamps: dict[Path, Stamp],
    before: ExportedTable | None,
) -> ExportedTable:
    """Store the tokenizer's table and pipeline, unless the last export, `before`, is still right.

    `location` is a path, or the name of a repository on the hub.
    """
    progress.begin(settings.source)
    shown = settings.source if isinstance(location, str) else str(location)
    if isinstance(location, str):
        location = download(settings.source, location)
    progress.begin_reading(settings.source)
    with unchanged(stamps):
        files = read_files(location)
    content = digest_of(repr([(name, digest_of(data)) for name, data in files.items()]).encode())
    is_same = before is not None and (before.content, before.settings) == (content, settings)
    is_current = before is not None and is_same and before.revision == REVISION
    if before and is_current and all(map(store.is_sound, (before.key, before.pipeline))):
        return before
    progress.begin(settings.source)
    import_transformers(shown)
    progress.begin_reading(settings.source)
    with store.scratch_folder() as scratch:
        loaded = load_tokenizer(shown, files, scratch, settings.special_tokens)
    progress.tick()
    table_builder = TableBuilder(loaded.backend, settings.entries)
    try:
        table = table_builder.table()
        key = store.put("bpe", table.pack())
        table_builder.verify(store.read(key))
    except ValueError as failure:
        raise InputError(shown, str(failure), "The table cannot stand for this tokenizer") from None
    warnings = [
        warning(
            shown, f"its model has {option} on", "A reader of the table alone must implement that"
        )
        for option in loaded.options
    ]
    if before and is_same:
        warnings += filter(concerns_shards, before.warnings)
    elif before and before.settings.entries == settings.entries:
        with suppress(DamagedObjectError):
            old = BpeTable.unpack(store.read(before.key))
            warnings += _renumbering_warnings(shown, old, table, before.settings.special_tokens)
    return ExportedTable(
        key=key,
        content=content,
        settings=settings,
        tokens=len(table.entries),
        merges=len(table.merges),
        added_ids=tuple(sorted(table_builder.added)),
        warnings=tuple(warnings),
        end_of_text=loaded.end_of_text,
        revision=REVISION,
        pipeline=_store_pipeline(store, loaded.pipeline, before),
    )


def _store_pipeline(store: Store, pipeline: Pipeline, before: ExportedTable | None) -> str:
    """Store the pipeline, and return its key.

    One that equals the last keeps that key, so that the encoder file keeps its bytes and its version.
    """
    if before and before.pipeline:
        with suppress(DamagedObjectError):
            if Pipeline.unpack(store.read(before.pipeline)) == pipeline:
                return before.pipeline
    return store.put("pipeline", pipeline.pack())


def _renumbering_warnings(
    source: str, old: BpeTable, new: BpeTable, old_special_tokens: tuple[str, ...]
) -> list[Problem]:
    """Warn if tokens of the old table have moved or gone, since shards may hold their ids.

    Tokens that only `bpe.special_tokens` put at the table's end may go: no shard is stale then.
    """
    special = {token.encode() for token in old_special_tokens}
    moved = sum(was not in (now, b"") for was, now in zip(old.entries, new.entries, strict=False))
    removed = sum(was not in special for was in old.entries[len(new.entries) :])
    if not moved + removed:
        return []
    cause = f"{_RENUMBERED} {moved + removed:,} tokens"
    return [warning(source, cause, "Shards tokenized earlier may be stale; tokenize them again")]
