"""OLMo-core, open-instruct and Dolma: tokens in NAME.npy, and each document's bounds in NAME.csv.gz.

The tokens have no numpy header, despite their name. Each row of the table begins with `start,end`.
"""

import csv
import gzip
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from shardfeed.daemon.file_io import open_text
from shardfeed.daemon.jobs.shards.contents.layout import (
    Format,
    ShardFile,
    ShardLayout,
    bad_index_error,
)
from shardfeed.daemon.jobs.shards.formats import npy, raw


def _companions(name: str) -> tuple[str, ...]:
    return (f"{name.removesuffix('.npy')}.csv.gz",) if name.endswith(".npy") else ()


def _rows(table: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the first two fields of each row that is neither blank nor a header."""
    try:
        with gzip.open(table) as stream:
            rows = csv.reader(open_text(stream, errors="replace", newline=""))
            for row in rows:
                fields = [field.strip().lower() for field in row[:2]]
                if any(fields) and fields != ["start", "end"]:
                    yield rows.line_num, fields
    except (gzip.BadGzipFile, zlib.error, EOFError, csv.Error) as failure:
        raise bad_index_error(table, f"it is cut short or damaged ({failure})") from None


def _are_bounds(fields: list[str]) -> bool:
    return len(fields) == 2 and all(one.isdecimal() and len(one) < 20 for one in fields)


def _documents(table: Path, shard: Path, tokens: int) -> Iterator[tuple[int, int]]:
    last = 0
    for line, fields in _rows(table):
        if not _are_bounds(fields):
            raise bad_index_error(table, "the row does not begin with start,end", f"line {line:,}")
        start, stop = map(int, fields)
        if not last <= start <= stop <= tokens:
            cause = f"its bounds go backwards, or past the {tokens:,} tokens of {shard.name}"
            raise bad_index_error(table, cause, f"line {line:,}")
        yield start, stop
        last = stop
    if last < tokens:
        raise bad_index_error(table, f"it covers {last:,} of the {tokens:,} tokens of {shard.name}")


def _recognise(file: ShardFile) -> ShardLayout | None:
    for table in filter(Path.is_file, map(file.path.with_name, _companions(file.path.name))):
        _, fields = next(_rows(table), (0, []))
        # Beside a shard with another name than OLMo's, another table may have its name by chance.
        if _are_bounds(fields) or file.path.name.startswith("token_ids_"):
            layout = npy.FORMAT.recognise(file) or raw.FORMAT.recognise(file)
            assert layout is not None
            documents = partial(_documents, table, file.path, layout.tokens)
            return replace(layout, format="OLMo", documents=documents)
    return None


FORMAT = Format(priority=12, recognise=_recognise, companions=_companions)
