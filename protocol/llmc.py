"""llm.c's header, which shards and val.bin may have: 256 int32, of which three are used."""

import struct

HEADER_BYTES = 1024
FIELDS = struct.Struct("<iii")
"""The header begins with a magic number, a version, and the number of tokens."""
MAGIC_AND_VERSION = {"uint16": (20240520, 1), "uint32": (20240801, 7)}


def header(dtype: str, tokens: int) -> bytes:
    return FIELDS.pack(*MAGIC_AND_VERSION[dtype], tokens).ljust(HEADER_BYTES, b"\0")
