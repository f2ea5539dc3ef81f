"""How calibration sets are stored. Each file ends in a JSON trailer, and its length as uint64.

A set of three files is compiled into one. In order, all little-endian, it has:

    float32 (2 * rows, width)   the query embeddings, then the document embeddings
    int32   (tokens,)           the texts without prefix and eos, between margins of zeros
    int64   (rows + 1,)         where each text starts in the tokens
    int64   (samples,)          the rows that were not left out

That layout is frozen, and so its `Trailer` has no version: the bytes give the snapshot its name, and stored
states and pins hold that name.

A set in parts is a file with only a `Manifest` as its trailer, and a file for each part, which has:

    float32 (rows, 1 or 2, width)   each row's one embedding, or its query's and its document's
    int32   (tokens,)               the whole rows, and a zero if the next array needs it for alignment
    int64   (rows + 1,)             where each row starts in the tokens
    int64   (samples,)              the rows that were not left out
"""

import json
import os
import struct
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from shardfeed.protocol.errors import RejectedInputError
from shardfeed.protocol.objects import DamagedObjectError

PART_KIND = "part"
PARTS_FORMAT = 1
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Trailer:
    name: str
    rows: int
    samples: int
    width: int
    tokens: int
    query_prefix: list[int] | None
    doc_prefix: list[int] | None
    eos: int | None
    """Only a `Manifest` can have None for a prefix or `eos`. Rows then begin or end as they are stored."""
    pad: int

    def pack(self) -> bytes:
        return pack_trailer(asdict(self))


class PartEntry(NamedTuple):
    version: str
    rows: int
    samples: int
    tokens: int
    opening: int
    """How many tokens at the start of each row a prefix replaces."""


@dataclass(frozen=True)
class Manifest(Trailer):
    parts: list[PartEntry]
    has_queries: bool
    longest: int
    """The number of tokens in the longest row."""
    tokenizer: str | None
    """A digest of the root's tokenizer, if it has one."""
    format: int = PARTS_FORMAT


def pack_trailer(fields: dict[str, Any]) -> bytes:
    text = json.dumps(fields, sort_keys=True).encode()
    return text + _LENGTH.pack(len(text))


def read_trailer(descriptor: int) -> Trailer:
    """Return the trailer of a set's own file."""
    end = os.fstat(descriptor).st_size - _LENGTH.size
    try:
        (length,) = _LENGTH.unpack(os.pread(descriptor, _LENGTH.size, max(0, end)))
        fields = json.loads(os.pread(descriptor, min(length, end), max(0, end - length)))
    except (struct.error, ValueError):
        raise DamagedObjectError from None
    if "format" not in fields:
        return Trailer(**fields)
    if fields["format"] > PARTS_FORMAT:
        raise RejectedInputError("A later release of shardfeed stored this set. Upgrade shardfeed.")
    return Manifest(**fields | {"parts": list(map(PartEntry._make, fields["parts"]))})


def parts_of(path: str) -> list[str]:
    """Return the versions of the parts that a set's file refers to."""
    try:
        with open(path, "rb") as file:
            trailer = read_trailer(file.fileno())
    except FileNotFoundError:
        raise DamagedObjectError from None
    return [part.version for part in trailer.parts] if isinstance(trailer, Manifest) else []


def has_queries(trailer: Trailer) -> bool:
    return not isinstance(trailer, Manifest) or trailer.has_queries
