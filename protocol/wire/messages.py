"""Messages: a msgpack header, then one raw frame for each array that the header describes.

Decoding trusts nothing, and ignores fields that it does not know. docs/4-reference/protocol.md is the spec.
"""

import math
from collections.abc import Mapping
from typing import Any

from shardfeed.protocol.errors import (
    NotReadyError,
    ProtocolError,
    ShardfeedError,
    VersionMismatchError,
    error_from_code,
)
from shardfeed.protocol.records import amount, optional, pack, required, unpack
from shardfeed.protocol.release import RELEASE
from shardfeed.protocol.streams.cursor import Arrays

VERSION = 2
"""A release raises this when it changes what a cursor means. Only one version is ever served."""
MAX_REQUEST_BYTES = 32 << 20
MAX_WHOLE_LEDGER_BYTES = MAX_REQUEST_BYTES - (1 << 16)
MAX_CREDIT = 256
ITEM_BYTES = {"<i4": 4, "<i8": 8, "<f4": 4, "|b1": 1, "|u1": 1}

Header = dict[str, Any]


def encode(
    kind: str, request_id: int, body: Mapping[str, Any], arrays: Arrays | None = None
) -> bytes:
    """Return the header frame. The arrays must follow it, in order."""
    header = {"v": VERSION, "type": kind, "id": request_id, **body}
    if arrays:
        header["arrays"] = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    return pack(header)


def decode(frame: bytes) -> Header:
    """Return the header in `frame`, after checking its version, type and id."""
    header = unpack(frame, "The message does not start with a msgpack header.")
    version = required(header, "v", int)
    if version != VERSION:
        behind = "the other side" if version < VERSION else f"the side that runs {RELEASE}"
        raise VersionMismatchError(
            f"shardfeed {RELEASE} speaks version {VERSION} of the protocol, and the other side speaks "
            f"version {version}. Upgrade {behind}: a daemon and its trainers are upgraded together."
        )
    required(header, "type", str)
    required(header, "id", int)
    return dict(header)


def described_arrays(header: Header) -> list[tuple[str, str, list[int], int]]:
    """Return each array's name, dtype, shape and size."""
    try:
        return [
            (name, dtype, shape, int(math.prod(shape)) * ITEM_BYTES[dtype])
            for name, dtype, shape in header.get("arrays", ())
        ]
    except (TypeError, ValueError, KeyError) as error:
        raise ProtocolError(
            f"The message describes an impossible array ({error!r:.100})."
        ) from None


def error_body(error: ShardfeedError) -> Header:
    body: Header = {"code": error.code, "message": str(error)}
    if isinstance(error, NotReadyError) and error.progress is not None:
        body |= {"progress": error.progress, "share": float(error.share)}
    return body


def error_in(header: Header) -> ShardfeedError:
    error = error_from_code(required(header, "code", str), required(header, "message", str))
    if isinstance(error, NotReadyError):
        error.progress = optional(header, "progress", int)
        error.share = amount(header, "share") if "share" in header else 0.0
    return error
