"""From the tree of a regular expression to a DFA that matches as a backtracking engine does.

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
from shardfeed.daemon.jobs.encoder.character_sets import CODE_POINTS
from shardfeed.daemon.jobs.encoder.layout import MATCHED, CannotHoldError, Classes, Pattern
from shardfeed.daemon.jobs.encoder.regex_syntax import Ahead, Char, Choice, Loop, Node, Series

Thread = tuple[Node, ...]
State = tuple[Thread, ...]
_MOST_MOVES = 1 << 15
_MOST_THREADS = 1 << 20
_TOO_LARGE = "its pattern is too large"


def compile_pattern(tree: Node, reads_bytes: bool) -> Pattern:
    """After `ByteLevel`, a step sees one character for each byte. `reads_bytes` says so."""
    alphabet = np.array([*map(ord, BYTE_CHARACTERS)]) if reads_bytes else np.arange(CODE_POINTS)
    classes = _classes(tree, alphabet)
    _, first_of_each = np.unique(classes, return_index=True)
    columns: list[int | None] = [*alphabet[first_of_each].tolist(), None]

    states: list[State] = [(), ((tree,),)]
    rows = {state: row for row, state in enumerate(states)}
    moves, threads = [], 0
    for state in states:  # which grows
        for code in columns:
            following, has_matched, tried = _move(state, code)
            if following not in rows:
                rows[following] = len(states)
                states.append(following)
            moves.append(2 * len(columns) * rows[following] | MATCHED * has_matched)
            threads += tried
            if len(states) * len(columns) > _MOST_MOVES or threads > _MOST_THREADS:
                raise CannotHoldError(_TOO_LARGE)
    return Pattern(reads_bytes, len(columns), Classes.of(classes), np.array(moves, np.uint16))


def _classes(tree: Node, alphabet: NDArray[np.int_]) -> NDArray[np.int_]:
    """Characters are of one class if no part of the pattern tells them apart."""
    classes = np.zeros(len(alphabet), int)
    for leaf in _leaves([tree]):
        halves = 2 * classes + leaf.members[alphabet]
        classes = (np.cumsum(np.bincount(halves) > 0) - 1)[halves]
    if classes.max() > 255:
        raise CannotHoldError(_TOO_LARGE)
    return classes


def _leaves(pending: list[Node]) -> Iterator[Char | Ahead]:
    seen = set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        match node:
            case Series(children) | Choice(children):
                pending += children
            case Loop(body):
                pending.append(body)
            case _:
                yield node


def _move(state: State, code: int | None) -> tuple[State, bool, int]:
    """The next state, whether a match ends here, and the threads tried. None is the piece's end."""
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


def _ways_into(node: Ahead | Series | Choice | Loop, code: int | None) -> Sequence[Thread]:
    """In the order in which they are tried."""
    match node:
        case Ahead(members, holds_at_end):
            return [()] if (holds_at_end if code is None else members[code]) else []
        case Series(items):
            return [items]
        case Choice(options):
            return [(option,) for option in options]
        case Loop(body, is_greedy):
            return [(body, node), ()] if is_greedy else [(), (body, node)]
