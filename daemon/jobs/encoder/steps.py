"""The added tokens, normalizer and pre-tokenizer of a tokenizer.json, compiled into the file's steps."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardfeed.daemon.jobs.encoder import regex_syntax, unicode_data
from shardfeed.daemon.jobs.encoder.dfa import compile_pattern
from shardfeed.daemon.jobs.encoder.layout import (
    MAX_STEPS,
    SPACE,
    WORD,
    Added,
    AddedFlag,
    CannotHoldError,
    Classes,
    EncoderStep,
    Normalize,
    Prepend,
    Replace,
    Split,
    When,
    pack_byte_pairs,
)
from shardfeed.daemon.jobs.encoder.regex_syntax import Char, Node, literal, one_or_more
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline, flat_steps

JsonStep = dict[str, Any]
"""A step as tokenizer.json describes it."""

_BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_JOINED: dict[str, list[tuple[int, int]]] = {
    "Isolated": [],
    "Removed": [],
    "Contiguous": [(0, 0), (1, 1)],
    "MergedWithPrevious": [(0, 1)],
    "MergedWithNext": [(1, 0)],
}
"""For each behaviour, the neighbours that stay in one piece. 1 is a delimiter, and 0 other text."""


def compile_steps(pipeline: Pipeline) -> tuple[EncoderStep, ...]:
    """Return the file's steps in the library's order, or raise CannotHoldError."""
    description, splits_special = pipeline.description, pipeline.splits_special
    raw = [token for token in description["added_tokens"] if not token["normalized"]]
    normalized = [token for token in description["added_tokens"] if token["normalized"]]
    normalizing = _normalizer_steps(description)
    pre_tokenizing = _pre_tokenizer_steps(description)
    if any(isinstance(s, Prepend) and s.when == When.IF_LACKING_AT_START for s in pre_tokenizing):
        _require_whole_characters(normalized, normalizing, pipeline.tokenizer.normalizer)
    all_steps = (
        *_added_steps(raw, None, splits_special),
        *normalizing,
        *_added_steps(normalized, pipeline.tokenizer.normalizer, splits_special),
        *pre_tokenizing,
    )
    if len(all_steps) > MAX_STEPS:
        raise CannotHoldError(f"its {len(all_steps)} steps, since the limit is {MAX_STEPS}")
    return all_steps


def _require_whole_characters(
    tokens: list[dict[str, Any]], normalizing: list[EncoderStep], normalizer: Any
) -> None:
    """Refuse an added token that is the start of what a character is normalised to.

    After such a token, the library would take the rest of a text's first character for the text's start.
    """
    if normalizer is None:
        return
    forms = [step for step in normalizing if isinstance(step, Normalize)]
    characters = {chr(triple >> 42) for step in forms for triple in step.parts.tolist()}
    normal = map(normalizer.normalize_str, characters)
    starts = {text[:stop] for text in normal for stop in range(1, len(text))}
    for token in tokens:
        if normalizer.normalize_str(token["content"]) in starts:
            raise CannotHoldError(
                f"its added token {token['content']!r:.80}, which is the start of a character that "
                'NFC takes apart, with a Metaspace whose prepend_scheme is "first"'
            )


def _normalizer_steps(description: dict[str, Any]) -> list[EncoderStep]:
    steps: list[EncoderStep] = []
    for part in flat_steps(description["normalizer"]):
        steps += _collect_steps("normalizer", part, _normalizer(part))
    return steps


def _pre_tokenizer_steps(description: dict[str, Any]) -> list[EncoderStep]:
    steps: list[EncoderStep] = []
    earlier = [part["type"] for part in flat_steps(description["normalizer"])]
    for part in flat_steps(description["pre_tokenizer"]):
        steps += _collect_steps("pre-tokenizer", part, _pre_tokenizer(part, earlier))
        earlier.append(part["type"])
    return steps


def is_byte_level(description: dict[str, Any]) -> bool:
    return any(part["type"] == "ByteLevel" for part in flat_steps(description["pre_tokenizer"]))


def _collect_steps(role: str, part: JsonStep, steps: Iterator[EncoderStep]) -> list[EncoderStep]:
    """Return the file's steps for one of tokenizer.json's. If that is refused, name it in the error."""
    try:
        return list(steps)
    except CannotHoldError as why:
        detail = f", as {why}" if why.args else ""
        raise CannotHoldError(f"its {role} {part['type']}{detail}") from None


def _normalizer(part: JsonStep) -> Iterator[EncoderStep]:
    match part["type"]:
        case "NFC" | "NFKC" as name:
            yield unicode_data.normalize_step(name)
        case "Prepend":
            yield Prepend(When.ALWAYS, part["prepend"].encode())
        case "Replace":
            yield Replace(compile_pattern(_tree(part), False), part["content"].encode())
        case _:
            raise CannotHoldError


def _pre_tokenizer(part: JsonStep, earlier: list[str]) -> Iterator[EncoderStep]:
    """Yield the file's steps for a pre-tokenizer. `earlier` has the types of the steps before it."""
    reads_bytes = "ByteLevel" in earlier
    match part["type"]:
        case "ByteLevel" | "Metaspace" if reads_bytes:
            raise CannotHoldError("it comes after ByteLevel")
        case "ByteLevel":
            if part["add_prefix_space"]:
                yield Prepend(When.IF_LACKING, b" ")
            if part["use_regex"]:
                yield _split(regex_syntax.parse(_BYTE_LEVEL_PATTERN), "Isolated", False)
        case "Metaspace":
            yield from _metaspace(part, earlier)
        case "Split":
            yield _split(_tree(part), part["behavior"], reads_bytes, part["invert"])
        case "Digits":
            digit = Char(unicode_data.digits())
            tree = digit if part["individual_digits"] else one_or_more(digit)
            yield _split(tree, "Isolated", reads_bytes)
        case "Punctuation":
            yield _split(Char(unicode_data.punctuation()), part["behavior"], reads_bytes)
        case _:
            raise CannotHoldError


def _metaspace(part: JsonStep, earlier: list[str]) -> Iterator[EncoderStep]:
    mark = part["replacement"]
    yield Replace(compile_pattern(literal(" "), False), mark.encode())
    if part["prepend_scheme"] == "always":
        yield Prepend(When.IF_LACKING, mark.encode())
    elif part["prepend_scheme"] == "first":
        # "First" is by offsets in the original text, which other steps can give to several pieces.
        if others := [name for name in earlier if name != "NFC"]:
            raise CannotHoldError(f'its prepend_scheme is "first" and it comes after {others[0]}')
        yield Prepend(When.IF_LACKING_AT_START, mark.encode())
    if part["split"]:
        yield _split(literal(mark), "MergedWithNext", False)


def _tree(part: JsonStep) -> Node:
    """Parse the `pattern` of a `Split` or a `Replace`."""
    ((kind, source),) = part["pattern"].items()
    parse: Callable[[str], Node] = literal if kind == "String" else regex_syntax.parse
    return parse(source)


def _split(tree: Node, behavior: str, reads_bytes: bool, invert: bool = False) -> Split:
    """Return the step that splits at the tree's matches, or with `invert` at the text between them."""
    joins = sum(
        1 << 2 * (before ^ invert) + (after ^ invert) for before, after in _JOINED[behavior]
    )
    keeps = 1 << invert if behavior == "Removed" else 0b11
    return Split(compile_pattern(tree, reads_bytes), keeps, joins)


# Added tokens


_FLAGS = {
    "special": AddedFlag.SPECIAL,
    "single_word": AddedFlag.SINGLE_WORD,
    "lstrip": AddedFlag.STRIPS_LEFT,
    "rstrip": AddedFlag.STRIPS_RIGHT,
}
_MOST_NODES = 1 << 24


def _added_steps(
    tokens: list[dict[str, Any]], normalizer: Any, splits_special: bool
) -> list[Added]:
    """Return the step that finds these tokens, if there are any, as `normalizer` spells them."""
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
    """Yield the trie's nodes breadth first, so that a node's children end where the next node's begin."""
    nodes = [(0, 0, sorted(entries))]
    for depth, byte, texts in nodes:  # the list grows during the loop
        ends_here = len(texts[0]) == depth
        yield (entries[texts[0]] if ends_here else 0) << 32 | len(nodes) << 8 | byte
        children: dict[int, list[bytes]] = {}
        for text in texts[ends_here:]:
            children.setdefault(text[depth], []).append(text)
        nodes += [(depth + 1, byte, below) for byte, below in children.items()]
    yield len(nodes) << 8


def _classes(tokens: list[dict[str, Any]]) -> Classes:
    """Return the classes of spaces and word characters. Finding one is slow, so an unused one is empty."""
    classes = np.zeros(unicode_data.CODE_POINTS, np.uint8)
    if any(token["lstrip"] or token["rstrip"] for token in tokens):
        classes[unicode_data.stripped_by_added_tokens()] |= SPACE
    if any(token["single_word"] for token in tokens):
        classes[unicode_data.word_characters_of_added_tokens()] |= WORD
    return Classes.of(classes)
