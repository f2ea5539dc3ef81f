"""The interface between shard formats and the rest: a file goes in, and its layout comes out."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.problems import InputChangedError, InputError, Problem, warning

Tokens = NDArray[np.integer[Any]]
Documents = Callable[[], Iterator[tuple[int, int]]]
"""Gives the token range of each document in turn, and reads no further than it is asked to."""
_CHUNK_BYTES = 1 << 20


class NotAShardError(Exception):
    """The file is something else that lives among shards. That is no fault. It says what."""


class ContradictionError(InputError):
    """A shard's own bytes contradict its header, or a default that it would be read by."""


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
    puts_separators_before: bool = False
    """Whether the format's writers put each document's separator before it."""


@dataclass(frozen=True)
class Format:
    priority: int
    """Lower goes first: an index outranks a magic number, which tokens could imitate."""
    recognise: Callable[["ShardFile"], ShardLayout | None]
    companions: Callable[[str], tuple[str, ...]] = lambda _: ()
    """The names of the files that would belong to a shard of this name."""


@dataclass(frozen=True)
class ShardFile:
    """An open shard. It is not mapped, since a map of a large one would not fit under `ulimit -v`."""

    path: Path
    descriptor: int
    size: int
    default_dtype: str
    tick: Callable[[], None]
    """To be called during long work, so that it is not taken for a hang."""

    def read(self, layout: ShardLayout, start: int, stop: int) -> Tokens:
        width, stop = layout.dtype.itemsize, min(stop, layout.tokens)
        data = self.copy(layout.start + max(start, 0) * width, layout.start + stop * width)
        return np.frombuffer(data, layout.dtype)

    def token(self, layout: ShardLayout, at: int) -> int:
        return int(self.read(layout, at, at + 1)[0])

    def copy(self, start: int, stop: int) -> bytes:
        """These bytes, as far as the file has them."""
        length = max(0, min(stop, self.size) - start)
        data = os.pread(self.descriptor, length, start)
        if len(data) != length:
            raise InputChangedError
        return data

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
        extra = self.size - expected
        if not self._is_zero_from(expected):
            raise ContradictionError(
                self.path,
                f"{extra:,} bytes follow the {tokens:,} tokens that its header counts",
                "Write it again with one header for all its tokens, or each part as a file of its own",
            )
        cause = f"{extra:,} bytes of zeros follow the tokens that its header counts"
        padding = warning(self.path, cause, "They are taken for padding, and are not served")
        return ShardLayout(name, dtype, start, tokens, warnings=(padding,))

    def require_indexed(self, index: Path, expected: int) -> None:
        if self.size < expected:
            raise self.cut_short(expected, index.name)
        if self.size > expected:
            raise InputError(
                index,
                f"it covers {expected:,} of the {self.size:,} bytes of {self.path.name}",
                "Put the index that was written with this shard beside it",
            )

    def _is_zero_from(self, start: int) -> bool:
        for at in range(start, self.size, _CHUNK_BYTES):
            if np.frombuffer(self.copy(at, at + _CHUNK_BYTES), "u1").any():
                return False
            self.tick()
        return True


@contextmanager
def opened(path: Path, dtype: str, tick: Callable[[], None] = lambda: None) -> Iterator[ShardFile]:
    with open(path, "rb", buffering=0) as file:
        if not (size := os.fstat(file.fileno()).st_size):  # it has just been emptied
            raise InputChangedError
        # Reading ahead would be most of a survey's time. macOS has no such call.
        with suppress(AttributeError, OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        yield ShardFile(path, file.fileno(), size, dtype, tick)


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
