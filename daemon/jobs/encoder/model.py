"""The BPE model of a tokenizer.json, compiled into the file's tables of words and merges."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardfeed.daemon.jobs.bpe.spelling import BYTE_CHARACTERS, byte_level_bytes
from shardfeed.daemon.jobs.encoder.hash_tables import hash_of_word, hash_table, mix
from shardfeed.daemon.jobs.encoder.layout import (
    BITS,
    LENGTH_SHIFT,
    LONGEST_WORD,
    NO_ID,
    NO_MERGE,
    WHOLE_ONLY,
    CannotHoldError,
    Model,
    StringPool,
    pack_byte_pairs,
    triple,
)

_NOT_HELD = ("continuing_subword_prefix", "end_of_word_suffix", "dropout")
_MOST_MERGES = (1 << 22) - 1
_ASCII = range(0x80)
_REST_OF_UTF8 = [*range(0x80, 0xC0), *range(0xC2, 0xF5)]
_CONTINUATIONS = slice(0x80, 0xC0)


class ModelCompiler:
    def __init__(self, description: dict[str, Any], is_byte_level: bool) -> None:
        """Take the `model` of a tokenizer.json. Raises CannotHoldError if the file cannot hold it."""
        for option in _NOT_HELD:
            if description[option]:
                raise CannotHoldError(f"its model's {option}")
        if len(description["merges"]) > _MOST_MERGES:
            raise CannotHoldError(f"its merges, which pass the limit of {_MOST_MERGES:,}")
        self._description, self._is_byte_level = description, is_byte_level
        self._ids: dict[str, int] = description["vocab"]
        self._merges: list[tuple[str, str]] = [tuple(pair) for pair in description["merges"]]
        self._spell = byte_level_bytes if is_byte_level else str.encode
        self._fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]

    def compile(self, strings: StringPool) -> Model:
        ids, byte_ids = self._ids, self._byte_ids()
        unknown = self._unknown(byte_ids)
        merges = [
            (mix(ids[left] << BITS | ids[right]), triple(rank, ids[left], ids[right]))
            for rank, (left, right) in enumerate(self._merges)
        ]
        words = [
            (hash_of_word(word), len(word) << LENGTH_SHIFT | entry | strings.offset_of(word))
            for word, entry in self._words()
        ]
        return Model(
            byte_level=self._is_byte_level,
            unknown=unknown,
            fuses_unknown=self._description["fuse_unk"],
            byte_ids=np.array(byte_ids, np.uint32),
            joins=self._joins(byte_ids, unknown),
            words=hash_table(words, 0),
            merges=hash_table(merges, NO_MERGE),
            merged=np.array([ids[left + right] for left, right in self._merges], np.uint32),
        )

    def _byte_ids(self) -> list[int]:
        has_fallback = self._description["byte_fallback"]
        fallbacks = [
            self._ids.get(name, NO_ID) if has_fallback else NO_ID for name in self._fallbacks
        ]
        if not self._is_byte_level:
            return fallbacks
        for char in BYTE_CHARACTERS:
            if char not in self._ids and NO_ID not in (fallbacks[byte] for byte in char.encode()):
                raise CannotHoldError("its model's byte_fallback, after ByteLevel")
        return [self._ids.get(char, NO_ID) for char in BYTE_CHARACTERS]

    def _unknown(self, byte_ids: list[int]) -> int:
        name = self._description["unk_token"]
        if name is not None and name not in self._ids and self._bytes_that_may_be_lost(byte_ids):
            raise CannotHoldError(
                f"its model's unk_token {name!r:.80}, which is not in its vocabulary"
            )
        return self._ids.get(name, NO_ID)

    def _bytes_that_may_be_lost(self, byte_ids: list[int]) -> list[int]:
        """Return the bytes of every character that may have no id, either for itself or for its bytes."""
        lacking = {byte for byte in (*_ASCII, *_REST_OF_UTF8) if byte_ids[byte] == NO_ID}
        if self._is_byte_level:
            return sorted(lacking)
        lost = [byte for byte in _ASCII if byte in lacking and chr(byte) not in self._ids]
        return lost + (_REST_OF_UTF8 if lacking.intersection(_REST_OF_UTF8) else [])

    def _joins(self, byte_ids: list[int], unknown: int) -> bytes:
        """Return the pairs of bytes between which cutting a piece could change its ids."""
        joins = np.zeros((256, 256), bool)
        for left, right in self._merges:
            if left and right:
                joins[self._spell(left[-1])[-1], self._spell(right[0])[0]] = True
        if not self._is_byte_level:
            joins[:, _CONTINUATIONS] = True
            # What a fallback token merges with does not show in the bytes that it stands for.
            merging = {token for pair in self._merges for token in pair}
            # And an unknown that is owed is carried past every character that falls back.
            may_owe = unknown != NO_ID and bool(self._bytes_that_may_be_lost(byte_ids))
            byte_ids = [
                NO_ID if may_owe or name in merging else id_
                for name, id_ in zip(self._fallbacks, byte_ids, strict=True)
            ]
        # The neighbours of a character that vanishes can merge, and unknown ones can fuse.
        doubtful = self._bytes_that_may_be_lost(byte_ids)
        joins[doubtful, :] = joins[:, doubtful] = True
        return pack_byte_pairs(joins)

    def _words(self) -> Iterator[tuple[bytes, int]]:
        """Yield each text that encodes to a single id, with that id and its flag as a slot holds them."""
        from tokenizers import models

        merging, alphabet = models.BPE(self._ids, self._merges), set(BYTE_CHARACTERS)
        for token, id_ in self._ids.items():
            if not token or (self._is_byte_level and not alphabet.issuperset(token)):
                continue
            word = self._spell(token)
            # A character that is not a token itself would be left out by `merging`.
            has_its_characters = all(char in self._ids for char in token)
            if has_its_characters and [one.id for one in merging.tokenize(token)] == [id_]:
                if len(word) <= LONGEST_WORD:
                    yield word, id_ << 32
            elif self._description["ignore_merges"]:
                if len(word) > LONGEST_WORD:
                    cause = f"with a token of more than {LONGEST_WORD:,} bytes"
                    raise CannotHoldError(f"its model's ignore_merges, {cause}")
                yield word, id_ << 32 | WHOLE_ONLY
