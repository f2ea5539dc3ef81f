"""One wrong setting gives every shard the same problem. This module reports such a problem only once."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from shardfeed.daemon.problems import Problem

_MOST_TOLD_APART = 5
_SETTING = re.compile(r"\b(shards|val)\.(dtype|separator|allow_zero_tail|docs_per_source)")
_NUMBER = re.compile(r"\d[\d,]*")


def without_repeats(problems: Iterable[Problem]) -> Iterator[Problem]:
    """Yield the problems, with each large group that blames a setting in the same words merged into one.

    A problem that no setting can cause is always reported for each file, since each file needs mending.
    """
    alike: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        if kind := _kind(problem.cause, problem.remedy):
            alike.setdefault((problem.level, kind), []).append(problem)
        else:
            yield problem
    for group in alike.values():
        if len(group) > _MOST_TOLD_APART:
            yield _as_one(sorted(group))
        else:
            yield from group


@functools.lru_cache(maxsize=1 << 12)
def _kind(cause: str, remedy: str) -> str | None:
    """Return the cause without its numbers, or None if the problem names no setting."""
    return _NUMBER.sub("", cause) if _SETTING.search(f"{cause} {remedy}") else None


def _as_one(group: list[Problem]) -> Problem:
    """Merge a group, in the words of the first shard that has the most common remedy."""
    ((remedy, _),) = Counter(problem.remedy for problem in group).most_common(1)
    first = next(problem for problem in group if problem.remedy == remedy)
    return first._replace(cause=f"{first.cause}, and likewise in {len(group) - 1:,} more shards")
