"""From the decoder of a tokenizer.json to the bytes that each token decodes to."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardfeed.daemon.jobs.bpe.spelling import byte_level_bytes, components
from shardfeed.daemon.jobs.encoder.layout import CannotHoldError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2}|\+[0-9A-Fa-f])>")  # what Rust parses as a byte


@dataclass(frozen=True)
class Decoding:
    tokens: list[bytes]
    first_tokens: list[bytes]
    """For a token that begins a text."""
    strip: int


def decoding_of(decoder: dict[str, Any] | None, tokens: list[str]) -> Decoding:
    if decoder is None:  # the library then puts a space between the tokens
        spaced = [f" {token}".encode() for token in tokens]
        return Decoding(spaced, spaced, strip=1)
    parts = components(decoder)
    later = first = tokens
    # First those that change each token by itself, then one that makes bytes, then the whole text's.
    while parts and _works_on_tokens(part := parts[0]):
        later, first = _changed(part, later, False), _changed(part, first, True)
        del parts[0]
    to_bytes: Callable[[str], bytes] = str.encode
    is_fused = False
    if parts and parts[0]["type"] in ("ByteLevel", "ByteFallback"):
        is_fused = parts.pop(0)["type"] == "ByteLevel"
        to_bytes = byte_level_bytes if is_fused else _fallback_bytes
    while parts and parts[0]["type"] == "Fuse":
        is_fused = True
        del parts[0]
    strip = 0
    for part in parts:
        if not (
            is_fused and part["type"] == "Strip" and (part["content"], part["stop"]) == (" ", 0)
        ):
            raise CannotHoldError(f"its decoder {part['type']}")
        strip += part["start"]
    return Decoding([*map(to_bytes, later)], [*map(to_bytes, first)], min(strip, (1 << 32) - 1))


def _works_on_tokens(part: dict[str, Any]) -> bool:
    return part["type"] in ("Metaspace", "Replace")


def _changed(part: dict[str, Any], tokens: list[str], are_first: bool) -> list[str]:
    from tokenizers import Regex, decoders

    if part["type"] == "Metaspace":
        space = "" if are_first and part["prepend_scheme"] != "never" else " "
        return [token.replace(part["replacement"], space) for token in tokens]
    ((kind, source),) = part["pattern"].items()
    replace = decoders.Replace(Regex(source) if kind == "Regex" else source, part["content"])
    return [replace.decode([token]) for token in tokens]


def _fallback_bytes(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes([int(byte[1], 16)]) if byte else token.encode()
