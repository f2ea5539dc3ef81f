"""Whether a shard's separators come before its documents or after them.

A header or an index can state that. Without either, only a shard's two ends show it, and a shard
that was cut by size begins or ends with a separator now and then by chance. So the ends count only
in the first shard of a series, which surely begins where a document does.
"""

import functools
import re
from collections.abc import Iterable, Set
from typing import NamedTuple

import numpy as np

from shardfeed.daemon.jobs.shards.contents.layout import ShardFile, ShardLayout
from shardfeed.daemon.jobs.shards.contents.separators import index_edges

_NUMBER = re.compile(r"\d+")
_ROUND_COUNTS = 100_000, 1 << 16
_SAMPLE_TOKENS = 1 << 16


class SeparatorPosition(NamedTuple):
    """The side of its documents on which a shard shows its separators to be."""

    is_before: bool
    is_stated: bool
    """Whether a header or an index gives the position, and not the tokens alone."""
    evidence: str
    """The start of a sentence that gives the evidence. A message ends it by naming the separator."""

    @property
    def value(self) -> str:
        """The value of `shards.separator_position` that says the same."""
        return "before" if self.is_before else "after"


def first_of_each_series(names: Iterable[str]) -> set[str]:
    """Return the name with the lowest numbers in each series."""
    firsts: dict[str, tuple[list[int], str]] = {}
    for name in names:  # each landing runs this for every shard
        series, order = _series_and_order(name)
        if series not in firsts or order < firsts[series]:
            firsts[series] = order
    return {name for _, name in firsts.values()}


def followed_firsts(names: Iterable[str], firsts: Set[str]) -> set[str]:
    """Return each of `firsts` whose series has a later shard among `names`."""
    followed = {_series_and_order(name)[0] for name in names if name not in firsts}
    return {name for name in firsts if _series_and_order(name)[0] in followed}


def shown_position(
    file: ShardFile, layout: ShardLayout, separator: int, is_first: bool
) -> SeparatorPosition | None:
    """Return the position that the shard shows, or None if it shows neither or both.

    `is_first` says that the shard is the first of its series.
    """
    if not layout.tokens:
        return None
    if layout.documents:
        closes, opens = (token == separator for token in index_edges(file, layout, separator))
        side = "begin" if opens else "end"
        evidence = f"the documents of its index {side} with"
        return SeparatorPosition(opens, True, evidence) if opens != closes else None
    begins, ends = (file.token(layout, at) == separator for at in (0, layout.tokens - 1))
    # Other programs borrow llm.c's header for whole documents that end in their separators.
    is_cut_by_size = any(layout.tokens % count == 0 for count in _ROUND_COUNTS)
    if layout.puts_separators_before and (begins or not ends or is_cut_by_size):
        return SeparatorPosition(True, True, "its header is llm.c's, whose documents begin with")
    if not is_first or begins == ends or (begins and _come_in_pairs(file, layout, separator)):
        return None
    has, lacks = ("begins", "end") if begins else ("ends", "begin")
    return SeparatorPosition(begins, False, f"it does not {lacks} with a separator, and {has} with")


def _come_in_pairs(file: ShardFile, layout: ShardLayout, separator: int) -> bool:
    """Return whether the id also closes documents, or the shard begins with empty documents."""
    gaps = np.diff(np.flatnonzero(file.read(layout, 0, _SAMPLE_TOKENS) == separator))
    return bool((gaps[:2] == 1).any())


@functools.lru_cache(maxsize=1 << 18)
def _series_and_order(name: str) -> tuple[str, tuple[list[int], str]]:
    """Return a name for the shard's series, and a key that sorts the shards within that series."""
    return _NUMBER.sub("0", name), (list(map(int, _NUMBER.findall(name))), name)
