"""The interface between shard formats and the rest: a file goes in, and its layout comes out."""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.problems import InputChangedError, InputError, Problem, warning

Tokens = NDArray[np.integer[Any]]
Documents = Callable[[], Iterator[tuple[int, int]]]
"""Gives the token range of each document in turn, and reads no further than it is asked to."""


class NotAShardError(Exception):
    """The file is something else that lives among shards. That is no fault. It says what."""


@dataclass(frozen=True)
class ShardLayout:
    format: str
    dtype: np.dtype[Any]
    start: int
    tokens: int
    documents: Documents | None = None
    """From an index. Without one, separators delimit the documents."""
    assumed: bool = False
    """Whether the dtype comes from `shards.dtype`, and not from the file."""
    warnings: tuple[Problem, ...] = ()
    is_chunked: bool = False
    """Whether the index also cuts within documents, so that separators are the better guide."""


@dataclass(frozen=True)
class Format:
    priority: int
    """Lower goes first: an index outranks a magic number, which tokens could imitate."""
    recognise: Callable[["ShardFile"], ShardLayout | None]
    companions: Callable[[str], tuple[str, ...]] = lambda _: ()
    """The names of the files that would belong to a shard of this name."""


@dataclass(frozen=True)
class ShardFile:
    """A mapped shard. Reads copy out of the map, so nothing points into it once it is closed."""

    path: Path
    descriptor: int
    data: mmap.mmap
    default_dtype: str
    tick: Callable[[], None]
    """To be called during long work, so that it is not taken for a hang."""

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, layout: ShardLayout, start: int, stop: int) -> Tokens:
        width, stop = layout.dtype.itemsize, min(stop, layout.tokens)
        data = self.copy(layout.start + max(start, 0) * width, layout.start + stop * width)
        return np.frombuffer(data, layout.dtype)

    def token(self, layout: ShardLayout, at: int) -> int:
        return int(self.read(layout, at, at + 1)[0])

    def copy(self, start: int, stop: int) -> bytes:
        """These bytes, fetched from the disk in one go, with none around them."""
        first_page = start - start % mmap.PAGESIZE
        if first_page + mmap.PAGESIZE < min(stop, self.size):
            self.data.madvise(mmap.MADV_WILLNEED, first_page, stop - first_page)
        return self.data[start:stop]

    def cut_short(self, expected: int, source: str) -> InputError:
        return InputError(
            self.path,
            f"it is cut short: it has {self.size:,} bytes, and {source} needs {expected:,}",
            "Finish or repeat the copy; it is read again when it changes",
        )

    def with_header(self, name: str, dtype: np.dtype[Any], start: int, tokens: int) -> ShardLayout:
        """The layout of a format whose header counts its tokens."""
        expected = start + tokens * dtype.itemsize
        if self.size < expected:
            raise self.cut_short(expected, "its header")
        if self.size == expected:
            return ShardLayout(name, dtype, start, tokens)
        cause = f"{self.size - expected:,} bytes follow the tokens that its header counts"
        extra = warning(self.path, cause, "They are ignored; write the shard again to use them")
        return ShardLayout(name, dtype, start, tokens, warnings=(extra,))

    def require_indexed(self, index: Path, expected: int) -> None:
        if self.size < expected:
            raise self.cut_short(expected, index.name)
        if self.size > expected:
            raise InputError(
                index,
                f"it covers {expected:,} of the {self.size:,} bytes of {self.path.name}",
                "Put the index that was written with this shard beside it",
            )


@contextmanager
def mapped(path: Path, dtype: str, tick: Callable[[], None] = lambda: None) -> Iterator[ShardFile]:
    with open(path, "rb") as file:
        try:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except ValueError:  # it has just been emptied
            raise InputChangedError from None
        with data:
            # Otherwise each touch reads ahead by megabytes, which is most of a survey's time.
            data.madvise(mmap.MADV_RANDOM)
            yield ShardFile(path, file.fileno(), data, dtype, tick)


def read_column(path: Path, dtype: str, start: int, length: int) -> NDArray[np.int64]:
    """Part of an index. Unsigned values past int64 come out negative, and so fail its checks."""
    size = length * np.dtype(dtype).itemsize
    with open(path, "rb") as file:
        data = os.pread(file.fileno(), size, start)
    if len(data) != size:
        raise InputChangedError
    return np.frombuffer(data, dtype).astype(np.int64)


def bad_index(index: Path, cause: str, place: str = "") -> InputError:
    return InputError(index, cause, "Write the shard and its index again", place)
