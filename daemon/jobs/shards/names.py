"""Which files belong to each shard: the shard itself, and its companions."""

import functools

from shardfeed.daemon.jobs.shards.formats import known_formats
from shardfeed.protocol.stamp import Stamp
from shardfeed.protocol.streams.tokens.names import is_companion

ShardFiles = tuple[tuple[str, Stamp], ...]
"""A shard's files, itself first, each with its stamp."""


@functools.lru_cache(maxsize=1 << 18)
def _companions_of(name: str) -> tuple[str, ...] | None:
    """None for a file that is itself a companion."""
    if is_companion(name):
        return None
    return tuple(other for known in known_formats() for other in known.companions(name))


def shards_among(files: dict[str, Stamp]) -> dict[str, ShardFiles]:
    """The shards among `files`. An empty file is none."""
    shards: dict[str, ShardFiles] = {}
    for name, stamp in files.items():
        companions = _companions_of(name)
        if companions is None or not stamp.size:
            continue
        shards[name] = ((name, stamp),)
        if not files.keys().isdisjoint(companions):
            shards[name] += tuple((other, files[other]) for other in companions if other in files)
    return shards


def shard_files(name: str) -> tuple[str, ...]:
    """A shard's name, and those that its companions would have."""
    return name, *(_companions_of(name) or ())
