"""Following shards from one list to another, through renames, copies and growth.

There is no I/O here but that of `Growth`, whose answers depend on the shards alone. So every rank
and replica comes to the same result.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

from shardfeed.protocol.streams.tokens.shard import Shard


class Growth(Protocol):
    def has_grown(self, before: Shard, now: Shard) -> bool:
        """Whether `now` is longer than `before`, and begins with all of it."""

    def candidates(self, gone: Sequence[Shard], new: Sequence[Shard]) -> Iterable[Sequence[int]]:
        """For each new shard, the indexes of the gone ones that it may have grown from, in order."""


def successors(
    known: Sequence[Shard], present: Iterable[Shard], growth: Growth
) -> list[Shard | None]:
    """What has become of each known shard. No present shard is the successor of two."""
    free = {shard.name: shard for shard in present}
    found: list[Shard | None] = []
    for shard in known:
        now = free.get(shard.name)
        is_same = now is not None and (
            now == shard or shard.reads_like(now) or growth.has_grown(shard, now)
        )
        found.append(free.pop(shard.name) if is_same else None)
    missing = [place for place, now in enumerate(found) if now is None]
    if not (missing and free):
        return found

    by_content: dict[object, list[Shard]] = {}
    for now in reversed(free.values()):
        by_content.setdefault((now.start, now.content), []).append(now)
    for place in missing:
        if renamed := by_content.get((known[place].start, known[place].content)):
            found[place] = free.pop(renamed.pop().name)

    missing, new = [place for place in missing if not found[place]], list(free.values())
    if not (missing and new):
        return found
    candidates = growth.candidates([known[place] for place in missing], new)
    for now, indexes in zip(new, candidates, strict=True):
        for place in map(missing.__getitem__, indexes):
            if not found[place] and growth.has_grown(known[place], now):
                found[place] = now
                break
    return found


def with_holdouts_of(
    known: Sequence[Shard], shards: Sequence[Shard], growth: Growth
) -> list[Shard]:
    """`shards`, each holding out as much as any known shard that it was, or is a copy of."""
    grown = [
        now._replace(held_out=before.held_out)
        for before, now in zip(known, successors(known, shards, growth), strict=True)
        if now and now.held_out < before.held_out
    ]
    return with_largest_holdouts(shards, [*known, *grown])


def with_largest_holdouts(shards: Sequence[Shard], others: Sequence[Shard] = ()) -> list[Shard]:
    """`shards`, each with the largest hold-out that its content has among them and `others`."""
    largest: dict[object, int] = {}
    for shard in (*shards, *others):
        if shard.held_out > largest.get(content := shard.content, 0):
            largest[content] = shard.held_out
    raised = []
    for shard in shards:
        held_out = largest.get(shard.content, 0)
        raised.append(shard._replace(held_out=held_out) if held_out > shard.held_out else shard)
    return raised
