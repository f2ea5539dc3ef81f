"""Which files in the shards folder can be shards, going by their names alone."""

import functools

_COMPANIONS = frozenset({"idx", "index", "metadata"})
_UNFINISHED = "tmp temp part partial filepart crdownload download incomplete aria2 swp lock bak"
_OTHER = (
    "md txt rst json jsonl yaml yml toml ini cfg csv tsv log html pdf png jpg py pyc sh ipynb pkl pt "
    "safetensors model loss npz parquet arrow db gz zst xz bz2 zip tar md5 sha1 sha256"
)
_NEVER = frozenset(f"{_UNFINISHED} {_OTHER}".split())
_SYSTEM_FOLDERS = frozenset({"lost+found", "__MACOSX", "__pycache__", "@eaDir"})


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


def is_companion(name: str) -> bool:
    """Whether it is an index or the like, which describes a shard beside it."""
    return name.rpartition(".")[2].lower() in _COMPANIONS


@functools.lru_cache(maxsize=1 << 18)
def is_shard_name(name: str) -> bool:
    return is_shard_file(name) and not is_companion(name)
