"""Which shards an entry means. An entry is a name or a glob, as in `val.sources`."""

import fnmatch
import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple


class Matches(NamedTuple):
    names: list[str]
    is_literal: bool


class NameMatcher:
    """Matches entries against some names. An entry that is one of the names is not also a glob."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def match(self, entry: str) -> Matches:
        if entry in self._names:
            return Matches([entry], is_literal=True)
        entry = _composed(entry).removeprefix("./")
        if entry in self._by_composed:
            return Matches([self._by_composed[entry]], is_literal=True)
        if entry == "*":
            return Matches(sorted(self._names), is_literal=False)
        matches = _compiled(entry).match
        names = [name for composed, name in self._by_composed.items() if matches(composed)]
        return Matches(names, is_literal=False)

    def match_any(self, entries: Iterable[str]) -> set[str]:
        return {name for entry in entries for name in self.match(entry).names}

    def first_matches(self, names: Iterable[str], entries: Sequence[str]) -> list[int]:
        """For each name, the place of the first entry that means it, or else `len(entries)`.

        "*" is tried last. One regular expression for all is many times as fast as one for each.
        """
        places = sorted(range(len(entries)), key=lambda place: entries[place] == "*")
        match = re.compile("|".join([f"({self._pattern(entries[at])})" for at in places])).match
        found = (match(name if name.isascii() else _composed(name)) for name in names)
        return [
            places[one.lastindex - 1] if one and one.lastindex else len(entries) for one in found
        ]

    def _pattern(self, entry: str) -> str:
        composed = _composed(entry).removeprefix("./")
        if composed in self._by_composed:
            return rf"{re.escape(composed)}\Z"
        return fnmatch.translate(composed)

    @functools.cached_property
    def _by_composed(self) -> dict[str, str]:
        return {name if name.isascii() else _composed(name): name for name in sorted(self._names)}


@functools.lru_cache(maxsize=1 << 18)
def may_match(name: str, entries: tuple[str, ...]) -> bool:
    """Whether an entry means `name`, unless another file has that very entry as its name."""
    return bool(NameMatcher([name]).match_any(entries))


def _composed(name: str) -> str:
    """macOS writes accents decomposed, and editors write them composed."""
    return unicodedata.normalize("NFC", name)


@functools.lru_cache(maxsize=1 << 12)
def _compiled(glob: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(glob))
