"""Which files are text, and what their shards are called. The watcher imports this, so it stays light."""

from collections.abc import Iterator
from pathlib import Path

from shardfeed.daemon.jobs.records.names import NPY, SAFETENSORS, may_hold_data, type_of
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.protocol.streams.tokens.names import is_companion
from shardfeed.protocol.text import listed

_SHARD, _INDEX, _MASK = ".bin", ".idx", ".bin.loss"
_UNREAD, _NO_DATA = "unread", "no data"


def text_spec(folder: Path) -> WatchSpec:
    return WatchSpec(folder, is_text_file, recursive=True, why_not=_why_not_text)


def is_text_file(name: str) -> bool:
    file_type = type_of(name)
    return (
        file_type is not None and file_type.kind not in (NPY, SAFETENSORS) and may_hold_data(name)
    )


def shard_of(text: str) -> str:
    return text + _SHARD


def files_of(text: str) -> tuple[str, str, str]:
    """Return the names of the text's shard, of its index, and of the loss mask that it may have."""
    return text + _SHARD, text + _INDEX, text + _MASK


def text_of(file: str) -> str | None:
    """Return the text that would give a file of this name in the shards folder, if any would."""
    ending = next((one for one in (_SHARD, _INDEX, _MASK) if file.endswith(one)), None)
    return file.removesuffix(ending) if ending else None


def unread_files(folder: Path, listing: Listing) -> Iterator[Problem]:
    """Yield a warning of the files that may hold data, and are of no kind that is read."""
    if tally := listing.unwanted.get(_UNREAD):
        more = f" and {tally.count - 5:,} more" if tally.count > 5 else ""
        yield warning(
            folder,
            f"no shard is made from files of other kinds: {listed(tally.first[:5])}{more}",
            "Save them as .jsonl, .parquet, .arrow, .txt or .md, or move them away",
        )


def _why_not_text(name: str) -> str:
    is_output = name.endswith(_SHARD) or is_companion(name.removesuffix(".gz"))
    return _UNREAD if may_hold_data(name) and not is_output else _NO_DATA
