"""Builder tasks on shards: find out what each one is, and store its head as a piece of val.bin."""

from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.building.builder import Outcome, Progress, Task
from shardfeed.daemon.files import unchanged
from shardfeed.daemon.problems import InputError, Problem, warning
from shardfeed.daemon.shards.formats import recognise
from shardfeed.daemon.shards.guesses import ends_in_zeros, other_dtype
from shardfeed.daemon.shards.head import first_documents, joined, no_document
from shardfeed.daemon.shards.layout import Layout, NotAShardError, ShardFile, mapped
from shardfeed.daemon.shards.names import Look, files_of
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.val.head import Head
from shardfeed.protocol.errors import NotReadyError
from shardfeed.protocol.stamp import Stamp
from shardfeed.protocol.streams.tokens.shard import Shard, ShardFolder, sampled_digest
from shardfeed.protocol.streams.validation.piece import pack_piece


class Recipe(NamedTuple):
    """The settings that a survey depends on."""

    dtype: str
    separator: int
    before: bool
    allow_zero_tail: bool
    documents: int
    """0 for a shard that `[val]` does not match."""


class Order(NamedTuple):
    name: str
    look: Look
    recipe: Recipe


class Survey(NamedTuple):
    shard: Shard | None = None
    head: Head | None = None
    warnings: tuple[Problem, ...] = ()
    unfinished: bool = False


def survey_shards(
    progress: Progress, folder: Path, store: Store, orders: list[Order]
) -> list[Outcome]:
    outcomes = []
    for done, order in enumerate(orders):
        progress.begin(order.name, len(orders), done)
        outcomes.append(Task(_survey, folder, store, order).run(progress))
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


def _survey(progress: Progress, folder: Path, store: Store, order: Order) -> Survey:
    stamps: dict[Path, Stamp | None] = {folder / name: stamp for name, stamp in order.look}
    for name in files_of(order.name):
        # On a file system that ignores case, a listed companion also answers to its other spelling.
        if not any(name.lower() == listed.lower() for listed, _ in order.look):
            stamps[folder / name] = None
    path, recipe = folder / order.name, order.recipe
    with unchanged(stamps), mapped(path, recipe.dtype, progress.tick) as file:
        try:
            layout = recognise(file)
        except NotAShardError:
            return Survey()
        if dtype := other_dtype(file, layout, recipe.separator):
            cause = f'its tokens look like {dtype}, but shards.dtype is "{recipe.dtype}"'
            raise InputError(path, cause, f'Set shards.dtype = "{dtype}", or write the shard again')
        if not recipe.allow_zero_tail and ends_in_zeros(file, layout):
            return _unfinished(file, layout, store, recipe)
        head, held_out = _head(file, layout, store, recipe) if recipe.documents else (None, 0)
        digest = sampled_digest(
            file.descriptor, layout.start, layout.tokens * layout.dtype.itemsize
        )
        shard = Shard(order.name, layout.dtype.str, layout.start, layout.tokens, digest, held_out)
        return Survey(shard, head, layout.warnings + _position_warning(file, layout, recipe))


def _head(file: ShardFile, layout: Layout, store: Store, recipe: Recipe) -> tuple[Head, int]:
    """The stored head, and how many tokens it keeps out of training."""
    documents = first_documents(file, layout, recipe.separator, recipe.before, recipe.documents)
    if not documents:
        raise no_document(file, layout, recipe.separator, layout.tokens)
    tokens, ends = joined(file, layout, documents, recipe.separator, recipe.dtype)
    piece = store.put("piece", pack_piece(tokens.tobytes(), ends))
    head = Head(piece, len(documents), recipe.dtype, recipe.separator)
    return head, documents[-1].end if len(documents) == recipe.documents else layout.tokens


def _unfinished(file: ShardFile, layout: Layout, store: Store, recipe: Recipe) -> Survey:
    """Token streams must wait for the rest. val.bin need not, if all its documents are there."""
    try:
        head = _head(file, layout, store, recipe)[0] if recipe.documents else None
    except InputError:
        head = None
    if head and head.documents < recipe.documents:
        head = None
    waiting = (
        "token streams leave" if head or not recipe.documents else "val.bin and token streams leave"
    )
    problem = warning(
        file.path,
        f"it ends in a long run of zeros, so it looks unfinished, and {waiting} it out",
        "Let its writer finish, or set shards.allow_zero_tail = true if the zeros are meant",
    )
    return Survey(None, head, (problem,), unfinished=True)


def _position_warning(file: ShardFile, layout: Layout, recipe: Recipe) -> tuple[Problem, ...]:
    if layout.format != "llm.c" or recipe.before or not recipe.documents:
        return ()
    ends = file.read(layout, 0, 1)[0], file.read(layout, layout.tokens - 1, layout.tokens)[0]
    if recipe.separator in ends:
        return ()
    cause = "llm.c puts separators before documents, so the first one here may be a fragment"
    return (warning(file.path, cause, 'Set shards.separator_position = "before"'),)
