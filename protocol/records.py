"""Reading data that came from a peer or from a checkpoint, and so cannot be trusted.

A record is a `NamedTuple`, whose fields are declared once. It is written with `_asdict`, and
`read_record` reads it back by its annotations. Keys that a record does not declare are ignored.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import msgpack

from shardfeed.protocol.errors import ProtocolError

T = TypeVar("T")
R = TypeVar("R", bound=NamedTuple)
MAX_ITEMS = 1 << 20
"""The longest list or map that is unpacked."""
_MAPS = dict, Mapping  # isinstance recognises a dict much faster than a Mapping
_FieldReader = Callable[[object, str], Any]


quickly = tuple.__new__
"""`quickly(Record, values)` makes a named tuple in half the usual time. It fills in no default."""


def pack(value: object) -> bytes:
    # File names need not be UTF-8; their bytes travel unchanged.
    packed: bytes = msgpack.packb(value, unicode_errors="surrogateescape")
    return packed


def unpack(data: bytes, complaint: str) -> Any:
    """Unpack msgpack data. If it is not valid, raise `ProtocolError` with `complaint`."""
    try:
        return msgpack.unpackb(
            data, unicode_errors="surrogateescape", max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS
        )
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError(complaint) from None


def required(message: object, name: str, kind: type[T]) -> T:
    """Return a field that must be present, and must have exactly this type."""
    value = optional(message, name, kind)
    if value is None:
        raise ProtocolError(f"The message lacks the field '{name}'.")
    return value


def optional(message: object, name: str, kind: type[T]) -> T | None:
    """Return a field of this type, or None if it is nil or absent."""
    if not isinstance(message, _MAPS):
        raise ProtocolError(f"Expected a map with the field '{name}'.")
    value = message.get(name)
    if value is not None and type(value) is not kind:
        raise ProtocolError(f"The field '{name}' is {type(value).__name__}, not {kind.__name__}.")
    return value


def count(message: object, name: str) -> int:
    """Return a field that holds a whole number, small enough to do int64 arithmetic with."""
    value = required(message, name, int)
    if not 0 <= value < 1 << 62:
        raise ProtocolError(f"The field '{name}' is {value}, which is out of range.")
    return value


def amount(message: object, name: str) -> float:
    """Return a field that holds a float for people to read. One that is negative or not finite gives 0."""
    value = required(message, name, float)
    return value if 0 <= value < math.inf else 0.0


def amounts(message: object, name: str) -> dict[str, float]:
    """Return a field that maps names to floats, each of which is read as by `amount`."""
    values = required(message, name, dict)
    if not all(type(key) is str for key in values):
        raise ProtocolError(f"The keys of the field '{name}' must be strings.")
    return {key: amount(values, key) for key in values}


def texts(message: object, name: str) -> list[str]:
    """Return a field that holds a list of strings, or an empty list if it is absent."""
    values = optional(message, name, list) or []
    if not all(type(value) is str for value in values):
        raise ProtocolError(f"The field '{name}' must hold only strings.")
    return values


def read_record(kind: type[R], message: object, *, use_defaults: bool = True, **given: Any) -> R:
    """Build a record from a map, checking each field that is not `given`.

    An `int` is read as by `count`, and a record from a map. Any other class must be the value's exact type.
    A field of the type `Annotated[X, read]` is read by `read(message, name)`. A field that is nil or absent
    takes its default, or None if its type allows that.
    """
    values = dict(given)
    for name, (read, may_be_none) in _field_readers(kind).items():
        if name in given:
            continue
        is_absent = isinstance(message, _MAPS) and message.get(name) is None
        if is_absent and use_defaults and name in kind._field_defaults:
            values[name] = kind._field_defaults[name]
        else:
            values[name] = None if is_absent and may_be_none else read(message, name)
    return kind._make(values[name] for name in kind._fields)


@functools.cache
def _field_readers(kind: type) -> dict[str, tuple[_FieldReader, bool]]:
    """Return, for each field, the function that reads it and whether it may be None."""
    readers = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        may_be_none = type(None) in get_args(hint)
        readers[name] = _reader_of(get_args(hint)[0] if may_be_none else hint), may_be_none
    return readers


def _reader_of(hint: Any) -> _FieldReader:
    if get_origin(hint) is Annotated:
        read: _FieldReader = get_args(hint)[1]
        return read
    if hasattr(hint, "_fields"):
        return lambda message, name: read_record(hint, required(message, name, dict))
    return count if hint is int else functools.partial(required, kind=get_origin(hint) or hint)
