"""From a tokenizer's added tokens to a step that finds them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardfeed.daemon.jobs.encoder import character_sets
from shardfeed.daemon.jobs.encoder.layout import (
    SPACE,
    WORD,
    Added,
    AddedFlag,
    CannotHoldError,
    Classes,
    pack_byte_pairs,
)

_FLAGS = {
    "special": AddedFlag.SPECIAL,
    "single_word": AddedFlag.SINGLE_WORD,
    "lstrip": AddedFlag.STRIPS_LEFT,
    "rstrip": AddedFlag.STRIPS_RIGHT,
}
_MOST_NODES = 1 << 24


def added_steps(tokens: list[dict[str, Any]], normalizer: Any, splits_special: bool) -> list[Added]:
    """One step, or none for no tokens. They are looked for as `normalizer` spells them, if given."""
    entries: dict[bytes, int] = {}
    for token in tokens:
        text = normalizer.normalize_str(token["content"]) if normalizer else token["content"]
        if not text or text.encode() in entries:
            cause = "is empty or equals another once it is normalised"
            raise CannotHoldError(f"its added token {token['content']!r:.80}, which {cause}")
        flags = AddedFlag.TOKEN + sum(flag for option, flag in _FLAGS.items() if token[option])
        if token["special"] and splits_special:
            flags += AddedFlag.PASSED_OVER
        entries[text.encode()] = flags | token["id"]
    if not entries:
        return []
    starts = np.zeros((256, 256), bool)
    for text in entries:
        starts[text[0], text[1] if len(text) > 1 else slice(None)] = True
    nodes = np.array(list(_trie(entries)), np.uint64)
    if len(nodes) > _MOST_NODES:
        raise CannotHoldError(f"its added tokens, which pass {_MOST_NODES:,} bytes")
    return [Added(pack_byte_pairs(starts), nodes, _classes(tokens))]


def _trie(entries: dict[bytes, int]) -> Iterator[int]:
    """Breadth first, so that each node's children end where those of the next begin."""
    nodes = [(0, 0, sorted(entries))]
    for depth, byte, texts in nodes:  # which grows
        ends_here = len(texts[0]) == depth
        yield (entries[texts[0]] if ends_here else 0) << 32 | len(nodes) << 8 | byte
        children: dict[int, list[bytes]] = {}
        for text in texts[ends_here:]:
            children.setdefault(text[depth], []).append(text)
        nodes += [(depth + 1, byte, below) for byte, below in children.items()]
    yield len(nodes) << 8


def _classes(tokens: list[dict[str, Any]]) -> Classes:
    """A set takes time to find, so one that no token needs is left empty."""
    classes = np.zeros(character_sets.CODE_POINTS, np.uint8)
    if any(token["lstrip"] or token["rstrip"] for token in tokens):
        classes[character_sets.stripped_by_added_tokens()] |= SPACE
    if any(token["single_word"] for token in tokens):
        classes[character_sets.word_characters_of_added_tokens()] |= WORD
    return Classes.of(classes)
