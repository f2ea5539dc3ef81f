"""Which of the newest shards a stream's next round lists. There is no I/O here, but for `Growth`'s.

A stream leaves out each shard that has landed since it began, and that would have refused a new stream.
It keeps the shards that it has been reading while they are indexed, or indexed again.
"""

from collections.abc import Sequence
from itertools import compress

from shardfeed.daemon.corpus.identity import Growth, successors
from shardfeed.daemon.corpus.objections import names_by_position
from shardfeed.daemon.corpus.snapshot import CorpusFacts
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.settings import (
    TokenSettings,
    names_read,
    shards_read,
    sources_of,
)
from shardfeed.protocol.streams.tokens.shard import Shard


class Selection:
    """The selection for the round that begins at `cursor`, where the last round left `before`."""

    def __init__(
        self, settings: TokenSettings, facts: CorpusFacts, cursor: Cursor, before: Ledger
    ) -> None:
        self._settings, self._facts, self._before = settings, facts, before
        self._is_within_epoch = cursor.round > 0

    def of(self, newest: Sequence[Shard], growth: Growth) -> Sequence[Shard]:
        shards = self._with_unindexed(newest, growth) if self._facts.unindexed else newest
        left_out = self._named_as_validation(shards) | self._with_other_position(shards)
        if not self._settings.pack:
            left_out |= self._not_begun(names_read(self._settings, self._facts.masked))
        return (
            tuple(shard for shard in shards if shard.name not in left_out) if left_out else shards
        )

    def _with_unindexed(self, corpus: Sequence[Shard], growth: Growth) -> Sequence[Shard]:
        """Return the corpus with only those unindexed shards that the stream has had, as it had them.

        A shard that has never had an index stays only until the epoch's end, and is waited for then.
        """
        facts, names = self._facts, {shard.name for shard in self._facts.unindexed}
        shards = {shard.name: shard for shard in corpus if shard.name not in names}
        known = [shard for shard in self._known() if shard.name not in shards]
        for shard, now in zip(known, successors(known, facts.unindexed, growth), strict=True):
            if now and (shard.index_version or self._is_within_epoch):
                held_out = min(now.held_out, shard.tokens)
                shards[now.name] = shard._replace(name=now.name, held_out=held_out)
            elif now and facts.indexing and now.name in facts.coming:
                raise facts.indexing
        return tuple(sorted(shards.values()))

    def _named_as_validation(self, corpus: Sequence[Shard]) -> set[str]:
        """Return the shards to leave out because they are named like validation data.

        A source that has never had other shards keeps its own, since their names cannot mean what they
        seem to.
        """
        settings = self._settings
        if not (named := self._not_begun(names_read(settings, self._facts.named_as_validation))):
            return set()
        usable = tuple([shard.name for shard in corpus if settings.has_rows(shard)])
        sources = (
            sources_of(usable, settings.sources).tolist() if settings.mix else [0] * len(usable)
        )
        source_of = dict(zip(usable, sources, strict=True))
        have_others = {source for name, source in source_of.items() if name not in named}
        known = {shard.name for shard in self._known()}
        return {name for name in named if name not in known or source_of.get(name) in have_others}

    def _with_other_position(self, corpus: Sequence[Shard]) -> set[str]:
        """Return the new shards that have their separators at the other end of their documents.

        In those, a stream with `documents` would put each document's start one token off.
        """
        separator = self._before.separator
        if not (self._settings.documents and separator and self._facts.other_position):
            return set()
        by_position = names_by_position(shards_read(self._settings, corpus), self._facts)
        others = by_position[not separator.is_before] if all(by_position) else set()
        return others - {shard.name for shard in self._known()}

    def _not_begun(self, names: set[str]) -> set[str]:
        """Return the shards that can be left out. One that the epoch has begun stays until its end.

        The ledger also lists the shards that no mix has read, but those are still uncut.
        """
        if not (names and self._is_within_epoch):
            return names
        is_begun = list(self._before.live)
        for entry in self._before.by_content.uncut:
            is_begun[entry] = False
        return names - set(compress(self._before.table.names, is_begun))

    def _known(self) -> list[Shard]:
        return [*self._before.shards, *self._before.earlier]
