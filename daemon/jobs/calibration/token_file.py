"""The parser of NAME_tokenize.txt, which has one line of ids for each sample. It works in numpy."""

import re
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.file_io import open_text
from shardfeed.daemon.problems import InputError

MAX_LINE_CHARACTERS = 1 << 24
MAX_ID = (1 << 31) - 1
_BLOCK_CHARACTERS = 1 << 19
_PLAIN = b"0123456789 \t\n\v\f,"
_ODD_SPACES = re.compile(r"[^\S\n]|\ufeff")
_LISTS = re.compile(rb"(?:[^\[\]\n]*+\n|[ \t]*+\[[^\[\]\n]*+\][ \t,]*+\n)*+")
_WORD = re.compile(r"[^\s,]+")
_MARGIN = 8


class LineBlock(NamedTuple):
    """Some whole lines of the file, with their ids in one array."""

    ids: NDArray[np.int32]
    lengths: NDArray[np.int64]
    """The number of ids on each line."""
    blank: NDArray[np.bool_]
    """Whether each line is blank: it has no ids, and is not the JSON list `[]`."""


def read_blocks(path: Path, advance: Callable[[int], None]) -> Generator[LineBlock, None, None]:
    """Yield the file's lines, a block at a time. `advance` is told how many bytes each block took."""
    with open(path, "rb") as raw:
        # What cannot be decoded becomes U+FFFD, and is then refused like any other word.
        text = open_text(raw, errors="replace")
        first_line, consumed = 1, 0
        while lines := text.read(_BLOCK_CHARACTERS):
            if not lines.endswith("\n"):
                lines += text.readline(MAX_LINE_CHARACTERS + 1)
                _require_short(path, lines, first_line)
            block = _parse(path, lines if lines.endswith("\n") else lines + "\n", first_line)
            first_line += len(block.lengths)
            advance(raw.tell() - consumed)
            consumed = raw.tell()
            yield block


def _require_short(path: Path, lines: str, first_line: int) -> None:
    body = lines.removesuffix("\n")
    if len(body) - body.rfind("\n") - 1 > MAX_LINE_CHARACTERS:
        raise InputError(
            path,
            f"the line passes the limit of {MAX_LINE_CHARACTERS:,} characters",
            "Write one sample a line",
            f"line {first_line + body.count(chr(10)):,}",
        )


def _parse(path: Path, lines: str, first_line: int) -> LineBlock:
    if not lines.isascii():
        lines = _ODD_SPACES.sub(" ", lines)
    data = lines.encode()
    others = data.translate(None, _PLAIN)
    if others and (others.strip(b"[]") or not _LISTS.fullmatch(data)):
        raise _first_fault(path, lines, first_line)
    chars = np.frombuffer(b" " * _MARGIN + data, np.uint8)
    is_digit = chars - np.uint8(48) < 10
    edges = np.flatnonzero(is_digit[1:] != is_digit[:-1]) + 1
    starts, stops = edges[::2], edges[1::2]
    ids = _numbers(chars, starts, stops)
    if len(ids) and ids.max() > MAX_ID:
        raise _first_fault(path, lines, first_line)
    line_ends = np.flatnonzero(chars == ord("\n"))
    lengths = np.diff(np.searchsorted(starts, line_ends), prepend=0)
    blank = lengths == 0
    if others:
        blank[np.searchsorted(line_ends, np.flatnonzero(chars == ord("[")))] = False
    return LineBlock(ids.astype(np.int32), lengths, blank)


def _numbers(
    chars: NDArray[np.uint8], starts: NDArray[np.intp], stops: NDArray[np.intp]
) -> NDArray[np.uint64]:
    """Parse all numbers at once: load the last eight bytes of each, and add its digits in pairs."""
    words = np.ndarray(len(chars) - 7, "<u8", chars, strides=(1,)).take(stops - 8)
    digits = stops - starts
    masks = np.array([0x0F0F0F0F0F0F0F0F >> 8 * n << 8 * n for n in range(8, -1, -1)], np.uint64)
    words &= masks.take(digits, mode="clip")
    for bits, scale, keep in ((8, 10, 0x00FF00FF00FF00FF), (16, 100, 0x0000FFFF0000FFFF)):
        words *= np.uint64((scale << bits) + 1)
        words >>= np.uint64(bits)
        words &= np.uint64(keep)
    words *= np.uint64((10_000 << 32) + 1)
    words >>= np.uint64(32)
    for at in np.flatnonzero(digits > 8).tolist():
        words[at] = _long_number(chars[starts[at] : stops[at]].tobytes().decode())
    numbers: NDArray[np.uint64] = words
    return numbers


def _long_number(digits: str) -> int:
    """Parse a number of any length. The result is exact up to MAX_ID, and above MAX_ID otherwise."""
    return int(digits.lstrip("0")[:11] or "0")


def _first_fault(path: Path, lines: str, first_line: int) -> InputError:
    """Return the error that names the first word in these lines that is not an id."""
    remedy = f"Write ids from 0 to {MAX_ID:,}, one sample a line, separated by spaces or commas"
    for number, line in enumerate(lines.split("\n"), first_line):
        inner = line.strip().rstrip(", \t")
        if inner.startswith("[") and inner.endswith("]"):
            inner = inner[1:-1]
        for word in (match[0] for match in _WORD.finditer(inner)):
            if not (word.isascii() and word.isdigit() and _long_number(word) <= MAX_ID):
                return InputError(
                    path, f"{word[:40]!r} is not a token id", remedy, f"line {number:,}"
                )
    return InputError(path, "it holds control characters", remedy, f"after line {first_line:,}")
