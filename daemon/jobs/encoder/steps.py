"""From the normalizer and the pre-tokenizer of a tokenizer.json to the file's steps."""

from collections.abc import Callable, Iterator
from typing import Any

from shardfeed.daemon.jobs.bpe.spelling import components
from shardfeed.daemon.jobs.encoder import character_sets, regex_syntax
from shardfeed.daemon.jobs.encoder.dfa import compile_pattern
from shardfeed.daemon.jobs.encoder.layout import (
    CannotHoldError,
    Prepend,
    Replace,
    Split,
    Step,
    When,
)
from shardfeed.daemon.jobs.encoder.regex_syntax import Char, Node, literal, one_or_more
from shardfeed.daemon.jobs.encoder.unicode_forms import normalize_step

Part = dict[str, Any]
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


def normalizer_steps(description: Part) -> list[Step]:
    steps: list[Step] = []
    for part in components(description["normalizer"]):
        steps += _named("normalizer", part, _normalizer(part))
    return steps


def pre_tokenizer_steps(description: Part) -> list[Step]:
    steps: list[Step] = []
    earlier = [part["type"] for part in components(description["normalizer"])]
    for part in components(description["pre_tokenizer"]):
        steps += _named("pre-tokenizer", part, _pre_tokenizer(part, earlier))
        earlier.append(part["type"])
    return steps


def is_byte_level(description: Part) -> bool:
    return any(part["type"] == "ByteLevel" for part in components(description["pre_tokenizer"]))


def _named(role: str, part: Part, steps: Iterator[Step]) -> list[Step]:
    try:
        return list(steps)
    except CannotHoldError as why:
        detail = f", as {why}" if why.args else ""
        raise CannotHoldError(f"its {role} {part['type']}{detail}") from None


def _normalizer(part: Part) -> Iterator[Step]:
    match part["type"]:
        case "NFC" | "NFKC" as name:
            yield normalize_step(name)
        case "Prepend":
            yield Prepend(When.ALWAYS, part["prepend"].encode())
        case "Replace":
            yield Replace(compile_pattern(_tree(part), False), part["content"].encode())
        case _:
            raise CannotHoldError


def _pre_tokenizer(part: Part, earlier: list[str]) -> Iterator[Step]:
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
            digit = Char(character_sets.digits())
            tree = digit if part["individual_digits"] else one_or_more(digit)
            yield _split(tree, "Isolated", reads_bytes)
        case "Punctuation":
            yield _split(Char(character_sets.punctuation()), part["behavior"], reads_bytes)
        case _:
            raise CannotHoldError


def _metaspace(part: Part, earlier: list[str]) -> Iterator[Step]:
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


def _tree(part: Part) -> Node:
    ((kind, source),) = part["pattern"].items()
    parse: Callable[[str], Node] = literal if kind == "String" else regex_syntax.parse
    return parse(source)


def _split(tree: Node, behavior: str, reads_bytes: bool, invert: bool = False) -> Split:
    """With `invert`, the delimiters are what lies between the matches."""
    joins = sum(
        1 << 2 * (before ^ invert) + (after ^ invert) for before, after in _JOINED[behavior]
    )
    keeps = 1 << invert if behavior == "Removed" else 0b11
    return Split(compile_pattern(tree, reads_bytes), keeps, joins)
