"""The decoder of a tokenizer.json, compiled into the bytes that each token decodes to."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardfeed.daemon.jobs.bpe.spelling import byte_level_bytes
from shardfeed.daemon.jobs.encoder.layout import CannotHoldError
from shardfeed.daemon.jobs.tokenizer.pipeline import flat_steps

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2}|\+[0-9A-Fa-f])>")  # what Rust parses as a byte


@dataclass(frozen=True)
class CompiledDecoder:
    tokens: list[bytes]
    first_tokens: list[bytes]
    """What each token decodes to when it begins a text."""
    strip: int
    """How many spaces at most to take off the start of a decoded text."""


def compile_decoder(decoder: dict[str, Any] | None, tokens: list[str]) -> CompiledDecoder:
    """Apply the decoder to each token in advance, or raise CannotHoldError if that cannot be done."""
    if decoder is None:  # the library then puts a space between the tokens
        spaced = [f" {token}".encode() for token in tokens]
        return CompiledDecoder(spaced, spaced, strip=1)
    parts = flat_steps(decoder)
    later = first = tokens
    # The steps must come in this order: those that change each token by itself, then one that makes
    # bytes, and then those that work on the whole text.
    while parts and _works_on_tokens(part := parts[0]):
        later, first = _apply_step(part, later, False), _apply_step(part, first, True)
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
    return CompiledDecoder(
        [*map(to_bytes, later)], [*map(to_bytes, first)], min(strip, (1 << 32) - 1)
    )


def _works_on_tokens(part: dict[str, Any]) -> bool:
    return part["type"] in ("Metaspace", "Replace")


def _apply_step(part: dict[str, Any], tokens: list[str], are_first: bool) -> list[str]:
    """Return the tokens after a `Metaspace` or `Replace` step. `are_first` says that each begins a text."""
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
