"""Which files in the shards folder can be shards, going by their names alone.

Feeders hold a ledger's names to this. So that no running round is refused, it may come to allow
more, and never less: a new rule that passes files over belongs to the shards job.
"""

import functools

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
MAX_NAME_LENGTH = 4096


def ending_of(name: str) -> str:
    _, dot, ending = name.rpartition("/")[2].rpartition(".")
    return ending.lower() if dot else ""


def is_visible(name: str) -> bool:
    """Whether `name` stays inside the folder, and is no dot-file. No setting makes another a shard."""
    if "\0" in name or len(name) > MAX_NAME_LENGTH:
        return False
    return all(part[:1] not in ("", ".") for part in name.split("/"))


def is_in_system_folder(name: str) -> bool:
    return not _SYSTEM_FOLDERS.isdisjoint(name.split("/"))


def is_companion(name: str) -> bool:
    """Whether it is an index or the like, which describes a shard beside it."""
    return name.rpartition(".")[2].lower() in _COMPANIONS


@functools.lru_cache(maxsize=1 << 18)
def is_shard_name(name: str) -> bool:
    """Whether it can be a shard with no help from `shards.include`."""
    if not is_visible(name) or is_in_system_folder(name) or is_companion(name):
        return False
    return ending_of(name) not in _NEVER and not name.endswith("~")
