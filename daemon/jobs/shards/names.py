"""Which files belong to each shard: the shard itself, and its companions."""

import functools
from collections.abc import Set

from shardfeed.daemon.jobs.shards.formats import known_formats
from shardfeed.protocol.files import Stamp
from shardfeed.protocol.streams.tokens.names import is_companion

ShardFiles = tuple[tuple[str, Stamp], ...]
"""A shard's files, itself first, each with its stamp."""


@functools.lru_cache(maxsize=1 << 18)
def shard_files(name: str) -> tuple[str, ...]:
    """A shard's name, and those that its companions would have."""
    others = (other for known in known_formats() for other in known.companions(name))
    return name, *(other for other in others if other != name)


@functools.lru_cache(maxsize=1 << 18)
def _companions_of(name: str) -> tuple[str, ...] | None:
    """None for a file that is named like a companion."""
    return None if is_companion(name) else shard_files(name)[1:]


def shards_among(
    files: dict[str, Stamp], included: Set[str] = frozenset()
) -> dict[str, ShardFiles]:
    """The files that are neither empty nor companions.

    One that is named like a companion is a shard if it is included, and no shard claims it.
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


def _with_companions(name: str, files: dict[str, Stamp]) -> ShardFiles:
    return tuple((one, files[one]) for one in shard_files(name) if one in files)
