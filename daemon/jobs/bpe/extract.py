"""From a loaded tokenizer to a table, and the check that the table does what the tokenizer does.

Both raise ValueError with a cause that a user can read.
"""

import json
from typing import Any

from shardfeed.daemon.jobs.bpe.sample_texts import VARIED_TEXT, vocabulary_texts
from shardfeed.daemon.jobs.bpe.spelling import Spelling
from shardfeed.daemon.jobs.bpe.table import MAX_ENTRY_BYTES, BpeTable

MAX_TOKENS = 1 << 22


class Extraction:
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
        prefix = self._model.get("continuing_subword_prefix") or ""
        pairs = (
            pair.split(" ") if isinstance(pair, str) else pair for pair in self._model["merges"]
        )
        return [(left, right, left + right.removeprefix(prefix)) for left, right in pairs]

    def _read_back(self, id_: int, entry: bytes) -> str:
        if id_ in self.added:
            return entry.decode()
        return self._spelling.token(entry, self._spelling.is_byte_token(self.tokens[id_]))

    def _texts(self) -> list[str]:
        vocabulary = vocabulary_texts(self._backend, sorted(self._vocabulary.values()))
        return [*VARIED_TEXT, " x".join(self.added.values()), *vocabulary]
