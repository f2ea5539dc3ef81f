"""Builder tasks for the BPE table."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.bpe.extract import Extraction
from shardfeed.daemon.bpe.source import download, load_backend, read_files
from shardfeed.daemon.bpe.table import Table
from shardfeed.daemon.building.builder import Progress
from shardfeed.daemon.files import unchanged
from shardfeed.daemon.problems import InputError, Problem, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.store.outputs import Output, Published
from shardfeed.protocol.objects import DamagedObjectError, digest_of
from shardfeed.protocol.stamp import Stamp


class Recipe(NamedTuple):
    source: str
    special_tokens: tuple[str, ...]
    entries: str


class Exported(NamedTuple):
    key: str
    content: str
    """The digest of the tokenizer's files."""
    recipe: Recipe
    tokens: int
    merges: int
    added_ids: tuple[int, ...]
    warnings: tuple[Problem, ...]


def export_table(
    progress: Progress,
    store: Store,
    recipe: Recipe,
    location: Path | str,
    stamps: dict[Path, Stamp | None],
    before: Exported | None,
) -> Exported:
    """`location` is a path, or the name of a repository on the hub."""
    progress.begin(recipe.source)
    shown = recipe.source if isinstance(location, str) else str(location)
    if isinstance(location, str):
        location = download(recipe.source, location)
    with unchanged(stamps):
        files = read_files(location)
    content = digest_of(repr([(name, digest_of(data)) for name, data in files.items()]).encode())
    if (
        before
        and (before.content, before.recipe) == (content, recipe)
        and store.is_sound(before.key)
    ):
        return before
    # transformers gets a copy, which holds no code and cannot change under it.
    with store.scratch_folder() as copy:
        for name, data in files.items():
            (copy / name).write_bytes(data)
        backend = load_backend(shown, copy, recipe.special_tokens)
    progress.tick()
    extraction = Extraction(backend, recipe.entries)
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
    if before and before.recipe.entries == recipe.entries:
        with suppress(DamagedObjectError):
            warnings += _renumbering(shown, Table.unpack(store.read(before.key)), table)
    added = tuple(sorted(extraction.added))
    return Exported(
        key, content, recipe, len(table.entries), len(table.merges), added, tuple(warnings)
    )


def publish_table(progress: Progress, store: Store, key: str, output: Output) -> Published:
    progress.begin(output.name)
    return output.publish([store.read(key)])


def _renumbering(source: str, old: Table, new: Table) -> list[Problem]:
    kept = sum(was == now or not was for was, now in zip(old.entries, new.entries, strict=False))
    if kept == len(old.entries):
        return []
    cause = f"its last change renumbered or removed {len(old.entries) - kept:,} tokens"
    return [warning(source, cause, "Shards tokenized earlier may be stale; tokenize them again")]
