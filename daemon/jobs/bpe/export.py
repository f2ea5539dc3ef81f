"""Builder tasks for the BPE table."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.files import unchanged
from shardfeed.daemon.jobs.bpe.extract import Extraction
from shardfeed.daemon.jobs.bpe.source import download, import_transformers, load_backend, read_files
from shardfeed.daemon.jobs.bpe.table import BpeTable
from shardfeed.daemon.problems import InputError, Problem, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.store.outputs import Output, Published
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.objects import DamagedObjectError, digest_of
from shardfeed.protocol.stamp import Stamp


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
    if (
        before
        and (before.content, before.settings) == (content, settings)
        and store.is_sound(before.key)
    ):
        return before
    progress.begin(settings.source)
    import_transformers()
    progress.begin_reading(settings.source)
    # transformers gets a copy, which holds no code and cannot change under it.
    with store.scratch_folder() as copy:
        for name, data in files.items():
            (copy / name).write_bytes(data)
        backend = load_backend(shown, copy, settings.special_tokens)
    progress.tick()
    extraction = Extraction(backend, settings.entries)
    try:
        table = extraction.table()
        key = store.put("bpe", table.pack())
        extraction.verify(store.read(key))
    except ValueError as failure:
        raise InputError(shown, str(failure), "The table cannot stand for this tokenizer") from None
    warnings = [
        warning(
            shown, f"its model has {option} on", "A C reader must implement that beyond the table"
        )
        for option in extraction.options
    ]
    if before and before.settings.entries == settings.entries:
        with suppress(DamagedObjectError):
            warnings += _renumbering(shown, BpeTable.unpack(store.read(before.key)), table)
    added = tuple(sorted(extraction.added))
    return Exported(
        key, content, settings, len(table.entries), len(table.merges), added, tuple(warnings)
    )


def publish_table(progress: Progress, store: Store, key: str, output: Output) -> list[Published]:
    progress.begin(output.name)
    return [output.publish([store.read(key)])]


def _renumbering(source: str, old: BpeTable, new: BpeTable) -> list[Problem]:
    kept = sum(was == now or not was for was, now in zip(old.entries, new.entries, strict=False))
    if kept == len(old.entries):
        return []
    cause = f"its last change renumbered or removed {len(old.entries) - kept:,} tokens"
    return [warning(source, cause, "Shards tokenized earlier may be stale; tokenize them again")]
