"""Which of a snapshot's shards join a stream's ledger: each content once, and with its index."""

from collections.abc import Sequence
from itertools import compress

from shardfeed.daemon.corpus.snapshot import CorpusFacts
from shardfeed.daemon.feeder.segments.interface import Host
from shardfeed.daemon.feeder.segments.tokens.files import read_corpus
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.settings import TokenSettings, names_read, sources_of
from shardfeed.protocol.streams.tokens.shard import Shard


def duplicates_among(settings: TokenSettings, shards: Sequence[Shard], ledger: Ledger) -> set[str]:
    """Return the shards that stay out of the ledger, because an equal one stands for them.

    Of equal shards the stream reads the one of the first source, and there one that it has been reading.
    A copy that it does not read stays out too. With an entry of its own, it would give its original's
    rows again once the mix changed.
    """
    digests = [shard.full_digest for shard in shards if shard.full_digest]
    if len(set(digests)) == len(digests):
        return set()
    indexed = [shard for shard in shards if shard.full_digest]
    names = tuple([shard.name for shard in indexed])
    read = names_read(settings, names)
    sources = sources_of(names, settings.sources).tolist() if settings.mix else [0] * len(names)
    is_last = [*(key == "*" for key in settings.sources), False]
    joined = {shard.name: shard for shard in compress(ledger.shards, ledger.live)}

    def preference(pair: tuple[Shard, int]) -> tuple[object, ...]:
        shard, source = pair
        # A copy that joined half done must give way, or the rest of it would repeat the original's rows.
        was_partial = shard.name in joined and joined[shard.name].tokens != shard.tokens
        if shard.name not in read:
            return True, was_partial, shard.name not in joined, shard.name
        return False, was_partial, is_last[source], source, shard.name not in joined, shard.name

    kept: dict[str, str] = {}
    for shard, _ in sorted(zip(indexed, sources, strict=True), key=preference):
        kept.setdefault(shard.full_digest, shard.name)
    return set(names) - set(kept.values())


def with_indexes(shards: Sequence[Shard], facts: CorpusFacts, host: Host) -> list[Shard]:
    """Return the shards of a snapshot of format 1, each with the index of its content if there is one."""
    contents = {(shard.start, shard.content) for shard in shards}
    if facts.indexing and any(
        one.name in facts.coming and (one.start, one.content) in contents for one in facts.unindexed
    ):
        raise facts.indexing
    newest = read_corpus(host, facts.corpus).shards if facts.corpus else ()
    by_name = {(one.name, one.start, one.content): one for one in newest}
    return [
        shard.indexed_as(by_name.get((shard.name, shard.start, shard.content), shard))
        for shard in shards
    ]
