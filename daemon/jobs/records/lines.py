"""JSONL and plain text files, which may be compressed."""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from shardfeed.daemon.file_io import open_text
from shardfeed.daemon.jobs.records import limits
from shardfeed.daemon.problems import InputError

Advance = Callable[[int], None]
"""A function that is told how many more of the file's bytes have been read. With 0 it is a sign of life."""
_ONE_A_LINE = (
    "Write one JSON object on each line. `jq -c '.[]'` does that for a file that is one list"
)
_DECODER = json.JSONDecoder(strict=False)


def read_whole(path: Path, compression: str | None, advance: Advance) -> str:
    with _opened(path, compression, advance) as (text, report):
        whole = text.read(limits.MAX_RECORD_CHARACTERS + 1)
        report()
    if len(whole) > limits.MAX_RECORD_CHARACTERS:
        raise limits.record_too_long(path, "")
    return whole


def read_lines(
    path: Path, compression: str | None, advance: Advance
) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
    """Yield some records at a time, after their line numbers. Blank lines are passed over."""
    numbers: list[int] = []
    records: list[dict[str, Any]] = []
    with _opened(path, compression, advance) as (text, report):
        size, lines = 0, iter(partial(text.readline, limits.MAX_RECORD_CHARACTERS + 2), "")
        for number, line in enumerate(lines, 1):
            if len(line) > limits.MAX_RECORD_CHARACTERS + 1:
                raise limits.record_too_long(path, f"line {number:,}")
            # Files that were joined with `cat` may each have had a byte-order mark.
            if content := line.lstrip("\ufeff").strip():
                numbers.append(number)
                records.append(_parse(path, content, number))
            size += len(line)
            if size >= limits.PIECE_BYTES or len(records) >= limits.PIECE_RECORDS:
                report()
                yield numbers, records
                numbers, records, size = [], [], 0
        report()
    yield numbers, records


def _parse(path: Path, line: str, number: int) -> dict[str, Any]:
    try:
        record = _DECODER.decode(line)
    except (ValueError, RecursionError) as failure:
        why = getattr(failure, "msg", "it is nested too deeply, or has too long a number")
        cause = f"it is not valid JSON, or is cut short ({why.removesuffix(' starting at')})"
        raise InputError(path, cause, _ONE_A_LINE, f"line {number:,}") from None
    if not isinstance(record, dict):
        raise InputError(path, "it is not a JSON object", _ONE_A_LINE, f"line {number:,}")
    return record


@contextmanager
def _opened(
    path: Path, compression: str | None, advance: Advance
) -> Iterator[tuple[io.TextIOWrapper, Callable[[], None]]]:
    """Yield the file's text, and a function that reports how much of the file has been read.

    Bytes that cannot be decoded become lone surrogates, so that the record that has them can be named.
    """
    reported = 0

    def report() -> None:
        nonlocal reported
        advance(file.tell() - reported)
        reported = file.tell()

    try:
        if compression:
            _check_compressed(path, compression, advance)
        with open(path, "rb") as file:
            stream = io.BufferedReader(_unpacked(file, compression)) if compression else file
            with open_text(stream, errors="surrogateescape") as text:
                yield text, report
    except UnicodeDecodeError as failure:  # UTF-16 or UTF-32 that ends within a character
        raise limits.damaged(path, failure) from None


def _check_compressed(path: Path, compression: str, advance: Advance) -> None:
    """Unpack the file once. That finds a cut file, or one past the limit, far sooner than tokenizing it."""
    with open(path, "rb") as file:
        size, unpacked = os.fstat(file.fileno()).st_size, 0
        try:
            stream = _unpacked(file, compression)
            while length := len(stream.read(limits.PIECE_BYTES)):
                limits.require_unpackable(path, size, unpacked := unpacked + length)
                advance(0)
        except OSError as failure:
            if failure.errno:
                raise
            raise limits.damaged(path, failure) from None


def _unpacked(file: io.BufferedReader, compression: str) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(pyarrow.PythonFile(file, "r"), compression)
