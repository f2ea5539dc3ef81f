"""Messages: a msgpack header, then one raw frame for each array that the header describes.

Decoding trusts nothing, and ignores fields that it does not know. docs/protocol.md is the spec.
"""

import math
from collections.abc import Container, Mapping
from typing import Any, TypeVar

import msgpack
from numpy.typing import NDArray

from shardfeed.protocol.errors import (
    ProtocolError,
    ShardfeedError,
    VersionMismatchError,
    error_from_code,
)
from shardfeed.protocol.release import RELEASE

VERSION = 2
"""A release raises this when it changes what a cursor means. Only one version is ever served."""
MAX_REQUEST_BYTES = 32 << 20
MAX_WHOLE_LEDGER_BYTES = MAX_REQUEST_BYTES - (1 << 16)
MAX_ITEMS = 1 << 20
MAX_CREDIT = 128
_ITEM_BYTES = {"<i4": 4, "<i8": 8, "<f4": 4, "|b1": 1, "|u1": 1}
_MAPS = dict, Mapping  # a dict is much quicker to tell

Header = dict[str, Any]
Arrays = dict[str, NDArray[Any]]
T = TypeVar("T")


def encode(
    kind: str,
    request_id: int,
    body: Mapping[str, Any],
    arrays: Arrays | None = None,
    inlined: Container[str] = (),
) -> bytes:
    """The header frame. It holds the `inlined` arrays, and the others follow it, in order."""
    header = {"v": VERSION, "type": kind, "id": request_id, **body}
    if arrays:
        header["arrays"] = [
            (name, array.dtype.str, array.shape, array.tobytes())
            if name in inlined
            else (name, array.dtype.str, array.shape)
            for name, array in arrays.items()
        ]
    return pack(header)


def pack(value: object) -> bytes:
    # File names need not be UTF-8; their bytes travel unchanged.
    packed: bytes = msgpack.packb(value, unicode_errors="surrogateescape")
    return packed


def unpack(data: bytes, complaint: str) -> Any:
    try:
        return msgpack.unpackb(
            data, unicode_errors="surrogateescape", max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS
        )
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError(complaint) from None


def decode(frame: bytes) -> Header:
    """The header in `frame`, once its version, type and id have been checked."""
    header = unpack(frame, "The message does not start with a msgpack header.")
    version = field(header, "v", int)
    if version != VERSION:
        behind = "the other side" if version < VERSION else f"the side that runs {RELEASE}"
        raise VersionMismatchError(
            f"shardfeed {RELEASE} speaks version {VERSION} of the protocol, and the other side speaks "
            f"version {version}. Upgrade {behind}: a daemon and its trainers are upgraded together."
        )
    field(header, "type", str)
    field(header, "id", int)
    return dict(header)


def field(message: object, name: str, kind: type[T]) -> T:
    """A field that must be there."""
    value = optional(message, name, kind)
    if value is None:
        raise ProtocolError(f"The message lacks the field '{name}'.")
    return value


def optional(message: object, name: str, kind: type[T]) -> T | None:
    """A field that may be nil or absent."""
    if not isinstance(message, _MAPS):
        raise ProtocolError(f"Expected a map with the field '{name}'.")
    value = message.get(name)
    if value is not None and type(value) is not kind:
        raise ProtocolError(f"The field '{name}' is {type(value).__name__}, not {kind.__name__}.")
    return value


def count(message: object, name: str) -> int:
    """A field that holds a whole number, small enough to do int64 arithmetic with."""
    value = field(message, name, int)
    if not 0 <= value < 1 << 62:
        raise ProtocolError(f"The field '{name}' is {value}, which is out of range.")
    return value


def texts(message: object, name: str) -> list[str]:
    """A field that holds a list of strings. It is empty if it is absent."""
    values = optional(message, name, list) or []
    if not all(type(value) is str for value in values):
        raise ProtocolError(f"The field '{name}' must hold only strings.")
    return values


def described_arrays(header: Header) -> list[tuple[str, str, list[int], int, bytes | None]]:
    """Each array's name, dtype, shape and size in bytes, and its bytes unless a frame has them."""
    try:
        return [
            (
                name,
                dtype,
                shape,
                int(math.prod(shape)) * _ITEM_BYTES[dtype],
                data[0] if data else None,
            )
            for name, dtype, shape, *data in header.get("arrays", ())
        ]
    except (TypeError, ValueError, KeyError) as error:
        raise ProtocolError(
            f"The message describes an impossible array ({error!r:.100})."
        ) from None


def error_body(error: ShardfeedError) -> Header:
    return {"code": error.code, "message": str(error)}


def error_in(header: Header) -> ShardfeedError:
    return error_from_code(field(header, "code", str), field(header, "message", str))
