"""datatrove: headerless tokens in NAME.ds, with NAME.ds.index and NAME.ds.metadata.

Its tokenizer writes up to three stages, each from the one before, which it then deletes. Which is
the last depends on its settings. A stage gets its index and metadata when it is closed.
"""

import functools
import re
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from shardfeed.daemon.file_io import open_text
from shardfeed.daemon.jobs.shards.contents.layout import (
    Format,
    ShardFile,
    ShardLayout,
    bad_index_error,
    read_column,
)
from shardfeed.daemon.problems import InputError

_CHUNK = 1 << 18
_STAGES = {"unshuffled": 0, "doc_shuffled": 1, "shuffled": 2, "chunk_shuffled": 2}
_FINAL_STAGE = 2
# The numbers are the writer's rank, and the file's number within that rank.
_STAGED_NAME = re.compile(
    rf"(?P<run>.*?)(?:\d+_){{0,2}}(?P<stage>{'|'.join(_STAGES)})\.ds", re.DOTALL
)


def possibly_temporary(names: Collection[str], files: Collection[str]) -> dict[str, str]:
    """Return each of `names` that may be an intermediate stage, with the reason. `files` has all names."""
    if not any(map(_run_and_stage, names)):
        return {}
    furthest: dict[str, int] = {}
    for run, stage in filter(None, map(_run_and_stage, files)):
        furthest[run] = max(stage, furthest.get(run, 0))
    reasons = {}
    for name in names:
        run, stage = _run_and_stage(name) or ("", _FINAL_STAGE)
        if stage == _FINAL_STAGE:
            continue
        if stage < furthest[run]:
            reasons[name] = "a temporary file of datatrove, with a later stage beside it"
        elif not any(companion in files for companion in _companions(name)[:2]):
            reasons[name] = "maybe a temporary file of datatrove, with no index or metadata yet"
    return reasons


@functools.lru_cache(maxsize=1 << 18)
def _run_and_stage(name: str) -> tuple[str, int] | None:
    match = _STAGED_NAME.fullmatch(name) if name.endswith("shuffled.ds") else None
    return (match["run"], _STAGES[match["stage"]]) if match else None


def _companions(name: str) -> tuple[str, ...]:
    return f"{name}.index", f"{name}.metadata", f"{name}.loss"


def _stated_width(metadata: Path) -> int | None:
    """Return the bytes of a token, if the metadata states them.

    Line 1 is the tokenizer's name, a pipe and the width. Early releases wrote the name alone.
    """
    try:
        with open(metadata, "rb") as stream:
            lines = open_text(stream, errors="replace").read(8192).strip().splitlines()
    except FileNotFoundError:
        return None
    _, pipe, width = (lines[0] if lines else "").rpartition("|")
    if pipe and width.strip() not in ("2", "4"):
        cause = f"the token width is {width.strip()[:20]!r}, not 2 or 4"
        raise InputError(metadata, cause, "Write the shard again", "line 1")
    return int(width) if pipe else None


def _check_index(index: Path, file: ShardFile) -> tuple[int, int]:
    """Check every entry, and return the number of documents and of tokens."""
    documents, spare = divmod(index.stat().st_size, 8)
    if spare or not documents:
        raise bad_index_error(index, "it is cut short")
    end = 0
    for first in range(0, documents, _CHUNK):
        ends = read_column(index, "<u8", 8 * first, min(_CHUNK, documents - first))
        wrong = np.flatnonzero((ends < 0) | (np.diff(ends, prepend=end) < 0))
        if len(wrong):
            cause = "its offsets go backwards or overflowed"
            raise bad_index_error(index, cause, f"document {first + wrong[0]:,}")
        end = int(ends[-1])
        file.tick()
    return documents, end


def _ends(index: Path, documents: int) -> Iterator[int]:
    """Yield 0, and then the token offset at which each document ends."""
    yield 0
    for first in range(0, documents, 1024):
        yield from read_column(index, "<u8", 8 * first, min(1024, documents - first)).tolist()


def _recognise(file: ShardFile) -> ShardLayout | None:
    index, metadata, _ = map(file.path.with_name, _companions(file.path.name))
    if not index.is_file():
        return None
    documents, tokens = _check_index(index, file)
    # With no stated width, the size settles it where it fits one exactly.
    fitting = next((width for width in (2, 4) if tokens * width == file.size), None)
    width = _stated_width(metadata) or fitting or np.dtype(file.default_dtype).itemsize
    file.require_indexed(index, tokens * width)
    dtype = np.dtype(f"<u{width}")
    return ShardLayout(
        "datatrove",
        dtype,
        0,
        tokens,
        lambda: pairwise(_ends(index, documents)),
        is_chunked=file.path.name.endswith("chunk_shuffled.ds"),
    )


FORMAT = Format(priority=10, recognise=_recognise, companions=_companions)
