"""Whether a shard's separators come before its documents or after them.

A header or an index can state that. Without either, only a shard's two ends show it, and a shard
that was cut by size begins or ends with a separator now and then by chance. So they count only in
the first shard of a **series**, the shards whose names differ in nothing but their numbers: that
one begins where a document does.
"""

import functools
import re
from collections.abc import Iterable, Set
from typing import NamedTuple

import numpy as np

from shardfeed.daemon.jobs.shards.layout import ShardFile, ShardLayout
from shardfeed.daemon.jobs.shards.separators import index_edges

_NUMBER = re.compile(r"\d+")
_ROUND_COUNTS = 100_000, 1 << 16
_SAMPLE_TOKENS = 1 << 16


class Position(NamedTuple):
    is_before: bool
    is_stated: bool
    """Whether a header or an index gives it, and not the tokens alone."""
    evidence: str
    """A clause about the shard, which "the separator" completes."""

    @property
    def value(self) -> str:
        """What `shards.separator_position` would be."""
        return "before" if self.is_before else "after"


def first_of_each_series(names: Iterable[str]) -> set[str]:
    firsts: dict[str, tuple[list[int], str]] = {}
    for name in names:  # each landing runs this for every shard
        series, place = _series_and_place(name)
        if series not in firsts or place < firsts[series]:
            firsts[series] = place
    return {name for _, name in firsts.values()}


def firsts_before(names: Iterable[str], firsts: Set[str]) -> set[str]:
    """Those of `firsts` that one of `names` follows in its series."""
    followed = {_series_and_place(name)[0] for name in names if name not in firsts}
    return {name for name in firsts if _series_and_place(name)[0] in followed}


def shown_position(
    file: ShardFile, layout: ShardLayout, separator: int, is_first: bool
) -> Position | None:
    """None if the shard shows neither position, or both. `is_first` is its place in its series."""
    if not layout.tokens:
        return None
    if layout.documents:
        closes, opens = (token == separator for token in index_edges(file, layout, separator))
        side = "begin" if opens else "end"
        evidence = f"the documents of its index {side} with"
        return Position(opens, True, evidence) if opens != closes else None
    begins, ends = (file.token(layout, at) == separator for at in (0, layout.tokens - 1))
    # Other programs borrow llm.c's header for whole documents that end in their separators.
    is_cut_by_size = any(layout.tokens % count == 0 for count in _ROUND_COUNTS)
    if layout.puts_separators_before and (begins or not ends or is_cut_by_size):
        return Position(True, True, "its header is llm.c's, whose documents begin with")
    if not is_first or begins == ends or (begins and _come_in_pairs(file, layout, separator)):
        return None
    has, lacks = ("begins", "end") if begins else ("ends", "begin")
    return Position(begins, False, f"it does not {lacks} with a separator, and {has} with")


def _come_in_pairs(file: ShardFile, layout: ShardLayout, separator: int) -> bool:
    """Whether the id also closes documents, or the shard begins with empty ones."""
    gaps = np.diff(np.flatnonzero(file.read(layout, 0, _SAMPLE_TOKENS) == separator))
    return bool((gaps[:2] == 1).any())


@functools.lru_cache(maxsize=1 << 18)
def _series_and_place(name: str) -> tuple[str, tuple[list[int], str]]:
    return _NUMBER.sub("0", name), (list(map(int, _NUMBER.findall(name))), name)
