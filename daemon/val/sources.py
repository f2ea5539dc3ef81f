"""Which shards `[val]` takes, in what order, and how many documents of each. No I/O."""

import fnmatch
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardfeed.daemon.val.head import Head

Parts = tuple[tuple[str, int, int], ...]
"""For each piece that a source draws on: its key, its documents, and how many of them are taken."""
Plan = list[tuple[str, Parts]]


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
    excluded = {name for entry in exclude for name in _matches(entry, names, plain)[0]}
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


def plan(selection: Selection, heads: Mapping[str, Head], documents: int) -> Plan:
    """The pieces of each source that has any."""
    result: Plan = []
    for source, shards in selection.sources:
        if len(shards) == 1:  # the usual case, which every landing meets once for each shard
            if head := heads.get(shards[0]):
                result.append((source, ((head[0], head[1], min(documents, head[1])),)))
            continue
        parts: Parts = ()
        wanted = documents
        for name in shards:
            if wanted and (head := heads.get(name)):
                taken = min(wanted, head.documents)
                parts += ((head.piece, head.documents, taken),)
                wanted -= taken
        if parts:
            result.append((source, parts))
    return result


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _matches(entry: str, names: Collection[str], plain: dict[str, str]) -> tuple[list[str], bool]:
    """The names that `entry` stands for, and whether it named one literally."""
    if entry in names:
        return [entry], True
    entry = _composed(entry).removeprefix("./")
    if entry in plain:
        return [plain[entry]], True
    if entry == "*":
        return sorted(names), False
    matches = re.compile(fnmatch.translate(entry)).match
    return [name for composed, name in plain.items() if matches(composed)], False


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
