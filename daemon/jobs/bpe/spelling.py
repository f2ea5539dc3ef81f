"""How a tokenizer spells bytes in its token strings, and so what a table's entries hold."""

import re
from typing import Any

from shardfeed.daemon.jobs.tokenizer.pipeline import flat_steps

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
# Byte-level BPE writes visible bytes as themselves, and the others from U+0100 on.
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}
_CHAR_OF = {byte: char for char, byte in _BYTE_OF.items()}
BYTE_CHARACTERS = "".join(_CHAR_OF[byte] for byte in range(256))
"""The character that byte-level BPE writes for each byte."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def byte_level_bytes(token: str) -> bytes:
    """Return the bytes that a byte-level token stands for, or its UTF-8 if a character stands for none."""
    try:
        return bytes([_BYTE_OF[char] for char in token])
    except KeyError:
        return token.encode()


class Spelling:
    """Turns the model's token strings into the table's entries and back, under a value of `bpe.entries`."""

    def __init__(self, description: dict[str, Any], entries: str) -> None:
        steps = flat_steps(description.get("normalizer")) + flat_steps(
            description.get("pre_tokenizer")
        )
        as_bytes = entries == "bytes"
        self._byte_level = as_bytes and any(step.get("type") == "ByteLevel" for step in steps)
        plain = as_bytes and not self._byte_level
        self._byte_tokens = plain and bool(description["model"].get("byte_fallback"))
        self._space = next(filter(None, map(_space_mark, steps)), None) if plain else None

    def entry(self, token: str) -> bytes:
        if self._byte_level:
            return byte_level_bytes(token)
        if self.is_byte_token(token):
            return bytes.fromhex(token[3:5])
        return (token.replace(self._space, " ") if self._space else token).encode()

    def token(self, entry: bytes, byte_token: bool) -> str:
        """Return the token that an entry was made from.

        A fallback byte and the token for the same character have equal entries, so `byte_token` says which.
        """
        if self._byte_level:
            return "".join(_CHAR_OF[byte] for byte in entry)
        if byte_token:
            return f"<0x{entry.hex().upper()}>"
        return entry.decode().replace(" ", self._space) if self._space else entry.decode()

    def is_byte_token(self, token: str) -> bool:
        """Return whether this is a fallback token, such as `<0x41>`, whose entry is that one byte."""
        return self._byte_tokens and _BYTE_TOKEN.fullmatch(token) is not None


def _space_mark(step: dict[str, Any]) -> str | None:
    """Return the text that a step writes in place of a space, if it replaces spaces."""
    if step.get("type") == "Metaspace":
        return step.get("replacement")
    if step.get("type") == "Replace" and step.get("pattern") == {"String": " "}:
        return step.get("content")
    return None
