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
"""A function that yields each document's (start, stop) in tokens, reading the index only as it goes."""
_CHUNK_BYTES = 1 << 20


class NotAShardError(Exception):
    """The file is something else that lies among shards. It is passed over, and that is not an error.

    The message says what the file is, such as "a loss mask".
    """


class ContradictionError(InputError):
    """A shard's own bytes contradict its header, or a default that it would be read by."""


@dataclass(frozen=True)
class ShardLayout:
    """Where a shard's tokens lie in its file. They are always one unbroken array of integers."""

    format: str
    """The format's name, as `shardfeed inspect` shows it."""
    dtype: np.dtype[Any]
    start: int
    """The offset of the first token, in bytes."""
    tokens: int
    documents: Documents | None = None
    """The documents, if the shard has an index. Without one, separators delimit them."""
    assumed: bool = False
    """Whether the dtype comes from `shards.dtype`, and not from the file."""
    warnings: tuple[Problem, ...] = ()
    is_chunked: bool = False
    """Whether the index also cuts within documents, so that separators are the better guide."""
    puts_separators_before: bool = False
    """Whether the format's writers put each document's separator before it."""


@dataclass(frozen=True)
class Format:
    """One format of shard. The opening of the `formats` package says how to add one."""

    priority: int
    """Formats are tried from the lowest priority to the highest."""
    recognise: Callable[["ShardFile"], ShardLayout | None]
    """A function that returns the file's layout, or None if the file is not of this format."""
    companions: Callable[[str], tuple[str, ...]] = lambda _: ()
    """A function that returns the names that the companions of a shard of this name would have."""


@dataclass(frozen=True)
class ShardFile:
    """An open shard. It is not memory-mapped, since a large one would not fit under `ulimit -v`."""

    path: Path
    descriptor: int
    size: int
    default_dtype: str
    """The value of `shards.dtype`, for a format that does not state its own."""
    tick: Callable[[], None]
    """A function to call during long work, so that the builder is not taken to be hung."""

    def read(self, layout: ShardLayout, start: int, stop: int) -> Tokens:
        """Return the tokens from `start` to `stop`, as far as the shard has them."""
        width, stop = layout.dtype.itemsize, min(stop, layout.tokens)
        data = self.read_bytes(layout.start + max(start, 0) * width, layout.start + stop * width)
        return np.frombuffer(data, layout.dtype)

    def token(self, layout: ShardLayout, at: int) -> int:
        return int(self.read(layout, at, at + 1)[0])

    def read_bytes(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` to `stop`, as far as the file has them."""
        length = max(0, min(stop, self.size) - start)
        data = os.pread(self.descriptor, length, start)
        if len(data) != length:
            raise InputChangedError
        return data

    def cut_short_error(self, expected: int, source: str) -> InputError:
        """Return the error for a file with fewer bytes than `source`, such as "its header", calls for."""
        return InputError(
            self.path,
            f"it is cut short: it has {self.size:,} bytes, and {source} needs {expected:,}",
            "Finish or repeat the copy; it is read again when it changes",
        )

    def layout_after_header(
        self, name: str, dtype: np.dtype[Any], start: int, tokens: int
    ) -> ShardLayout:
        """Return the layout for a header that counts the tokens, after checking the file's size."""
        expected = start + tokens * dtype.itemsize
        if self.size < expected:
            raise self.cut_short_error(expected, "its header")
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
        """Raise unless the file has exactly the `expected` bytes that its index covers."""
        if self.size < expected:
            raise self.cut_short_error(expected, index.name)
        if self.size > expected:
            raise InputError(
                index,
                f"it covers {expected:,} of the {self.size:,} bytes of {self.path.name}",
                "Put the index that was written with this shard beside it",
            )

    def _is_zero_from(self, start: int) -> bool:
        for at in range(start, self.size, _CHUNK_BYTES):
            if np.frombuffer(self.read_bytes(at, at + _CHUNK_BYTES), "u1").any():
                return False
            self.tick()
        return True


@contextmanager
def open_shard(
    path: Path,
    dtype: str,
    tick: Callable[[], None] = lambda: None,
    *,
    is_read_through: bool = False,
) -> Iterator[ShardFile]:
    with open(path, "rb", buffering=0) as file:
        if not (size := os.fstat(file.fileno()).st_size):
            raise InputChangedError  # the file has been emptied since it was listed
        # Reading ahead would be most of a survey's time. macOS has no such call.
        with suppress(AttributeError, OSError):
            advice = os.POSIX_FADV_SEQUENTIAL if is_read_through else os.POSIX_FADV_RANDOM
            os.posix_fadvise(file.fileno(), 0, 0, advice)
        yield ShardFile(path, file.fileno(), size, dtype, tick)


def read_column(path: Path, dtype: str, start: int, length: int) -> NDArray[np.int64]:
    """Return `length` numbers from byte `start` of an index.

    Unsigned values that do not fit int64 come out negative, and so fail the caller's checks.
    """
    size = length * np.dtype(dtype).itemsize
    with open(path, "rb") as file:
        data = os.pread(file.fileno(), size, start)
    if len(data) != size:
        raise InputChangedError
    return np.frombuffer(data, dtype).astype(np.int64)


def bad_index_error(index: Path, cause: str, place: str = "") -> InputError:
    return InputError(index, cause, "Write the shard and its index again", place)
