"""What the shards' names and sizes suggest for `[val]`. No I/O."""

import glob
import math
import re
from collections.abc import Iterator

from shardfeed.daemon.cli.init.document import Choice
from shardfeed.daemon.cli.init.shards import MOST_DOCUMENTS, ExaminedHead
from shardfeed.daemon.jobs.shards.val_sources import select_sources, validation_words
from shardfeed.protocol.streams.tokens.names import NameMatcher
from shardfeed.protocol.text import listed

MOST_SOURCES = 64
_MOST_NAMES = 4
WANTED_SHARE, _LARGEST_SHARE = 0.01, 0.5
"""The share of the tokens that `init` aims to hold out, and the most that it accepts."""
_GROUPINGS = {
    r"^(.+?)__": "what precedes __ in their names",
    r"^([^/]+)/": "their folders",
    r"^(.+?)[-_.]\d+(?:[-_.].*)?$": "what precedes the number in their names",
    r"^(\D+)": "what precedes the first digit in their names",
    r"\.(\w+)$": "their endings",
}
"""The patterns to try for `val.group_by`, in order, each with the words that describe it."""
_NOT_UTF_8 = re.compile("[\ud800-\udfff]")


def val_choices(sizes: dict[str, int], heads: list[ExaminedHead]) -> Iterator[Choice]:
    """Choose the keys of `[val]`. `sizes` has the size of every shard in bytes."""
    names = list(sizes)
    reserved = meant_for_validation(names)
    yield from group_by_choices(names)
    yield from reserved_choices(reserved, names)
    trained = {name: sizes[name] for name in sorted(sizes.keys() - reserved)}
    if heads := [head for head in heads if head.name in trained]:
        yield from _head_size_choices(trained, heads, reserved)


def _head_size_choices(
    trained: dict[str, int], heads: list[ExaminedHead], reserved: list[str]
) -> Iterator[Choice]:
    """Choose the size of head that holds out about the wanted share of the tokens.

    Every shard holds out a head of its own, whatever source it belongs to.
    """
    key, scale = "val.docs_per_source", len(trained) / len(heads) / sum(trained.values())
    shares = {
        count: min(1, scale * sum(head.held_out[count - 1] * head.token_bytes for head in heads))
        for count in range(1, MOST_DOCUMENTS + 1)
    }
    count = min(shares, key=lambda count: abs(shares[count] - WANTED_SHARE))
    if shares[count] <= _LARGEST_SHARE:
        evidence = f"That holds about {shares[count]:.2%} of the tokens out of training."
        yield Choice(key, count, evidence)
    elif len(trained) == 1:
        evidence = (
            "The only shard to train on is mostly one document, so any head takes most of it."
        )
        yield Choice(key, None, evidence, is_sure=False)
    else:
        step = max(round(1 / WANTED_SHARE), math.ceil(len(trained) / MOST_SOURCES))
        sources = [*_entries(reserved, [*trained, *reserved]), *map(_entry, list(trained)[::step])]
        yield Choice(key, 1, "Most of a shard is one document.")
        evidence = "A head of every shard would leave little to train on, so only these give one."
        yield Choice("val.sources", sources, evidence)


def group_by_choices(names: list[str]) -> Iterator[Choice]:
    """Choose the first pattern that groups the shards into a few sources.

    The last pattern tells no corpora apart, so it is tried only if the names are numbers or are many.
    """
    *telling, by_ending = _GROUPINGS
    are_numbered = all(name[0].isdigit() for name in names)
    patterns = [*telling, by_ending] if are_numbered or len(names) > MOST_SOURCES else telling
    for pattern in patterns:
        sources = [source for source, _ in select_sources(names, ["*"], [], pattern).sources]
        if len(sources) <= MOST_SOURCES and len(sources) < len(names):
            evidence = f"By {_GROUPINGS[pattern]}, the shards are these sources: {listed(sources)}."
            yield Choice("val.group_by", pattern, evidence, pattern != by_ending or are_numbered)
            return


def meant_for_validation(names: list[str]) -> list[str]:
    """Return the shards whose names say that they are for validation.

    A word that every path has, such as a folder named test, does not count.
    """
    words = [validation_words(name) for name in names]
    common = frozenset.intersection(*words) if words else frozenset()
    meant = [name for name, own in zip(names, words, strict=True) if own - common]
    return meant if len(meant) < len(names) else []


def reserved_choices(reserved: list[str], names: list[str]) -> Iterator[Choice]:
    words = "val, valid, validation or test"
    if not reserved and any(map(validation_words, names)):
        evidence = f"Every shard has {words} in its path, and some must be trained on, so none is reserved."
        yield Choice("val.reserved", [], evidence, is_sure=False)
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
    """Return entries that match just the reserved shards.

    A few shards are listed by name. Many get globs over their numbers, wherever a glob is exact.
    """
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
    """Return a glob for the name. TOML cannot hold a byte that is not UTF-8, so `?` stands for it."""
    return _NOT_UTF_8.sub("?", glob.escape(name))
