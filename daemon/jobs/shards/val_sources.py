"""Which shards are meant for validation: those that `[val]` names, and those whose names say so. No I/O."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardfeed.daemon.jobs.shards.survey_task import StoredHead
from shardfeed.protocol.streams.tokens.names import NameMatcher

_VALIDATION_WORDS = frozenset({"val", "valid", "validation", "test"})
_WORD = re.compile(r"[^\W\d_]+")
_CAMEL_CASE_JOINT = re.compile(r"(?<=[a-z])(?=[A-Z])")


class ValSelection(NamedTuple):
    """The shards that the entries of `val.sources`, or of `val.reserved`, pick out."""

    sources: list[tuple[str, list[str]]]
    """The name and the shards of each source, in the order of val.bin."""
    shards: frozenset[str]
    """The shards of all the sources."""
    missing: list[str]
    """The entries that match no shard."""


def select_sources(
    names: Collection[str],
    sources: Sequence[str],
    exclude: Sequence[str] = (),
    group_by: str | None = None,
) -> ValSelection:
    """Match the entries in `sources` against the shards' names, in order, and group what they match."""
    matcher = NameMatcher(names)
    excluded = matcher.match_any(exclude)
    chosen: list[str] = []
    by_glob: set[str] = set()
    missing = []
    for entry in sources:
        matches, literal = matcher.match(entry)
        if not matches:
            missing.append(entry)
        # A name that is listed twice comes twice. A glob adds only what is not there yet.
        skipped = excluded | (by_glob if literal else set(chosen))
        fresh = [name for name in matches if name not in skipped]
        chosen += fresh
        if not literal:
            by_glob.update(fresh)
    return ValSelection(_grouped(chosen, group_by), frozenset(chosen), missing)


def documents_taken(
    shards: Sequence[str], heads: Mapping[str, StoredHead], wanted: int
) -> Iterator[tuple[str, int]]:
    """Yield each of a source's shards that val.bin takes from, with the number of documents."""
    for name in shards:
        if wanted and (head := heads.get(name)):
            yield name, (count := min(wanted, head.documents))
            wanted -= count


def source_names(shards: Sequence[str], group_by: str | None) -> Sequence[str]:
    """Return the name of the source that each shard belongs to."""
    if group_by is None:
        return shards
    pattern = re.compile(group_by)
    group, matches = 1 if pattern.groups else 0, map(pattern.search, shards)
    return [(match and match[group]) or name for name, match in zip(shards, matches, strict=True)]


def _grouped(chosen: list[str], group_by: str | None) -> list[tuple[str, list[str]]]:
    if group_by is None:
        return [(name, [name]) for name in chosen]
    groups: dict[str, set[str]] = {}
    for name, group in zip(chosen, source_names(chosen, group_by), strict=True):
        groups.setdefault(group, set()).add(name)
    return [(group, sorted(members)) for group, members in groups.items()]


@functools.lru_cache(maxsize=1 << 18)
def looks_like_validation(name: str) -> bool:
    """Return whether the shard's name says that it is not meant for training."""
    return bool(validation_words(name))


def validation_words(name: str) -> frozenset[str]:
    """Return which of val, valid, validation and test are words of this path below `shards.dir`.

    A word is a run of letters, in any case: `val0.bin` and `webTest/a.bin` have one, and
    `latest.bin` and `eval.bin` have none.
    """
    words = _WORD.findall(_CAMEL_CASE_JOINT.sub(" ", name))
    return _VALIDATION_WORDS.intersection(word.lower() for word in words)
