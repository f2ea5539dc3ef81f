"""Which files in the shards folder are shards, and why each of the others is not. No I/O.

The watcher lists the files that may be shards or their companions, and only counts the rest.
`sort_files` then settles what takes more than one name: `shards.exclude` comes first, then
`shards.include`, then what is known of other tools' files.
"""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.config.schema import Shards
from shardfeed.daemon.jobs.shards.formats.datatrove import possibly_temporary
from shardfeed.daemon.jobs.shards.lookalikes import LOSS_MASK
from shardfeed.daemon.jobs.shards.names import ShardFiles, shard_files, shards_among
from shardfeed.daemon.jobs.shards.other_inputs import OtherInputs
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.protocol.files import Stamp
from shardfeed.protocol.streams.tokens import names as name_rules
from shardfeed.protocol.streams.tokens.names import (
    NameMatcher,
    is_companion,
    is_shard_name,
    is_visible,
    may_match,
)

OTHER_KIND = "another kind of file, going by its name"
"""The one reason that is not worth listing while there are shards."""
UNLISTED = "not listed"
"""How the reason begins for a file that the configuration accounts for. It is never shown."""
_EXCLUDED = "named in shards.exclude"
_INDEX_CACHE = "an index cache of Megatron or GPT-NeoX"
_REASONS_BY_ENDING = (
    (name_rules.TEMPORARY_ENDINGS, "a temporary name, so it may be unfinished"),
    (name_rules.TEXT_ENDINGS, "text or a table, which must first be written as token shards"),
    (name_rules.ARCHIVE_ENDINGS, "compressed or archived, so it must first be unpacked"),
    (name_rules.ARRAY_ENDINGS, "saved objects or arrays, which must first be written as .npy"),
)
_INDEX_CACHE_NAME = re.compile(
    r"""(   -(document|sample|shuffle|dataset|dataset_sample)_index   # Megatron Core
        |   _indexmap_[^/]*                                           # GPT-NeoX, early Megatron
        |   (^|/)[0-9a-f]{32}_((doc|sample|shuffle)_idx|(sample_)?index)  # Megatron of 2023
        )\.npy$""",
    re.VERBOSE,
)
_LOSS_MASK_NAME = re.compile(
    r"""(^|/)labels_mask_[^/]*$    # OLMo-core, open-instruct
        | _label_document\.bin$    # GPT-NeoX""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class SortedFiles:
    shards: dict[str, ShardFiles]
    refused: dict[str, str]
    """Files that would be shards but for a rule or a setting, each with the reason."""


def watch_spec(folder: Path, settings: Shards, others: OtherInputs) -> WatchSpec:
    names = _Wanted(tuple(settings.include), others)
    why_not = _WhyUnwanted(tuple(settings.exclude), others)
    return WatchSpec(folder, names, recursive=True, why_not=why_not)


def why_not_a_shard(name: str) -> str:
    """For a name that `is_shard_name` refuses."""
    if name_rules.is_in_system_folder(name):
        return OTHER_KIND
    ending = name_rules.ending_of(name)
    return next((why for endings, why in _REASONS_BY_ENDING if ending in endings), OTHER_KIND)


def known_by_name(name: str) -> str | None:
    """What another tool's file is, if its name ends as a shard's would and yet shows it to be none."""
    if name.endswith(".npy") and _INDEX_CACHE_NAME.search(name):
        return _INDEX_CACHE
    return LOSS_MASK if _LOSS_MASK_NAME.search(name) else None


def sort_files(files: dict[str, Stamp], settings: Shards) -> SortedFiles:
    """Each landing runs this for every file."""
    matcher = NameMatcher(files)
    included = matcher.match_any(settings.include)
    shards = shards_among(files, included)
    doubtful = [name for name in shards if _is_doubtful(name) and name not in included]
    refused = possibly_temporary(doubtful, files)
    for name in doubtful:
        if what := known_by_name(name):
            refused[name] = what
        elif not is_shard_name(name):  # it fits an entry as a glob, but that entry is a name
            refused[name] = why_not_a_shard(name)
    refused |= dict.fromkeys(matcher.match_any(settings.exclude) & shards.keys(), _EXCLUDED)
    for name in refused:
        del shards[name]
    return SortedFiles(shards, refused)


def leftovers(files: dict[str, Stamp], sorted_files: SortedFiles) -> dict[str, str]:
    """The listed files that are no shard, refused or not, nor the companion of one, with the reason."""
    names: Collection[str] = sorted_files.shards.keys() | sorted_files.refused.keys()
    if not (rest := files.keys() - names):
        return {}
    rest -= {companion for name in names for companion in shard_files(name)}
    return {name: _why_left_over(name) for name in rest}


def unmatched_entries(listing: Listing, settings: Shards) -> list[tuple[str, str]]:
    """The entries of `shards.exclude` and `shards.include` that match no file, each after its key."""
    entries = [("shards.exclude", entry) for entry in settings.exclude]
    entries += [("shards.include", entry) for entry in settings.include]
    if not entries:
        return []
    names = {*listing.files, *listing.unreadable, *(f"{name}/" for name in listing.unreadable)}
    names.update(*(tally.first for tally in listing.unwanted.values()))
    matcher = NameMatcher(names)
    return [(key, entry) for key, entry in entries if not matcher.match(entry).names]


def is_excluded(name: str, settings: Shards) -> bool:
    """For a file or folder that cannot be examined."""
    entries = tuple(settings.exclude)
    return bool(name) and (may_match(name, entries) or may_match(f"{name}/", entries))


def _why_left_over(name: str) -> str:
    if name_rules.is_in_system_folder(name):
        return OTHER_KIND
    return "an index or metadata with no shard beside it" if is_companion(name) else "empty"


@functools.lru_cache(maxsize=1 << 18)
def _is_doubtful(name: str) -> bool:
    return name.endswith("shuffled.ds") or bool(known_by_name(name)) or not is_shard_name(name)


@functools.lru_cache(maxsize=1 << 18)
def _may_be_input(name: str) -> bool:
    return is_shard_name(name) or (is_companion(name) and is_visible(name))


# These two are classes so that they pickle, and are equal to others with the same settings.


@dataclass(frozen=True)
class _Wanted:
    include: tuple[str, ...]
    others: OtherInputs

    def __call__(self, name: str) -> bool:
        if self.others.rules_out(name):
            return False
        return _may_be_input(name) or (
            bool(self.include) and may_match(name, self.include) and is_visible(name)
        )


@dataclass(frozen=True)
class _WhyUnwanted:
    exclude: tuple[str, ...]
    others: OtherInputs

    def __call__(self, name: str) -> str:
        if self.exclude and may_match(name, self.exclude):
            # A reason for each entry, so that the listing keeps a name that the entry matches.
            return f"{UNLISTED}: {[one for one in self.exclude if may_match(name, (one,))]}"
        return UNLISTED if self.others.has(name) else why_not_a_shard(name)
