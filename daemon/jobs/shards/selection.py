"""Which shards `[val]` takes, in what order, and as which sources. No I/O."""

import fnmatch
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Selection(NamedTuple):
    sources: list[tuple[str, list[str]]]
    """Each source's name and shards."""
    shards: frozenset[str]
    missing: list[str]
    """Entries of `val.sources` that match nothing."""


def select(
    names: Collection[str], sources: Sequence[str], exclude: Sequence[str], group_by: str | None
) -> Selection:
    # macOS writes accents decomposed and editors write them composed.
    plain = {name if name.isascii() else _composed(name): name for name in sorted(names)}
    excluded = {name for entry in exclude for name in _matches(entry, names, plain).names}
    chosen: list[str] = []
    by_glob: set[str] = set()
    missing = []
    for entry in sources:
        matches, literal = _matches(entry, names, plain)
        if not matches:
            missing.append(entry)
        # A name that is listed twice comes twice. A glob adds only what is not there yet.
        passed_over = excluded | (by_glob if literal else set(chosen))
        fresh = [name for name in matches if name not in passed_over]
        chosen += fresh
        if not literal:
            by_glob.update(fresh)
    return Selection(_grouped(chosen, group_by), frozenset(chosen), missing)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


class _Matches(NamedTuple):
    names: list[str]
    is_literal: bool


def _matches(entry: str, names: Collection[str], plain: dict[str, str]) -> _Matches:
    if entry in names:
        return _Matches([entry], is_literal=True)
    entry = _composed(entry).removeprefix("./")
    if entry in plain:
        return _Matches([plain[entry]], is_literal=True)
    if entry == "*":
        return _Matches(sorted(names), is_literal=False)
    matches = re.compile(fnmatch.translate(entry)).match
    return _Matches(
        [name for composed, name in plain.items() if matches(composed)], is_literal=False
    )


def _grouped(chosen: list[str], group_by: str | None) -> list[tuple[str, list[str]]]:
    if group_by is None:
        return [(name, [name]) for name in chosen]
    search = re.compile(group_by).search
    groups: dict[str, set[str]] = {}
    for name in chosen:
        match = search(name)
        group = match and match[1 if match.re.groups else 0]
        groups.setdefault(group or name, set()).add(name)
    return [(group, sorted(members)) for group, members in groups.items()]
