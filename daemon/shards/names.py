"""Which files in the shards folder can be shards, going by their names alone."""

import functools

from shardfeed.daemon.shards.formats import known_formats
from shardfeed.protocol.stamp import Stamp

_COMPANIONS = frozenset({"idx", "index", "metadata"})
_UNFINISHED = "tmp temp part partial filepart crdownload download incomplete aria2 swp lock bak"
_OTHER = (
    "md txt rst json jsonl yaml yml toml ini cfg csv tsv log html pdf png jpg py pyc sh ipynb pkl pt "
    "safetensors model loss npz parquet arrow db gz zst xz bz2 zip tar md5 sha1 sha256"
)
_NEVER = frozenset(f"{_UNFINISHED} {_OTHER}".split())
_SYSTEM_FOLDERS = frozenset({"lost+found", "__MACOSX", "__pycache__", "@eaDir"})

Look = tuple[tuple[str, Stamp], ...]
"""A shard's files, itself first, each with its stamp."""


@functools.lru_cache(maxsize=1 << 18)
def is_shard_file(name: str) -> bool:
    """Whether `name` can be a shard or a companion of one. It also keeps a name inside the folder."""
    parts = name.split("/")
    if "\0" in name or any(part[:1] in ("", ".") or part in _SYSTEM_FOLDERS for part in parts):
        return False
    base = parts[-1].lower()
    return not (
        (base.rpartition(".")[2] in _NEVER and "." in base)
        or base.endswith("~")
        or "_unshuffled.ds" in base
    )


@functools.lru_cache(maxsize=1 << 18)
def _companions_of(name: str) -> tuple[str, ...] | None:
    """None for a file that is itself a companion."""
    if name.rpartition(".")[2].lower() in _COMPANIONS:
        return None
    return tuple(other for known in known_formats() for other in known.companions(name))


def looks_of(files: dict[str, Stamp]) -> dict[str, Look]:
    """The shards among `files`. An empty file is none."""
    looks: dict[str, Look] = {}
    for name, stamp in files.items():
        companions = _companions_of(name)
        if companions is None or not stamp[0]:
            continue
        looks[name] = ((name, stamp),)
        if not files.keys().isdisjoint(companions):
            looks[name] += tuple((other, files[other]) for other in companions if other in files)
    return looks


def files_of(name: str) -> tuple[str, ...]:
    """A shard's name, and those that its companions would have."""
    return name, *(_companions_of(name) or ())


def is_shard_name(name: str) -> bool:
    return is_shard_file(name) and _companions_of(name) is not None
