"""The BPE table: its layout, and how it is built from a tokenizer and checked against it.

The layout is little-endian:

"BPE\\0" or "BPEW"; uint32 tokens, merges, longest entry
for each token, by id:   uint16 length, then that many bytes
for each merge, by rank: left, right and merged id; uint16 each, or uint32 under "BPEW"
"""

import json
import struct
from typing import Any, NamedTuple

import numpy as np

from shardfeed.daemon.jobs.bpe.spelling import Spelling
from shardfeed.daemon.jobs.tokenizer.sample_texts import VARIED_TEXT, vocabulary_texts

NARROW, WIDE = b"BPE\0", b"BPEW"
MAX_ENTRY_BYTES = 0xFFFF
MAX_TOKENS = 1 << 22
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
        """Parse a table. Raises ValueError unless `data` is exactly one."""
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


class TableBuilder:
    """Builds the table of a loaded tokenizer, and checks that the table does what the tokenizer does.

    `table` and `verify` raise ValueError with a cause that a user can read.
    """

    def __init__(self, backend: Any, entries: str) -> None:
        self._backend = backend
        self._description = description = json.loads(backend.to_str())
        self._model = description["model"]
        self._spelling = Spelling(description, entries)
        self._vocabulary: dict[str, int] = self._model["vocab"]
        self.added: dict[int, str] = {t["id"]: t["content"] for t in description["added_tokens"]}
        self.tokens = {id_: token for token, id_ in self._vocabulary.items()} | self.added

    def table(self) -> BpeTable:
        size = max(self.tokens, default=-1) + 1
        if not 0 < size <= MAX_TOKENS:
            raise ValueError(f"it has {size:,} token ids, and the limit is 1 to {MAX_TOKENS:,}")
        entries = [b""] * size
        for id_, token in self.tokens.items():
            entries[id_] = token.encode() if id_ in self.added else self._spelling.entry(token)
            if len(entries[id_]) > MAX_ENTRY_BYTES:
                raise ValueError(f"token {id_} passes the limit of {MAX_ENTRY_BYTES:,} bytes")
        ids = self._vocabulary
        return BpeTable(entries, [(ids[a], ids[b], ids[merged]) for a, b, merged in self._merges()])

    def verify(self, data: bytes) -> None:
        """Rebuild the model from the file's bytes, and run it in the tokenizer's own pipeline."""
        from tokenizers import Tokenizer

        table = BpeTable.unpack(data)
        tokens = {
            id_: self._read_back(id_, table.entries[id_]) for id_ in self._vocabulary.values()
        }
        if [tuple(tokens[id_] for id_ in merge) for merge in table.merges] != self._merges():
            raise ValueError("the table does not read back with the tokenizer's merges")
        model = {
            **self._model,
            "dropout": None,
            "vocab": {token: id_ for id_, token in tokens.items()},
            "merges": [[tokens[left], tokens[right]] for left, right, _ in table.merges],
        }
        added = [
            {**token, "content": table.entries[token["id"]].decode()}
            for token in self._description["added_tokens"]
        ]
        whole = {**self._description, "truncation": None, "padding": None}
        original = Tokenizer.from_str(
            json.dumps({**whole, "model": {**self._model, "dropout": None}})
        )
        rebuilt = Tokenizer.from_str(json.dumps({**whole, "model": model, "added_tokens": added}))
        for text in self._texts():
            if rebuilt.encode(text).ids != original.encode(text).ids:
                raise ValueError(f"a model rebuilt from the table splits {text[:40]!r} differently")

    def _merges(self) -> list[tuple[str, str, str]]:
        """Return the left, right and merged token of each merge, by rank."""
        prefix = self._model.get("continuing_subword_prefix") or ""
        pairs = (
            pair.split(" ") if isinstance(pair, str) else pair for pair in self._model["merges"]
        )
        return [(left, right, left + right.removeprefix(prefix)) for left, right in pairs]

    def _read_back(self, id_: int, entry: bytes) -> str:
        """Return the token that a table's entry stands for."""
        if id_ in self.added:
            return entry.decode()
        return self._spelling.token(entry, self._spelling.is_byte_token(self.tokens[id_]))

    def _texts(self) -> list[str]:
        vocabulary = vocabulary_texts(self._backend, sorted(self._vocabulary.values()))
        return [*VARIED_TEXT, " x".join(self.added.values()), *vocabulary]
