"""Where a root's shards are, and which files there are shards, going by what they hold."""

import os
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.shards.contents.layout import NotAShardError
from shardfeed.daemon.jobs.shards.folder import (
    ClassifiedFiles,
    OtherInputs,
    PassedOver,
    classify_files,
    tally_passed_over,
    watch_spec,
)
from shardfeed.daemon.jobs.shards.formats import guess_dtype
from shardfeed.daemon.jobs.shards.formats.raw import SHARD_SUFFIXES
from shardfeed.daemon.problems import InputChangedError, InputError
from shardfeed.daemon.watching.listing import Listing
from shardfeed.daemon.watching.scan import scan


@dataclass(frozen=True)
class FolderContents:
    """What a shards folder holds."""

    sizes: dict[str, int]
    """The size of each shard in bytes, in name order. Damaged shards are among them."""
    passed_over: PassedOver
    unreadable: dict[str, str]


def find_folder(config: Config) -> str:
    """Return `shards.dir` if it exists, and else the deepest folder that holds all the root's shards."""
    if os.path.lexists(config.resolve(config.shards.dir)):
        return config.shards.dir
    _, files, others = _list_files(config, ".")
    folders: set[PurePosixPath] = set()
    for name in files.shards:
        folder = PurePosixPath(name).parent
        is_candidate = name.lower().endswith(SHARD_SUFFIXES) and not others.has(name)
        if is_candidate and folder not in folders and _is_sound_shard(config.root / name):
            folders.add(folder)
    if not folders:
        return config.shards.dir
    common = os.path.commonpath(folders)
    while not common.isprintable():  # TOML cannot hold a name that is not UTF-8
        common = os.path.dirname(common)
    return f"./{common}" if common.startswith("~") else common or "."


def list_shards(config: Config, where: str) -> list[str]:
    """Return the files in the folder `where` that are shards, going by their names."""
    return sorted(_list_files(config, where)[1].shards)


def read_contents(config: Config, where: str) -> FolderContents:
    """List the folder `where`, and open its files to see which are really shards."""
    listing, files, others = _list_files(config, where)
    folder, sizes, by_content = config.resolve(where), {}, {}
    for name, own_files in sorted(files.shards.items()):
        # Opening a file that has an index would check all of the index, which can take minutes.
        if len(own_files) == 1 and (what := _why_not_a_shard(folder / name)):
            by_content[name] = what
        else:
            sizes[name] = listing.files[name].size
    return FolderContents(
        sizes, tally_passed_over(listing, files, by_content, others), listing.unreadable
    )


def _list_files(config: Config, where: str) -> tuple[Listing, ClassifiedFiles, OtherInputs]:
    outputs = [config.resolve(config.bpe.path), *filter(None, [config.encoder_file])]
    val = config.resolve(config.val.path)
    if (manifest := val.with_suffix(".json")).exists():  # then val.bin is a daemon's
        outputs += [val, manifest]
    folder = config.resolve(where)
    others = OtherInputs.within(folder, config)
    listing = scan(replace(watch_spec(folder, config.shards, others), ignored=tuple(outputs)))
    return listing, classify_files(listing.files, config.shards), others


def _is_sound_shard(path: Path) -> bool:
    try:
        guess_dtype(path)
    except (NotAShardError, InputError, InputChangedError, OSError):
        return False
    return True


def _why_not_a_shard(path: Path) -> str | None:
    """Return what the file is, if it proves not to be a shard."""
    try:
        guess_dtype(path)
    except NotAShardError as what:
        return str(what)
    except (InputError, InputChangedError, OSError):
        pass
    return None
