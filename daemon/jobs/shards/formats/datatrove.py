"""datatrove: headerless tokens in NAME.ds, with NAME.ds.index and NAME.ds.metadata."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from shardfeed.daemon.files import open_text
from shardfeed.daemon.jobs.shards.layout import (
    Format,
    ShardFile,
    ShardLayout,
    bad_index,
    read_column,
)
from shardfeed.daemon.problems import InputError

_CHUNK = 1 << 18


def _companions(name: str) -> tuple[str, ...]:
    return f"{name}.index", f"{name}.metadata"


def _stated_width(metadata: Path) -> int | None:
    """Line 1 is the tokenizer's name, a pipe and the width. Early releases wrote the name alone."""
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


def _check(index: Path, file: ShardFile) -> tuple[int, int]:
    """Check every entry, and return the number of documents and of tokens."""
    documents, spare = divmod(index.stat().st_size, 8)
    if spare or not documents:
        raise bad_index(index, "it is cut short")
    end = 0
    for first in range(0, documents, _CHUNK):
        ends = read_column(index, "<u8", 8 * first, min(_CHUNK, documents - first))
        wrong = np.flatnonzero((ends < 0) | (np.diff(ends, prepend=end) < 0))
        if len(wrong):
            cause = "its offsets go backwards or overflowed"
            raise bad_index(index, cause, f"document {first + wrong[0]:,}")
        end = int(ends[-1])
        file.tick()
    return documents, end


def _ends(index: Path, documents: int) -> Iterator[int]:
    yield 0
    for first in range(0, documents, 1024):
        yield from read_column(index, "<u8", 8 * first, min(1024, documents - first)).tolist()


def _recognise(file: ShardFile) -> ShardLayout | None:
    index, metadata = map(file.path.with_name, _companions(file.path.name))
    if not index.is_file():
        return None
    documents, tokens = _check(index, file)
    # With no stated width, the size settles it where it fits one exactly.
    fitting = next((width for width in (2, 4) if tokens * width == file.size), None)
    width = _stated_width(metadata) or fitting or np.dtype(file.default_dtype).itemsize
    file.require_indexed(index, tokens * width)
    dtype = np.dtype(f"<u{width}")
    return ShardLayout("datatrove", dtype, 0, tokens, lambda: pairwise(_ends(index, documents)))


FORMAT = Format(priority=10, recognise=_recognise, companions=_companions)
