"""How many tokens at the head of each shard are kept from training, because validation has them.

The survey of a shard holds out the documents that `[val]` takes from it today. The first five rules
below can only raise that number. The last keeps it fixed within an epoch.

| A shard that                              | holds out                       | Applied by            |
|-------------------------------------------|---------------------------------|-----------------------|
| is in `val.reserved`                      | all of its tokens               | `for_corpus`          |
| has the same content as another           | as much as that one             | `for_corpus`          |
| gave to an older val.bin, still served    | as much as it did then          | `for_corpus`          |
| gave to the run's pinned val.bin          | as much as that version took    | `with_holdouts_of`    |
| the stream has had before, by any name    | as much as it did then          | `with_remembered`     |
| has already joined the current epoch      | what it did when it joined      | `within_epoch`        |

The last rule is there because a shard's windows are counted from the end of its hold-out. If `[val]`
now asks for more, the stream is warned instead (`is_exposed`). There are two exceptions, in which the
shard gives no more windows in this epoch: it is now held out whole, or it `is_finished_copy`.

A pin of format 1 does not record what its version took, so `taken_by_version` estimates that.
"""

from collections.abc import Collection, Iterable, Sequence

from shardfeed.daemon.corpus.identity import Growth, successors
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.validation.format import Source


def for_corpus(
    surveyed: Sequence[Shard], reserved: Collection[str], floor: Sequence[Shard]
) -> list[Shard]:
    """Return the corpus's shards. Each also holds out as much as its content does in `floor`."""
    whole = [shard._replace(held_out=shard.tokens) for shard in surveyed if shard.name in reserved]
    return _with_largest(surveyed, [*whole, *floor])


def with_holdouts_of(
    known: Sequence[Shard], shards: Sequence[Shard], growth: Growth
) -> list[Shard]:
    """Return `shards`, each holding out as much as any known shard that it was, or is a copy of."""
    return with_remembered(zip(known, successors(known, shards, growth), strict=True), shards)


def with_remembered(
    followed: Iterable[tuple[Shard, Shard | None]], shards: Sequence[Shard]
) -> list[Shard]:
    """Do as `with_holdouts_of` does, given each known shard together with its successor."""
    known = []
    for before, now in followed:
        known.append(before)
        if now and now.tokens > before.tokens:  # a copy of a grown shard has the new content
            known.append(now._replace(held_out=before.held_out))
    return _with_largest(shards, known)


def taken_by_version(sources: Sequence[Source], shards: Sequence[Shard]) -> list[Shard]:
    """Return the shards from which a version of val.bin took more than they now hold out.

    This estimate is for a pin of format 1, which has no corpus attached. It goes by names alone.
    """
    by_name = {source.name: source for source in sources}
    held_out = []
    for shard in shards:
        if source := by_name.get(shard.name):
            length = source.end - source.start
            # A shard with an index may lack the separators that val.bin has, one for each document.
            if shard.held_out < length - source.documents:
                held_out.append(shard._replace(held_out=min(length, shard.tokens)))
    return held_out


def within_epoch(joined: Shard, now: Shard) -> Shard:
    """Return the ledger's entry for a shard that has changed since it joined the epoch."""
    held_out = joined.tokens if now.is_held_out_whole else joined.held_out
    return joined._replace(name=now.name, held_out=held_out)


def is_exposed(before: Shard, now: Shard) -> bool:
    """Return whether validation now takes tokens that the stream did not hold out."""
    return before.held_out < min(now.held_out, before.tokens)


def is_finished_copy(before: Shard, now: Shard, corpus: Sequence[Shard]) -> bool:
    """Return whether the shard joined while half copied, and so lacked its original's hold-out."""
    if now.tokens == before.tokens or not is_exposed(before, now):
        return False
    return any(other.content == now.content and other.name != now.name for other in corpus)


def _with_largest(shards: Sequence[Shard], others: Sequence[Shard]) -> list[Shard]:
    """Return `shards`, each with the largest hold-out that its content has among them and `others`."""
    largest: dict[object, int] = {}
    for shard in (*shards, *others):
        if shard.held_out > largest.get(content := shard.content, 0):
            largest[content] = shard.held_out
    raised = []
    for shard in shards:
        held_out = largest.get(shard.content, 0)
        raised.append(shard._replace(held_out=held_out) if held_out > shard.held_out else shard)
    return raised
