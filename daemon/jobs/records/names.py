"""What a file's name says that it holds. The watcher imports this module, so it must stay light."""

import re
from typing import NamedTuple

from shardfeed.protocol.streams.tokens.names import (
    TEMPORARY_ENDINGS,
    ending_of,
    is_in_system_folder,
    is_visible,
)

JSON_LINES, PLAIN_TEXT, PARQUET, ARROW, NPY, SAFETENSORS = (
    "JSONL",
    "plain text",
    "Parquet",
    "Arrow",
    "npy",
    "safetensors",
)
_KINDS = {
    **dict.fromkeys(("jsonl", "ndjson", "json"), JSON_LINES),
    **dict.fromkeys(("txt", "md"), PLAIN_TEXT),
    "parquet": PARQUET,
    "arrow": ARROW,
    "npy": NPY,
    "safetensors": SAFETENSORS,
}
_COMPRESSIONS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd"}
_ABOUT_THE_DATA = re.compile(
    r"readme.*|(state|dataset_infos?|dataset_dict)\.json|cache-[0-9a-f]{16}.*\.arrow", re.IGNORECASE
)
"""The files that the hub and the library `datasets` put beside the data."""


class FileType(NamedTuple):
    kind: str
    compression: str | None
    """The codec's name in pyarrow."""
    stem: str
    """The file's path without the endings that gave the other two fields."""


def type_of(name: str) -> FileType | None:
    """Return the type that the name's endings stand for, in any case, or None if there is none."""
    if compression := _COMPRESSIONS.get(ending_of(name)):
        name = name.rpartition(".")[0]
    kind = _KINDS.get(ending_of(name))
    if kind is None or (compression and kind not in (JSON_LINES, PLAIN_TEXT)):
        return None
    return FileType(kind, compression, name.rpartition(".")[0])


def may_hold_data(name: str) -> bool:
    """Return False for a file that is hidden, is unfinished, or only describes the data."""
    is_temporary = ending_of(name) in TEMPORARY_ENDINGS or name.endswith("~")
    if is_temporary or is_in_system_folder(name) or not is_visible(name):
        return False
    return not _ABOUT_THE_DATA.fullmatch(name.rpartition("/")[2])
