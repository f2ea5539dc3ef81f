"""The teacher's embeddings: read from an .npz in bounded memory, and scaled to unit length."""

import errno
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.file_io import write_at
from shardfeed.daemon.npy import MAGIC, NpyHeader, read_npy_header
from shardfeed.daemon.problems import InputError
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.text import listed

MAX_WIDTH = 65_536
MAX_ROWS = 1 << 27
_KEY = "embeddings"
BFLOAT16 = np.dtype("V2")
"""numpy has no bfloat16, so mlx and ml_dtypes save one as two raw bytes."""
_BLOCK_BYTES = 1 << 20
_TRANSPOSE_BYTES = 1 << 24
_SAVE_AGAIN = "Finish the copy, or save it again with `np.savez(path, embeddings=array)`"


@dataclass(frozen=True)
class Embeddings:
    path: Path
    header: NpyHeader
    stream: IO[bytes]
    checksum: str
    """The array's CRC and size as the archive lists them, which stand in for a digest at no cost."""

    @property
    def rows(self) -> int:
        return self.header.shape[0]

    @property
    def width(self) -> int:
        return self.header.shape[1]

    def scratch_bytes(self, width: int) -> int:
        """Return how much disk space `blocks` needs for itself."""
        return self.rows * width * self.header.dtype.itemsize if self.header.fortran_order else 0

    def blocks(self, width: int, store: Store) -> Iterator[NDArray[Any]]:
        """Yield the rows in order, a block at a time, cut to `width`."""
        with _rejecting_damage(self.path):
            if self.header.fortran_order:
                yield from map(_as_numbers, self._transposed(width, store))
            else:
                step = max(1, _BLOCK_BYTES // (self.width * self.header.dtype.itemsize))
                for first in range(0, self.rows, step):
                    block = self._read(min(step, self.rows - first) * self.width)
                    yield _as_numbers(block.reshape(-1, self.width)[:, :width])
            # zipfile checks the CRC when it reaches the end.
            while self.stream.read(_BLOCK_BYTES):
                pass

    def _read(self, elements: int) -> NDArray[Any]:
        size = elements * self.header.dtype.itemsize
        if len(data := self.stream.read(size)) < size:
            raise EOFError("the data ends early")
        return np.frombuffer(data, self.header.dtype)

    def _transposed(self, width: int, store: Store) -> Iterator[NDArray[Any]]:
        """Yield the rows of an array that is stored by columns, after unpacking the wanted ones to disk."""
        dtype = self.header.dtype
        with store.scratch_file() as (_, scratch):
            end, step = 0, _BLOCK_BYTES // dtype.itemsize
            for first in range(0, self.rows * width, step):
                end = write_at(scratch, self._read(min(step, self.rows * width - first)).data, end)
            step = max(1, _TRANSPOSE_BYTES // (width * dtype.itemsize))
            for first in range(0, self.rows, step):
                size = min(step, self.rows - first) * dtype.itemsize
                starts = ((column * self.rows + first) * dtype.itemsize for column in range(width))
                columns = b"".join(os.pread(scratch, size, start) for start in starts)
                yield np.frombuffer(columns, dtype).reshape(width, -1).T


@contextmanager
def open_embeddings(path: Path) -> Iterator[Embeddings]:
    with open(path, "rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            raise InputError(path, "it is a .npy file, not an archive", _SAVE_AGAIN)
        with _rejecting_damage(path):
            archive = zipfile.ZipFile(file)
            member = _choose_member(path, archive)
            stream = archive.open(member)
            header = read_npy_header(stream)
        check_matrix(path, header, member.file_size - stream.tell(), _SAVE_AGAIN)
        yield Embeddings(path, header, stream, f"{member.CRC:08x}-{member.file_size}")


def normalised(block: NDArray[Any]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return the rows scaled to unit length, and which of them could be. The others are zeroed.

    The arithmetic is that of `x / np.linalg.norm(x, axis=1)`, in float32 or the input's wider
    type. Its order of additions is fixed, so every host gets the same bits.
    """
    narrow = block.dtype.kind == "f" and block.dtype.itemsize <= 4
    with np.errstate(all="ignore"):
        rows = block.astype(np.float32 if narrow else np.float64, copy=False)
        result = np.multiply(rows, rows, order="C")
        norms = np.sqrt(np.add.reduce(result, axis=1, keepdims=True))
        np.divide(rows, norms, out=result)
        usable = np.ones(len(rows), np.bool_)
        # Squares can overflow or vanish where the row itself is sound. Scale those rows first.
        if len(odd := np.flatnonzero(~((norms > 1e-15) & np.isfinite(norms)))):
            wide = np.ascontiguousarray(rows[odd], np.float64)
            wide /= np.abs(wide).max(axis=1, keepdims=True)
            wide /= np.sqrt(np.add.reduce(wide * wide, axis=1, keepdims=True))
            usable[odd] = np.isfinite(wide).all(axis=1)
            result[odd] = np.where(usable[odd, None], wide, 0)
        return result.astype("<f4", copy=False), usable


def _as_numbers(block: NDArray[Any]) -> NDArray[Any]:
    if block.dtype != BFLOAT16:
        return block
    # A bfloat16 is the upper half of a float32.
    return (block.view("<u2").astype(np.uint32) << 16).view(np.float32)


@contextmanager
def _rejecting_damage(path: Path) -> Iterator[None]:
    """Turn the errors that a damaged archive causes into an InputError."""
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        ValueError,
        RuntimeError,
        OverflowError,
    ) as failure:
        # RuntimeError is how zipfile reports a password, or a method that it lacks.
        raise InputError(path, f"it is cut short or damaged ({failure})", _SAVE_AGAIN) from None
    except OSError as failure:
        # EINVAL: an offset in the archive is before its start.
        if failure.errno not in (None, errno.EINVAL):
            raise
        raise InputError(path, "it is cut short or damaged", _SAVE_AGAIN) from None


def _choose_member(path: Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    if _KEY in members or len(members) == 1:
        return members.get(_KEY) or members.popitem()[1]
    keys = f"its keys are {listed(members, 20)}" if members else "it holds no array"
    raise InputError(path, f"it has no array named '{_KEY}': {keys}", f"Save one as '{_KEY}'")


def check_matrix(path: Path, header: NpyHeader, stored_bytes: int, save_again: str) -> None:
    """Reject an array whose type, shape or size is not that of embeddings."""
    shape, _, dtype = header
    if dtype != BFLOAT16 and (dtype.kind not in "fiu" or dtype.itemsize > 8):
        what = "Python objects, which are never unpickled" if dtype.hasobject else dtype.name
        raise InputError(path, f"it holds {what}", "Save the embeddings as float32")
    if dtype.kind == "u":
        raise InputError(
            path,
            f"it holds {dtype.name}, which has no negative values, so its rows have lost the "
            "teacher's directions",
            "Save the embeddings as floats, from before they were quantised or with that undone",
        )
    if len(shape) != 2 or not shape[1]:
        raise InputError(path, f"its array has the shape {shape}", "Save one row for each sample")
    if shape[1] > MAX_WIDTH:
        cause = f"its embeddings are {shape[1]:,} wide, and the limit is {MAX_WIDTH:,}"
        raise InputError(path, cause, "Check that the array is not transposed")
    if shape[0] > MAX_ROWS:
        cause = f"it has {shape[0]:,} rows, and the limit is {MAX_ROWS:,}"
        raise InputError(path, cause, "Split the set")
    if stored_bytes < shape[0] * shape[1] * dtype.itemsize:
        raise InputError(path, f"it is cut short: it holds less than the shape {shape}", save_again)
