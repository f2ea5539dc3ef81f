"""What the shards' names suggest for `[val]`. No I/O."""

import glob
import re
from collections.abc import Iterator

from shardfeed.daemon.cli.init.document import Choice
from shardfeed.daemon.jobs.shards.selection import select
from shardfeed.daemon.jobs.shards.validation_names import looks_like_validation
from shardfeed.protocol.streams.tokens.matching import NameMatcher
from shardfeed.protocol.text import listed

_MOST_SOURCES = 64
_MOST_NAMES = 4
_GROUPINGS = {
    r"^(.+?)__": "what precedes __ in their names",
    r"^([^/]+)/": "their folders",
    r"^(.+?)[-_.]\d+(?:[-_.].*)?$": "what precedes the number in their names",
    r"^(\D+)": "what precedes the first digit in their names",
    r"\.(\w+)$": "their endings",
}
_NOT_UTF_8 = re.compile("[\ud800-\udfff]")


def val_choices(names: list[str]) -> Iterator[Choice]:
    yield from _group_by(names)
    yield from _reserved(names)


def _group_by(names: list[str]) -> Iterator[Choice]:
    """The first pattern that makes a few sources of them. The last one tells no corpora apart."""
    *telling, by_ending = _GROUPINGS
    are_numbered = all(name[0].isdigit() for name in names)
    patterns = [*telling, by_ending] if are_numbered or len(names) > _MOST_SOURCES else telling
    for pattern in patterns:
        sources = [source for source, _ in select(names, ["*"], [], pattern).sources]
        if len(sources) <= _MOST_SOURCES and len(sources) < len(names):
            evidence = f"By {_GROUPINGS[pattern]}, the shards are these sources: {listed(sources)}."
            yield Choice("val.group_by", pattern, evidence, pattern != by_ending or are_numbered)
            return


def _reserved(names: list[str]) -> Iterator[Choice]:
    reserved = [name for name in names if looks_like_validation(name)]
    words = "val, valid, validation or test"
    if reserved and len(reserved) == len(names):
        evidence = f"Every shard has {words} in its path, and some must be trained on."
        yield Choice("val.reserved", None, evidence, is_sure=False)
    elif reserved:
        entries, matcher = _entries(reserved, names), NameMatcher(names)
        evidence = (
            f"These have {words} in their paths, and are never trained on: {listed(reserved)}."
        )
        if extra := matcher.match_any(entries) - set(reserved):
            evidence += (
                f" So do {listed(sorted(extra))}, since names that are not UTF-8 need a glob."
            )
        yield Choice("val.reserved", entries, evidence, is_sure=not extra)


def _entries(reserved: list[str], names: list[str]) -> list[str]:
    """The names themselves if they are few, and else globs over their numbers where that is exact."""
    if len(reserved) <= _MOST_NAMES:
        return list(map(_entry, reserved))
    by_glob: dict[str, list[str]] = {}
    for name in reserved:
        by_glob.setdefault(re.sub(r"\d+", "*", _as_glob(name)), []).append(name)
    entries, matcher, wanted = [], NameMatcher(names), set(reserved)
    for pattern, members in by_glob.items():
        if len(members) > 1 and set(members) <= matcher.match_any([pattern]) <= wanted:
            entries.append(pattern)
        else:
            entries += map(_entry, members)
    return entries


def _entry(name: str) -> str:
    return _as_glob(name) if _NOT_UTF_8.search(name) else name


def _as_glob(name: str) -> str:
    """TOML cannot hold a byte that is not UTF-8, so `?` stands for it."""
    return _NOT_UTF_8.sub("?", glob.escape(name))
