"""Which files in the shards folder are shards, and why each of the others is passed over. No I/O.

A file must pass three tests, in this order:

1. `watch_spec` judges each name by itself. The watcher lists the files that may be shards or their
   companions, and only counts the rest.
2. `classify_files` judges the listed names together. `shards.exclude` comes first, then
   `shards.include`, and then what is known of other tools' files.
3. The survey opens the file, and may find that it holds no tokens. That test is in `formats`.

`tally_passed_over` gathers the files that failed any of the three, for `status` to show.
"""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from pathlib import Path

from shardfeed.daemon.config.schema import Config, Shards
from shardfeed.daemon.jobs.calibration.names import is_set_file
from shardfeed.daemon.jobs.calibration.parts.names import SETS_FOLDER, is_part_file
from shardfeed.daemon.jobs.shards.contents.lookalikes import LOSS_MASK
from shardfeed.daemon.jobs.shards.contents.masks import is_mask_name, mask_indexed_by, mask_names
from shardfeed.daemon.jobs.shards.formats import known_formats
from shardfeed.daemon.jobs.shards.formats.datatrove import possibly_temporary
from shardfeed.daemon.jobs.shards.formats.raw import SHARD_SUFFIXES
from shardfeed.daemon.jobs.text.names import is_text_file
from shardfeed.daemon.jobs.text.recipe import text_folder
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.watching.listing import Listing, Tally, WatchSpec
from shardfeed.protocol.files import Stamp
from shardfeed.protocol.streams.tokens import names as name_rules
from shardfeed.protocol.streams.tokens.names import (
    NameMatcher,
    is_companion,
    is_shard_name,
    is_visible,
    may_match,
)

ShardFiles = tuple[tuple[str, Stamp], ...]
"""The name and the stamp of a shard, and then those of its companions."""
PassedOver = dict[str, Tally]
"""The files that are not shards, by reason. Its size does not grow with the folder's."""

_OTHER_KIND = "another kind of file, going by its name"
"""The reason for a README and the like. It is shown only while the folder holds no shard."""
_UNLISTED = "not listed"
"""The start of the reason for a file that the configuration accounts for. It is never shown."""
_NAMES_IN_A_LINE = 3
_EXCLUDED = "named in shards.exclude"
_INDEX_CACHE = "an index cache of Megatron or GPT-NeoX"
_REASONS_BY_ENDING = (
    (name_rules.TEMPORARY_ENDINGS, "a temporary name, so it may be unfinished"),
    (name_rules.TEXT_ENDINGS, "text or a table, which becomes a shard if it is in text.dir"),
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


# What the watcher lists.


@dataclass(frozen=True)
class OtherInputs:
    """The inputs of other jobs that lie in the shards folder, as they do when that folder is the root.

    Each path is relative to the shards folder, and is None if the input lies outside it.
    """

    sets: str | None = None
    tokenizer: str | None = None
    text: str | None = None
    sets_in_parts: str | None = None

    @classmethod
    def within(cls, folder: Path, config: Config) -> "OtherInputs":
        source = config.bpe.source
        return cls(
            _relative_to(folder, config.resolve(config.calibration.dir)),
            _relative_to(folder, config.resolve(source)) if source else None,
            _relative_to(folder, text) if (text := text_folder(config)) else None,
            _relative_to(folder, config.root / SETS_FOLDER),
        )

    def has(self, name: str) -> bool:
        """Return whether the file is text, belongs to a calibration set, or lies with the tokenizer."""
        is_text = self.text == "." or _lies_in(self.text, name)
        return (
            (is_text and is_text_file(name))
            or self._is_of_a_set(name)
            or _lies_in(self.tokenizer, name)
        )

    def rules_out(self, name: str) -> bool:
        """Return whether the file cannot be a shard. Some users keep shards with their tokenizer."""
        return self._is_of_a_set(name) or (
            _lies_in(self.tokenizer, name) and not name.lower().endswith(SHARD_SUFFIXES)
        )

    def _is_of_a_set(self, name: str) -> bool:
        if _lies_in(self.sets_in_parts, name) and is_part_file(
            name.removeprefix(f"{self.sets_in_parts}/")
        ):
            return True
        folder, _, file = name.rpartition("/")
        return (folder or ".") == self.sets and is_set_file(file)


def _lies_in(folder: str | None, name: str) -> bool:
    return folder is not None and f"{name}/".startswith(f"{folder}/")


def _relative_to(folder: Path, path: Path) -> str | None:
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else None


def watch_spec(folder: Path, settings: Shards, others: OtherInputs) -> WatchSpec:
    names = _Wanted(tuple(settings.include), others)
    why_not = _WhyUnwanted(tuple(settings.exclude), others)
    return WatchSpec(folder, names, recursive=True, why_not=why_not)


@dataclass(frozen=True)
class _Wanted:
    """The watcher's test of a name. Unlike a closure, it pickles and can be compared."""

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
    """The reason under which the watcher counts a file that `_Wanted` refuses."""

    exclude: tuple[str, ...]
    others: OtherInputs

    def __call__(self, name: str) -> str:
        if self.exclude and may_match(name, self.exclude):
            # Each entry gets a reason of its own, so the listing keeps a name for `unmatched_entries`.
            return f"{_UNLISTED}: {[one for one in self.exclude if may_match(name, (one,))]}"
        return _UNLISTED if self.others.has(name) else _why_name_is_refused(name)


@functools.lru_cache(maxsize=1 << 18)
def _may_be_input(name: str) -> bool:
    return is_shard_name(name) or (is_companion(name) and is_visible(name))


def _why_name_is_refused(name: str) -> str:
    """Return the reason to show for a name that fails `is_shard_name`."""
    if name_rules.is_in_system_folder(name):
        return _OTHER_KIND
    ending = name_rules.ending_of(name)
    return next((why for endings, why in _REASONS_BY_ENDING if ending in endings), _OTHER_KIND)


# Which of the listed files are shards.


@dataclass(frozen=True)
class ClassifiedFiles:
    shards: dict[str, ShardFiles]
    refused: dict[str, str]
    """The files that would be shards but for a rule or a setting, each with the reason."""
    orphaned_masks: frozenset[str] = frozenset()
    """The loss masks with no shard and the masks' indexes with no mask, unless they are excluded."""


def classify_files(files: dict[str, Stamp], settings: Shards) -> ClassifiedFiles:
    """Pick out the shards by their names. This must be fast, since each landing runs it on every file."""
    matcher = NameMatcher(files)
    included = matcher.match_any(settings.include)
    shards = _candidates(files, included)
    doubtful = [name for name in shards if _is_doubtful(name) and name not in included]
    refused = possibly_temporary(doubtful, files)
    for name in doubtful:
        if what := identify_by_name(name):
            refused[name] = what
        elif not is_shard_name(name):
            # The watcher took an entry of `shards.include` for a glob, but it is another file's name.
            refused[name] = _why_name_is_refused(name)
    excluded = matcher.match_any(settings.exclude)
    refused |= dict.fromkeys(excluded & shards.keys(), _EXCLUDED)
    orphans = set(filter(_is_mask, files)) - (included & shards.keys())
    if orphans:
        claimed = orphans & {name for one in shards.values() for name, _ in one[1:]}
        orphans -= claimed | excluded
        for name in claimed & refused.keys():
            del shards[name], refused[name]
    for name in refused:
        del shards[name]
    for name in files.keys() - shards.keys() - excluded:
        if (mask := mask_indexed_by(name)) and mask not in files:
            orphans.add(name)
    return ClassifiedFiles(shards, refused, frozenset(orphans))


@functools.lru_cache(maxsize=1 << 18)
def _is_mask(name: str) -> bool:
    """Return whether the file is named like a loss mask, and not like the index of one."""
    return is_mask_name(name) and (name.endswith(".loss") or not is_companion(name))


def identify_by_name(name: str) -> str | None:
    """Return what the file is, if it has a shard's ending but is named as another tool's cache or mask."""
    if name.endswith(".npy") and _INDEX_CACHE_NAME.search(name):
        return _INDEX_CACHE
    return LOSS_MASK if is_mask_name(name) else None


@functools.lru_cache(maxsize=1 << 18)
def shard_files(name: str) -> tuple[str, ...]:
    """Return a shard's name, followed by the names that its companions would have in any format."""
    others = (other for known in known_formats() for other in known.companions(name))
    return name, *(other for other in others if other != name), *mask_names(name)


def owners_of(changed: Set[str], names: Iterable[str]) -> set[str]:
    """Return the changed files, and those of `names` whose companions are among them."""
    if not any(is_companion(name) or is_mask_name(name) for name in changed):
        return set(changed)
    return {*changed, *(name for name in names if not changed.isdisjoint(shard_files(name)))}


def _candidates(files: dict[str, Stamp], included: Set[str]) -> dict[str, ShardFiles]:
    """Return the files that are neither empty nor companions.

    A file that is named like a companion counts too, if `shards.include` has it and no shard claims it.
    """
    shards: dict[str, ShardFiles] = {}
    for name, stamp in files.items():
        companions = _companions_of(name)
        if companions is None or not stamp.size:
            continue
        shards[name] = ((name, stamp),)
        if not files.keys().isdisjoint(companions):
            shards[name] = _with_companions(name, files)
    if rest := included - shards.keys():
        claimed = {other for name in files for other in shard_files(name)[1:]}
        for name in sorted(rest - claimed):
            if files[name].size:
                shards[name] = _with_companions(name, files)
    return shards


@functools.lru_cache(maxsize=1 << 18)
def _companions_of(name: str) -> tuple[str, ...] | None:
    """Return the names that the file's companions would have, or None if it is named like one itself."""
    return None if is_companion(name) else shard_files(name)[1:]


def _with_companions(name: str, files: dict[str, Stamp]) -> ShardFiles:
    return tuple((one, files[one]) for one in shard_files(name) if one in files)


@functools.lru_cache(maxsize=1 << 18)
def _is_doubtful(name: str) -> bool:
    return name.endswith("shuffled.ds") or bool(identify_by_name(name)) or not is_shard_name(name)


def is_excluded(name: str, settings: Shards) -> bool:
    """Return whether `shards.exclude` matches an unreadable name, which may be a file or a folder."""
    entries = tuple(settings.exclude)
    return bool(name) and (may_match(name, entries) or may_match(f"{name}/", entries))


# What users are told about the other files.


def unmatched_entries(listing: Listing, settings: Shards) -> list[tuple[str, str]]:
    """Return (key, entry) for each entry of `shards.exclude` or `shards.include` that matches no file."""
    entries = [("shards.exclude", entry) for entry in settings.exclude]
    entries += [("shards.include", entry) for entry in settings.include]
    if not entries:
        return []
    names = {*listing.files, *listing.unreadable, *(f"{name}/" for name in listing.unreadable)}
    names.update(*(tally.first for tally in listing.unwanted.values()))
    matcher = NameMatcher(names)
    return [(key, entry) for key, entry in entries if not matcher.match(entry).names]


def tally_passed_over(
    listing: Listing, files: ClassifiedFiles, by_content: Mapping[str, str], others: OtherInputs
) -> PassedOver:
    """Count the files that are not shards. `by_content` has the reason for each that a survey refused."""
    tallies = {
        why: replace(one, first=list(one.first))
        for why, one in listing.unwanted.items()
        if not why.startswith(_UNLISTED)
    }
    for name, why in {**files.refused, **_leftovers(listing.files, files), **by_content}.items():
        if not others.has(name):
            tallies.setdefault(why, Tally()).add(name)
    return dict(sorted(tallies.items()))


def passed_over_status(tallies: PassedOver) -> dict[str, list[dict[str, object]]]:
    """Return the `passed_over` section of `status`. It lists only the files that could be data."""
    rows = [
        {
            "reason": why,
            "count": tally.count,
            "files": tally.first,
            "message": _describe(why, tally),
        }
        for why, tally in tallies.items()
        if why != _OTHER_KIND
    ]
    return {"passed_over": rows}


def no_shard_warning(folder: Path, tallies: PassedOver) -> Problem:
    found = "; ".join(_describe(why, tally) for why, tally in tallies.items())
    remedy = "Put token shards there, or check shards.dir, shards.include and shards.exclude"
    return warning(folder, f"it holds no shard, but only {found}", remedy)


def _leftovers(files: dict[str, Stamp], classified: ClassifiedFiles) -> dict[str, str]:
    """Return the listed files that are empty, or are companions of no shard, each with the reason."""
    names: Collection[str] = classified.shards.keys() | classified.refused.keys()
    if not (rest := files.keys() - names):
        return {}
    rest -= {companion for name in names for companion in shard_files(name)}
    rest -= {index for mask in filter(_is_mask, files) for index in shard_files(mask)}
    return {name: _why_left_over(name) for name in rest}


def _why_left_over(name: str) -> str:
    if name_rules.is_in_system_folder(name) or name.endswith(".gz"):
        return _why_name_is_refused(name)
    return "an index or metadata with no shard beside it" if is_companion(name) else "empty"


def _describe(why: str, tally: Tally) -> str:
    names = tally.first[:_NAMES_IN_A_LINE]
    more = f" and {tally.count - len(names):,} more" if tally.count > len(names) else ""
    return f"{', '.join(names)}{more} ({why})"
