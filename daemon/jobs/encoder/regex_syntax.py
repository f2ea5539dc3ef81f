"""The parser that turns a regular expression of tokenizers, in Oniguruma's syntax, into a tree.

Only the structure is parsed. What a class or an escape matches is asked of the library. Whatever
is not known to mean the same in a DFA is refused.
"""

import re
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NoReturn

from shardfeed.daemon.jobs.encoder.layout import CannotHoldError
from shardfeed.daemon.jobs.encoder.unicode_data import CharacterSet, matching, set_of


@dataclass(frozen=True, eq=False)
class Char:
    members: CharacterSet


@dataclass(frozen=True, eq=False)
class Lookahead:
    """A test that takes no text, and holds if the next character is a member."""

    members: CharacterSet
    holds_at_end: bool


@dataclass(frozen=True, eq=False)
class Concatenation:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Alternation:
    options: tuple["Node", ...]
    """The alternatives. The first that leads to a match wins."""


@dataclass(frozen=True, eq=False)
class Loop:
    """A node that is matched any number of times."""

    body: "Node"
    is_greedy: bool


Node = Char | Lookahead | Concatenation | Alternation | Loop
_NOTHING = Concatenation(())
_MOST_REPEATS, _MOST_DEPTH, _MOST_ATOMS = 100, 20, 256
_ESCAPE = re.compile(
    r"\\(?:[pP]\{[^}]+\}|x\{[0-9A-Fa-f]+\}|x[0-7][0-9A-Fa-f]|u[0-9A-Fa-f]{4}|[sSdDwWhHtnrfvae])"
)
_REPEAT = re.compile(r"([?*+])([?+]?)|\{([0-9]+)(,([0-9]*))?\}")
_BOUNDS: dict[str, tuple[int, int | None]] = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_CASELESS = re.compile(r"\(\?i:((?:[A-Za-z0-9'\u2019 |]|\[[A-Za-z]+\])+)\)")
_ALSO_ONE_CHARACTER = "ss", "st", "ff", "fi", "fl"
"""The pairs of letters that also match a sharp s or a ligature, if case is ignored."""


def literal(text: str) -> Node:
    if not 0 < len(text) <= _MOST_ATOMS:
        raise CannotHoldError(f"its text is empty, or longer than {_MOST_ATOMS} characters")
    return Concatenation(tuple(Char(set_of(char)) for char in text))


def one_or_more(node: Node) -> Node:
    return Concatenation((node, Loop(node, is_greedy=True)))


def parse(source: str) -> Node:
    """Return the pattern's tree, or raise CannotHoldError."""
    parser = _RegexParser(source)
    node = parser.alternation(0)
    if parser.at < len(source):
        parser.refuse()
    if _can_be_empty(node):
        raise CannotHoldError("its pattern can match an empty text")
    return node


def _can_be_empty(node: Node) -> bool:
    match node:
        case Concatenation(items):
            return all(map(_can_be_empty, items))
        case Alternation(options):
            return any(map(_can_be_empty, options))
    return not isinstance(node, Char)


def _repeated(node: Node, fewest: int, most: int | None, is_greedy: bool) -> Node:
    """Return the tree of `node{fewest,most}`. A `most` of None sets no limit."""
    rest: Node = Loop(node, is_greedy) if most is None else _NOTHING
    for _ in range((most or fewest) - fewest):
        more = Concatenation((node, rest))
        rest = Alternation((more, _NOTHING) if is_greedy else (_NOTHING, more))
    return Concatenation((*[node] * fewest, rest))


def _possessive(char: Char, sign: str) -> Node:
    """Return the tree of a possessive repeat, which never gives back a character that it could take."""
    stop = Lookahead(~char.members, holds_at_end=True)
    if sign == "?":
        return Alternation((char, stop))
    return Concatenation((_repeated(char, *_BOUNDS[sign], is_greedy=True), stop))


def _in_any_case(atom: str) -> Char:
    return Char(matching(f"(?i:{atom})"))


class _RegexParser:
    def __init__(self, source: str) -> None:
        self._source, self.at = source, 0
        self._atoms = 0

    def refuse(self, at: int | None = None) -> NoReturn:
        at = self.at if at is None else at
        raise CannotHoldError(
            f"its pattern has `{self._source[at : at + 8]}` at character {at + 1}"
        )

    def alternation(self, depth: int) -> Node:
        options = [self._concatenation(depth)]
        while self._take("|"):
            options.append(self._concatenation(depth))
        return options[0] if len(options) == 1 else Alternation(tuple(options))

    def _concatenation(self, depth: int) -> Node:
        items = []
        while self._source[self.at : self.at + 1] not in ("", "|", ")"):
            items.append(self._with_repeat(self._atom(depth)))
        return items[0] if len(items) == 1 else Concatenation(tuple(items))

    def _with_repeat(self, node: Node) -> Node:
        if not (repeat := _REPEAT.match(self._source, self.at)):
            return node
        sign, manner, fewest, comma, most = repeat.groups()
        low, high = _BOUNDS[sign] if sign else (int(fewest), int(most) if most else None)
        if not (sign or comma):
            high = low
        if _can_be_empty(node) or not low <= (low if high is None else high) <= _MOST_REPEATS:
            self.refuse()
        if manner != "+":
            node = _repeated(node, low, high, is_greedy=not manner)
        elif isinstance(node, Char):
            node = _possessive(node, sign)
        else:
            self.refuse()
        self.at = repeat.end()
        return node

    def _atom(self, depth: int) -> Node:
        self._count_atoms(1)
        if self._source.startswith("(", self.at):
            return self._group(depth + 1)
        if self._take("$"):
            return Lookahead(set_of("\n"), holds_at_end=True)
        if self._take(r"\z"):
            return Lookahead(set_of(""), holds_at_end=True)
        return self._char()

    def _char(self) -> Char:
        start = self.at
        first, second = self._source[start], self._source[start + 1 : start + 2]
        if first == "[":
            self._skip_class()
        elif escape := _ESCAPE.match(self._source, start):
            self.at = escape.end()
        elif first == "\\" and second and not second.isalnum():
            self.at += 2
            return Char(set_of(second))
        elif first in "\\^?*+{":
            self.refuse()
        else:
            self.at += 1
            if first != ".":
                return Char(set_of(first))
        return Char(matching(self._source[start : self.at]))

    def _skip_class(self) -> None:
        """Move past a class in brackets. Classes nest. One that opens with a literal `]` is refused."""
        start, depth = self.at, 0
        for token in re.finditer(r"\\[cCM]|\\.|\[\^?\]|.", self._source[start:], re.DOTALL):
            if token[0] in ("[]", "[^]", r"\c", r"\C", r"\M"):
                break
            depth += {"[": 1, "]": -1}.get(token[0], 0)
            if depth == 0:
                self.at += token.end()
                return
        self.refuse()

    def _group(self, depth: int) -> Node:
        start = self.at
        if caseless := _CASELESS.match(self._source, start):
            return self._caseless(caseless)
        opening = next(one for one in ("(?:", "(?=", "(?!", "(?", "(") if self._take(one))
        if opening == "(?" or depth > _MOST_DEPTH:
            self.refuse(start)
        node = self.alternation(depth)
        if not self._take(")"):
            self.refuse(start)
        if opening in ("(", "(?:"):
            return node
        if not isinstance(node, Char):
            self.refuse(start)
        is_negative = opening == "(?!"
        return Lookahead(node.members ^ is_negative, holds_at_end=is_negative)

    def _caseless(self, group: re.Match[str]) -> Node:
        """Parse `(?i:...)` around alternatives that are ASCII words."""
        words = [re.findall(r"\[\w+\]|.", word.lower()) for word in group[1].split("|")]
        neighbours = [pair for word in words for pair in pairwise(word)]
        if any(a + b in _ALSO_ONE_CHARACTER for pair in neighbours for a, b in product(*pair)):
            self.refuse()
        self._count_atoms(sum(map(len, words)))
        self.at = group.end()
        return Alternation(tuple(Concatenation(tuple(map(_in_any_case, word))) for word in words))

    def _count_atoms(self, more: int) -> None:
        """Count atoms against the limit, which exists because each holds a set of a megabyte."""
        self._atoms += more
        if self._atoms > _MOST_ATOMS:
            raise CannotHoldError(f"its pattern has more than {_MOST_ATOMS} parts")

    def _take(self, text: str) -> bool:
        is_next = self._source.startswith(text, self.at)
        self.at += len(text) * is_next
        return is_next
