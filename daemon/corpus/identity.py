"""Following shards from one list to another, through renames, copies and growth.

A shard is matched first by its name, then by its content, and last by its beginning, in case it has
grown. Only `Growth` reads files, and its answers depend on the shards alone. So every rank and every
replica comes to the same result.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

from shardfeed.protocol.streams.tokens.shard import Shard


class Growth(Protocol):
    """Tells whether one shard is another that has grown."""

    def has_grown(self, before: Shard, now: Shard) -> bool:
        """Return whether `now` is longer than `before`, and begins with all of it."""

    def candidates(self, gone: Sequence[Shard], new: Sequence[Shard]) -> Iterable[Sequence[int]]:
        """Yield, for each new shard, the sorted indexes of the gone ones that it may have grown from."""


def successors(
    known: Sequence[Shard], present: Iterable[Shard], growth: Growth
) -> list[Shard | None]:
    """Return what each known shard has become, or None if it is gone.

    No present shard is the successor of two known ones, unless those are equal.
    """
    if len({shard.name for shard in known}) < len(known):
        distinct = list(dict.fromkeys(known))
        by_shard = dict(zip(distinct, _successors(distinct, present, growth), strict=True))
        return [by_shard[shard] for shard in known]
    return _successors(known, present, growth)


def _successors(
    known: Sequence[Shard], present: Iterable[Shard], growth: Growth
) -> list[Shard | None]:
    free = {shard.name: shard for shard in present}
    found: list[Shard | None] = []
    for shard in known:
        now = free.get(shard.name)
        is_same = now is not None and (
            now == shard or shard.reads_like(now) or growth.has_grown(shard, now)
        )
        found.append(free.pop(shard.name) if is_same else None)
    missing = [index for index, now in enumerate(found) if now is None]
    if not (missing and free):
        return found

    # If both shards have an index, the full digests decide. Otherwise the sampled blocks must.
    by_content: dict[object, list[Shard]] = {}
    for now in reversed(free.values()):
        for key in (now.full_digest, (now.start, now.content, bool(now.full_digest))):
            by_content.setdefault(key, []).append(now)
    for index in missing:
        shard = known[index]
        unindexed, indexed = ((shard.start, shard.content, is_one) for is_one in (False, True))
        for key in (shard.full_digest or indexed, unindexed):
            alike = by_content.get(key, [])
            while alike and not found[index]:
                found[index] = free.pop(alike.pop().name, None)

    missing, new = [index for index in missing if not found[index]], list(free.values())
    if not (missing and new):
        return found
    candidates = growth.candidates([known[index] for index in missing], new)
    for now, indexes in zip(new, candidates, strict=True):
        for index in map(missing.__getitem__, indexes):
            if not found[index] and growth.has_grown(known[index], now):
                found[index] = now
                break
    return found
