"""The header of a .npy stream, read without loading or unpickling anything."""

import warnings
from typing import IO, Any, NamedTuple

import numpy as np

MAGIC = b"\x93NUMPY"


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def read_npy_header(stream: IO[bytes]) -> NpyHeader:
    """Read the header, and leave `stream` at the first element. Raise ValueError if it is damaged."""
    npy = np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):
            major, _ = npy.read_magic(stream)
            read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            header = NpyHeader(*read(stream))
    except OSError:
        raise
    except Exception:  # numpy parses the header as Python, and lets the parser's errors through
        raise ValueError("its .npy header is cut short or damaged") from None
    if any(length < 0 for length in header.shape):
        raise ValueError(f"its .npy header gives the shape {header.shape}")
    return header
