"""Builder tasks for the BPE table."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.jobs.bpe.extract import Extraction
from shardfeed.daemon.jobs.bpe.load import import_transformers, load_tokenizer
from shardfeed.daemon.jobs.bpe.source import download, read_files
from shardfeed.daemon.jobs.bpe.table import BpeTable
from shardfeed.daemon.problems import InputError, Problem, warning
from shardfeed.daemon.reading import unchanged
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.objects import DamagedObjectError, digest_of
from shardfeed.protocol.stamp import Stamp

_REVISION = 2
"""Grows when an export finds out more about the same files."""
_RENUMBERED = "its last change renumbered or removed"


@dataclass(frozen=True)
class ExportSettings:
    source: str
    special_tokens: tuple[str, ...]
    entries: str


@dataclass(frozen=True)
class Exported:
    key: str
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
    """The key of the tokenizer as it was loaded. The first release stored none."""


def concerns_shards(problem: Problem) -> bool:
    """Whether a warning of an export matters only if the shards were made with this tokenizer."""
    return problem.cause.startswith(_RENUMBERED)


def export_table(
    progress: Progress,
    store: Store,
    settings: ExportSettings,
    location: Path | str,
    stamps: dict[Path, Stamp],
    before: Exported | None,
) -> Exported:
    """`location` is a path, or the name of a repository on the hub."""
    progress.begin(settings.source)
    shown = settings.source if isinstance(location, str) else str(location)
    if isinstance(location, str):
        location = download(settings.source, location)
    progress.begin_reading(settings.source)
    with unchanged(stamps):
        files = read_files(location)
    content = digest_of(repr([(name, digest_of(data)) for name, data in files.items()]).encode())
    is_same = before is not None and (before.content, before.settings) == (content, settings)
    is_current = before is not None and is_same and before.revision == _REVISION
    if before and is_current and all(map(store.is_sound, (before.key, before.pipeline))):
        return before
    progress.begin(settings.source)
    import_transformers(shown)
    progress.begin_reading(settings.source)
    with store.scratch_folder() as scratch:
        loaded = load_tokenizer(shown, files, scratch, settings.special_tokens)
    progress.tick()
    extraction = Extraction(loaded.backend, settings.entries)
    try:
        table = extraction.table()
        key = store.put("bpe", table.pack())
        extraction.verify(store.read(key))
    except ValueError as failure:
        raise InputError(shown, str(failure), "The table cannot stand for this tokenizer") from None
    warnings = [
        warning(
            shown, f"its model has {option} on", "A reader of the table alone must implement that"
        )
        for option in loaded.options
    ]
    if before and is_same and before.key == key:
        warnings += filter(concerns_shards, before.warnings)
    elif before and before.settings.entries == settings.entries:
        with suppress(DamagedObjectError):
            warnings += _renumbering(shown, BpeTable.unpack(store.read(before.key)), table)
    return Exported(
        key=key,
        content=content,
        settings=settings,
        tokens=len(table.entries),
        merges=len(table.merges),
        added_ids=tuple(sorted(extraction.added)),
        warnings=tuple(warnings),
        end_of_text=loaded.end_of_text,
        revision=_REVISION,
        pipeline=store.put("pipeline", loaded.pipeline.pack()),
    )


def _renumbering(source: str, old: BpeTable, new: BpeTable) -> list[Problem]:
    kept = sum(was == now or not was for was, now in zip(old.entries, new.entries, strict=False))
    if kept == len(old.entries):
        return []
    cause = f"{_RENUMBERED} {len(old.entries) - kept:,} tokens"
    return [warning(source, cause, "Shards tokenized earlier may be stale; tokenize them again")]
