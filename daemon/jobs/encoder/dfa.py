"""The compiler of a regular expression's tree into a DFA that matches as a backtracking engine does.

A **thread** is what is left to match: a tuple of nodes. A state is the live threads, in the order
in which backtracking would try them. When one has nothing left, a match ends, and those after it
are dropped: so the first alternative wins, and not the longest.

Threads are followed only once the next character is known, which settles every lookahead. A move
therefore reports the match that ended before its character.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.bpe.spelling import BYTE_CHARACTERS
from shardfeed.daemon.jobs.encoder.layout import MATCHED, CannotHoldError, Classes, Pattern
from shardfeed.daemon.jobs.encoder.regex_syntax import (
    Alternation,
    Char,
    Concatenation,
    Lookahead,
    Loop,
    Node,
)
from shardfeed.daemon.jobs.encoder.unicode_data import CODE_POINTS

Thread = tuple[Node, ...]
State = tuple[Thread, ...]
_MOST_MOVES = 1 << 15
_MOST_THREADS = 1 << 20
_TOO_LARGE = "its pattern is too large"


def compile_pattern(tree: Node, reads_bytes: bool) -> Pattern:
    """Compile the tree. Set `reads_bytes` after `ByteLevel`, where each byte is a character."""
    leaves = list(_leaves([tree]))
    alphabet = np.array([*map(ord, BYTE_CHARACTERS)]) if reads_bytes else _range_starts(leaves)
    classes = _classes(leaves, alphabet)
    _, first_of_each = np.unique(classes, return_index=True)
    columns: list[int | None] = [*alphabet[first_of_each].tolist(), None]

    states: list[State] = [(), ((tree,),)]
    rows = {state: row for row, state in enumerate(states)}
    moves, threads = [], 0
    for state in states:  # the list grows during the loop
        for code in columns:
            following, has_matched, tried = _move(state, code)
            if following not in rows:
                rows[following] = len(states)
                states.append(following)
            moves.append(2 * len(columns) * rows[following] | MATCHED * has_matched)
            threads += tried
            if len(states) * len(columns) > _MOST_MOVES or threads > _MOST_THREADS:
                raise CannotHoldError(_TOO_LARGE)
    if not reads_bytes:
        classes = classes.repeat(np.diff(alphabet, append=CODE_POINTS))
    return Pattern(reads_bytes, len(columns), Classes.of(classes), np.array(moves, np.uint16))


def _range_starts(leaves: list[Char | Lookahead]) -> NDArray[np.int_]:
    """Cut the code points into ranges that no leaf divides, and return the first of each.

    There are a few thousand ranges at most in a real pattern, against a million code points.
    """
    is_start = np.zeros(CODE_POINTS, bool)
    is_start[0] = True
    for leaf in leaves:
        is_start[1:] |= leaf.members[1:] != leaf.members[:-1]
    return np.flatnonzero(is_start)


def _classes(leaves: list[Char | Lookahead], alphabet: NDArray[np.int_]) -> NDArray[np.int_]:
    """Return the class of each character in `alphabet`. Two share one if no leaf tells them apart."""
    classes = np.zeros(len(alphabet), int)
    for leaf in leaves:
        halves = 2 * classes + leaf.members[alphabet]
        classes = (np.cumsum(np.bincount(halves) > 0) - 1)[halves]
    if classes.max() > 255:
        raise CannotHoldError(_TOO_LARGE)
    return classes


def _leaves(pending: list[Node]) -> Iterator[Char | Lookahead]:
    seen = set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        match node:
            case Concatenation(children) | Alternation(children):
                pending += children
            case Loop(body):
                pending.append(body)
            case _:
                yield node


def _move(state: State, code: int | None) -> tuple[State, bool, int]:
    """Return the next state, whether a match ends before `code`, and how many threads were tried.

    A `code` of None is the end of the piece.
    """
    following: dict[Thread, None] = {}
    pending, seen = list(reversed(state)), set()
    while pending:
        if (thread := pending.pop()) in seen:
            continue
        seen.add(thread)
        if not thread:
            return tuple(following), True, len(seen)
        node, rest = thread[0], thread[1:]
        if not isinstance(node, Char):
            pending += [start + rest for start in reversed(_ways_into(node, code))]
        elif code is not None and node.members[code]:
            following[rest] = None
    return tuple(following), False, len(seen)


def _ways_into(
    node: Lookahead | Concatenation | Alternation | Loop, code: int | None
) -> Sequence[Thread]:
    """Return the threads that can stand for this node, in the order in which backtracking tries them."""
    match node:
        case Lookahead(members, holds_at_end):
            return [()] if (holds_at_end if code is None else members[code]) else []
        case Concatenation(items):
            return [items]
        case Alternation(options):
            return [(option,) for option in options]
        case Loop(body, is_greedy):
            return [(body, node), ()] if is_greedy else [(), (body, node)]
