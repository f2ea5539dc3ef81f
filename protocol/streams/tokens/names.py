"""Shards' names: which files can be shards, and which shards a name or a glob selects.

A ledger comes from a client, so a feeder opens only the files in it that pass `is_shard_name`. That
test may come to accept more names, but never fewer, or a running job would be refused after an
upgrade. A new rule that passes files over belongs in the shards job.
"""

import fnmatch
import functools
import glob
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

_COMPANIONS = frozenset({"idx", "index", "metadata", "loss"})
TEMPORARY_ENDINGS = frozenset(
    {"tmp", "temp", "part", "partial", "filepart", "crdownload", "download", "incomplete"}
)
TEXT_ENDINGS = frozenset({"txt", "json", "jsonl", "csv", "tsv", "html", "parquet", "arrow", "db"})
ARCHIVE_ENDINGS = frozenset({"gz", "zst", "xz", "bz2", "zip", "tar"})
ARRAY_ENDINGS = frozenset({"pkl", "pt", "safetensors", "npz"})
_OTHER_ENDINGS = (
    "aria2 swp lock bak md rst yaml yml toml ini cfg log pdf png jpg py pyc sh ipynb model md5 sha1 "
    "sha256"
)
_NEVER = TEMPORARY_ENDINGS.union(
    TEXT_ENDINGS, ARCHIVE_ENDINGS, ARRAY_ENDINGS, _OTHER_ENDINGS.split()
)
_SYSTEM_FOLDERS = frozenset({"lost+found", "__MACOSX", "__pycache__", "@eaDir"})
MAX_SHARD_NAME_LENGTH = 4096


def ending_of(name: str) -> str:
    _, dot, ending = name.rpartition("/")[2].rpartition(".")
    return ending.lower() if dot else ""


def is_visible(name: str) -> bool:
    """Return whether `name` stays inside the folder and is no dot-file, as every shard must."""
    if "\0" in name or len(name) > MAX_SHARD_NAME_LENGTH:
        return False
    return all(part[:1] not in ("", ".") for part in name.split("/"))


def is_in_system_folder(name: str) -> bool:
    return not _SYSTEM_FOLDERS.isdisjoint(name.split("/"))


def is_companion(name: str) -> bool:
    """Return whether `name` is an index or the like, which describes a shard beside it."""
    return name.rpartition(".")[2].lower() in _COMPANIONS or name.endswith(".csv.gz")


@functools.lru_cache(maxsize=1 << 18)
def is_shard_name(name: str) -> bool:
    """Return whether a file of this name can be a shard without being in `shards.include`."""
    if not is_visible(name) or is_in_system_folder(name) or is_companion(name):
        return False
    return ending_of(name) not in _NEVER and not name.endswith("~")


class Matches(NamedTuple):
    names: list[str]
    is_literal: bool


class NameMatcher:
    """Matches entries, as in `val.sources` or `mix`, against a collection of names.

    An entry is a name or a glob. An entry that is one of the names is never also taken as a glob.
    """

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
        """Return, for each name, the index of the first entry that matches, or else `len(entries)`.

        These are the keys of `mix`. One with no wildcard also matches names that go on with `/` or `__`.
        "*" is tried last. One regular expression for all entries is many times as fast as one for each.
        """
        indexes = sorted(range(len(entries)), key=lambda index: entries[index] == "*")
        match = re.compile("|".join([f"({self._pattern(entries[at])})" for at in indexes])).match
        found = (match(name if name.isascii() else _composed(name)) for name in names)
        return [
            indexes[one.lastindex - 1] if one and one.lastindex else len(entries) for one in found
        ]

    def _pattern(self, entry: str) -> str:
        composed = _composed(entry).removeprefix("./")
        if composed in self._by_composed or not glob.has_magic(composed):
            return rf"{re.escape(composed.removesuffix('/'))}(?:\Z|/|__)"
        return fnmatch.translate(composed)

    @functools.cached_property
    def _by_composed(self) -> dict[str, str]:
        return {name if name.isascii() else _composed(name): name for name in sorted(self._names)}


@functools.lru_cache(maxsize=1 << 18)
def may_match(name: str, entries: tuple[str, ...]) -> bool:
    """Return whether an entry matches `name`, supposing that no other file is named like that entry."""
    return bool(NameMatcher([name]).match_any(entries))


def _composed(name: str) -> str:
    """Normalise accents, which macOS writes decomposed and editors write composed."""
    return unicodedata.normalize("NFC", name)


@functools.lru_cache(maxsize=1 << 12)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern))
