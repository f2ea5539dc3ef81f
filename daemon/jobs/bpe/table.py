"""The BPE table's layout, little-endian:

"BPE\\0" or "BPEW"; uint32 tokens, merges, longest entry
for each token, by id:   uint16 length, then that many bytes
for each merge, by rank: left, right and merged id; uint16 each, or uint32 under "BPEW"
"""

import struct
from typing import NamedTuple

import numpy as np

NARROW, WIDE = b"BPE\0", b"BPEW"
MAX_ENTRY_BYTES = 0xFFFF
_HEADER = struct.Struct("<4sIII")
_ID_DTYPES = {NARROW: "<u2", WIDE: "<u4"}


class BpeTable(NamedTuple):
    entries: list[bytes]
    merges: list[tuple[int, int, int]]

    def pack(self) -> bytes:
        magic = NARROW if len(self.entries) <= 1 << 16 else WIDE
        longest = max(map(len, self.entries))
        header = _HEADER.pack(magic, len(self.entries), len(self.merges), longest)
        vocabulary = b"".join(len(entry).to_bytes(2, "little") + entry for entry in self.entries)
        return header + vocabulary + np.array(self.merges, _ID_DTYPES[magic]).tobytes()

    @classmethod
    def unpack(cls, data: bytes) -> "BpeTable":
        """Raises ValueError unless `data` is exactly one table."""
        if len(data) < _HEADER.size or data[:4] not in _ID_DTYPES:
            raise ValueError("its header is cut short")
        magic, tokens, merges, _ = _HEADER.unpack_from(data)
        entries, at = [], _HEADER.size
        for token in range(tokens):
            start = at + 2
            at = start + int.from_bytes(data[at:start], "little")
            if at > len(data):
                raise ValueError(f"it is cut short at token {token:,} of {tokens:,}")
            entries.append(data[start:at])
        if len(data) - at != (expected := 3 * merges * np.dtype(_ID_DTYPES[magic]).itemsize):
            raise ValueError(f"its merges take {len(data) - at:,} bytes, not {expected:,}")
        ids = np.frombuffer(data[at:], _ID_DTYPES[magic]).reshape(-1, 3)
        if merges and ids.max() >= tokens:
            raise ValueError(f"a merge names token {ids.max():,}, and there are {tokens:,}")
        return cls(entries, [(left, right, merged) for left, right, merged in ids.tolist()])
