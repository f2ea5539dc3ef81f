"""Which shards `[val]` takes, in what order, and as which sources. No I/O."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardfeed.protocol.streams.tokens.names import NameMatcher


class Selection(NamedTuple):
    sources: list[tuple[str, list[str]]]
    """Each source's name and shards."""
    shards: frozenset[str]
    missing: list[str]
    """Entries of `val.sources` that match nothing."""


def select(
    names: Collection[str], sources: Sequence[str], exclude: Sequence[str], group_by: str | None
) -> Selection:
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
        passed_over = excluded | (by_glob if literal else set(chosen))
        fresh = [name for name in matches if name not in passed_over]
        chosen += fresh
        if not literal:
            by_glob.update(fresh)
    return Selection(_grouped(chosen, group_by), frozenset(chosen), missing)


def source_names(shards: Sequence[str], group_by: str | None) -> Sequence[str]:
    """The source that each shard belongs to."""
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
