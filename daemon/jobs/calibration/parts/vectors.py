"""A part's vectors, a block of rows at a time: from a table's columns, or from a matrix."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.calibration.embeddings import (
    BFLOAT16,
    MAX_WIDTH,
    Embeddings,
    check_matrix,
)
from shardfeed.daemon.jobs.records.lines import Advance
from shardfeed.daemon.jobs.records.names import NPY, type_of
from shardfeed.daemon.jobs.records.reader import Columns, row_place
from shardfeed.daemon.jobs.records.tables import Table, open_table
from shardfeed.daemon.npy import NpyHeader, read_npy_header
from shardfeed.daemon.problems import InputError
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.text import listed

Blocks = Iterator[NDArray[Any]]
"""Arrays of the shape (rows, 1 or 2, width). With two vectors, a row's query comes before its document."""
_KEY = "calibration.embedding_column"
_SINGLE, _PAIR = ("embedding", "emb", "label"), ("query_embedding", "doc_embedding")
_SAFETENSORS_TYPES: dict[str, Any] = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": BFLOAT16,
    "I8": "i1",
    "U8": "u1",
}
_MAX_HEADER_BYTES = 1 << 24
_SAVE_AGAIN = "Finish the copy, or save the matrix again"


def vectors_of_table(path: Path, column: str | None, advance: Advance) -> Blocks:
    """Yield the table's vectors. A null one becomes zeros, and so counts as unusable."""
    file_type = type_of(path.name)
    assert file_type is not None
    with open_table(path, file_type.kind) as table:
        columns = _vector_columns(table, column)
        width = _first_width(table, columns[0])
    with open_table(path, file_type.kind) as table:
        first = 0
        for piece in table.read(columns, advance):
            yield np.stack(
                [_as_matrix(path, piece, name, width, first) for name in columns], axis=1
            )
            first += len(piece)


def vectors_of_matrix(path: Path, tensor: str | None, store: Store, advance: Advance) -> Blocks:
    file_type = type_of(path.name)
    with open(path, "rb") as file:
        try:
            is_npy = file_type is not None and file_type.kind == NPY
            header = (
                read_npy_header(file) if is_npy else _read_safetensors_header(path, file, tensor)
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise InputError(path, "its header is cut short or damaged", _SAVE_AGAIN) from None
        check_matrix(path, header, os.fstat(file.fileno()).st_size - file.tell(), _SAVE_AGAIN)
        matrix = Embeddings(path, header, file, checksum="")
        for block in matrix.blocks(matrix.width, store):
            advance(block.size * header.dtype.itemsize)
            yield block[:, None]


def _vector_columns(table: Table, named: str | None) -> tuple[str, ...]:
    """Return the one column or the two that hold vectors. Many tables have a `label` that is a number."""
    types = dict(zip(table.schema.names, table.schema.types, strict=True))
    choices = [(named,)] if named else [_PAIR, *((name,) for name in _SINGLE)]
    for choice in choices:
        items = [_item_type(types[name]) for name in choice if name in types]
        if len(items) == len(choice) and None not in items:
            for name, item in zip(choice, items, strict=True):
                _require_signed_numbers(table.path, name, item)
            return choice
    for name in filter(types.__contains__, [named] if named else _SINGLE):
        cause = f"its column {name!r} holds {types[name]}, which is not a list of numbers"
        raise InputError(table.path, cause, f"Save each vector as a list of floats, or set {_KEY}")
    hint = f"Or put the vectors beside it, as {table.path.stem}.npy"
    raise Columns([named] if named else _SINGLE, _KEY, hint).missing_error(table.path, types)


def _item_type(column: Any) -> Any:
    """Return the type of the items, if the column's type is any kind of list."""
    from pyarrow import types

    column = getattr(column, "storage_type", column)
    is_list = (
        types.is_list(column) or types.is_large_list(column) or types.is_fixed_size_list(column)
    )
    return column.value_type if is_list else None


def _require_signed_numbers(path: Path, column: str, item: Any) -> None:
    from pyarrow import types

    if not (types.is_floating(item) or types.is_signed_integer(item)):
        raise InputError(
            path,
            f"its column {column!r} holds lists of {item}, and a vector needs numbers with a sign",
            "Save the vectors as floats, from before they were quantised or with that undone",
        )


def _lengths(lists: Any) -> NDArray[np.int64]:
    """Return the length of each list, or -1 for a null."""
    from pyarrow import compute

    return np.asarray(compute.list_value_length(getattr(lists, "storage", lists)).fill_null(-1))


def _first_width(table: Table, column: str) -> int:
    for piece in table.read([column], lambda _: None):
        lengths = _lengths(piece[column])
        for width in lengths[lengths > 0][:1].tolist():
            if width > MAX_WIDTH:
                cause = f"its vectors are {width:,} wide, and the limit is {MAX_WIDTH:,}"
                raise InputError(table.path, cause, f"Check that {column!r} is the right column")
            return int(width)
    return 1  # there is no row, or none that is usable


def _as_matrix(path: Path, piece: Any, column: str, width: int, first_row: int) -> NDArray[Any]:
    lengths = _lengths(lists := piece[column])
    if (is_odd := (lengths != width) & (lengths >= 0)).any():
        at = int(is_odd.argmax())
        raise InputError(
            path,
            f"its {column!r} is {lengths[at]:,} wide, and the first vector of the table is {width:,}",
            "Embed all rows with one teacher",
            row_place(first_row + at),
        )
    values = getattr(lists, "storage", lists).flatten().to_numpy(zero_copy_only=False)
    matrix = np.zeros((len(lengths), width), values.dtype)
    matrix[lengths >= 0] = values.reshape(-1, width)
    return matrix


def _read_safetensors_header(path: Path, file: BinaryIO, named: str | None) -> NpyHeader:
    """Choose the tensor, and leave `file` at its first byte. The library has no bfloat16 for numpy."""
    length = int.from_bytes(file.read(8), "little")
    tensors = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
    tensors.pop("__metadata__", None)
    usual = (name for name in (named, "embeddings", *_SINGLE) if name in tensors)
    if (name := next(iter(tensors) if len(tensors) == 1 else usual, None)) is None:
        cause = f"it has no tensor {named or 'embeddings'!r}: its tensors are {listed(tensors, 30)}"
        raise InputError(path, cause, f"Set {_KEY} to the right one, or save that one alone")
    tensor = tensors[name]
    if tensor["dtype"] not in _SAFETENSORS_TYPES:
        raise InputError(path, f"it holds {tensor['dtype']:.20}", "Save the embeddings as float32")
    shape, start = tuple(tensor["shape"]), tensor["data_offsets"][0]
    if not all(type(number) is int and 0 <= number < 1 << 62 for number in (*shape, start)):
        raise ValueError
    file.seek(min(8 + length + start, os.fstat(file.fileno()).st_size))
    return NpyHeader(shape, False, np.dtype(_SAFETENSORS_TYPES[tensor["dtype"]]))
