"""The ledger with which a round begins, and its warnings. This runs in a feeder, once for all ranks."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.messages import MAX_ITEMS
from shardfeed.protocol.pages import MAX_LEDGER_BYTES, PagedLedger
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.interface import Host
from shardfeed.protocol.streams.tokens.corpus import read_corpus
from shardfeed.protocol.streams.tokens.facts import CorpusFacts
from shardfeed.protocol.streams.tokens.growth import FileGrowth
from shardfeed.protocol.streams.tokens.joining import join
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.mix import sources_of
from shardfeed.protocol.streams.tokens.mixture import Mixture, as_mixture, with_counts_of
from shardfeed.protocol.streams.tokens.objections import names_by_position, names_read, shards_read
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.sources import require_sources, source_warnings
from shardfeed.protocol.text import listed

_MOST_JOINED_BYTES = MAX_LEDGER_BYTES - (16 << 20)  # the counts and the carry grow in the round


class Beginning(NamedTuple):
    ledger: Ledger
    """Its table is shared only while this is held."""
    paged: PagedLedger
    warnings: tuple[str, ...]


def begin_round(
    settings: TokenSettings, cursor: Cursor, before: Ledger, snapshot: str, host: Host
) -> Beginning:
    ledger, warnings = joined_ledger(settings, cursor, before, snapshot, host)
    if settings.documents:
        facts: CorpusFacts = host.facts()
        if ledger.separator is None:
            ledger = replace(
                ledger, separator=_agreed(_separator_of(settings, ledger, facts), host)
            )
        warnings += _unseparated(settings, ledger, facts.unseparated)
    paged = ledger.paged()
    if paged.nbytes > _MOST_JOINED_BYTES or len(ledger.shards) + len(ledger.earlier) > MAX_ITEMS:
        raise UsageError(
            f"So many shards have come and gone that this stream's record of them passes the limit "
            f"of {_MOST_JOINED_BYTES >> 20} MiB or {MAX_ITEMS:,} shards. Open a new stream, and call "
            "skip_to_epoch with the next epoch in place of loading the state."
        )
    return Beginning(ledger, paged, warnings)


def joined_ledger(
    settings: TokenSettings, cursor: Cursor, before: Ledger, snapshot: str, host: Host
) -> tuple[Ledger, tuple[str, ...]]:
    """The ledger once the snapshot has joined it, and the warnings. It raises if a source is lacking."""
    join_once = partial(_joined, settings, cursor, before, snapshot, host)
    return host.shared(("join", cursor.segment_key, snapshot), join_once)


def _joined(
    settings: TokenSettings, cursor: Cursor, before: Ledger, snapshot: str, host: Host
) -> tuple[Ledger, tuple[str, ...]]:
    shards, growth = read_corpus(host, snapshot), FileGrowth(settings, host)
    if settings.mix and cursor.round == 0 and before.shards:
        fresh, changes = join(before.for_next_epoch(), shards, growth)
        before = as_mixture(settings, cursor.epoch, before)
        ledger = with_counts_of(settings, before, fresh, growth)
    else:
        ledger, changes = join(before, shards, growth, takes_rewritten=bool(settings.mix))
        if not before.mixture:  # a shard's count or its carry may have gone
            lost = before.dealt() - ledger.dealt()[: len(before.shards)]
            ledger = replace(ledger, history=ledger.history.plus(before.table.names, lost.tolist()))
    rows = before.rows_before(cursor.epoch, settings.seq_len)
    if before.shards and rows != ledger.rows_before(cursor.epoch, settings.seq_len):
        ledger = replace(ledger, rows=rows)  # a shard's count or its carry has gone
    if settings.mix:
        ledger = as_mixture(settings, cursor.epoch, ledger)
    changes = changes.among(partial(names_read, settings), ledger)
    warnings = changes.warnings(cursor.epoch, is_mixture=bool(settings.mix))
    if settings.mix:
        if cursor.round and (replaced := _rewritten(before, ledger)):
            ledger = Mixture(settings, ledger).with_rewritten(replaced)
        require_sources(settings, mixture := Mixture(settings, ledger))
        warnings += source_warnings(settings, mixture)
        if cursor.epoch and before.rows is None and len(settings.mix) > 1:
            warnings.append(
                f"This stream starts at epoch {cursor.epoch} with no count of the job's tokens, so "
                "the stages of mix count from 0 again. If it takes over from an earlier stream, "
                "subtract that one's tokens from each stage's count."
            )
    return ledger, tuple(warnings)


def _separator_of(settings: TokenSettings, ledger: Ledger, facts: CorpusFacts) -> Separator:
    """The configured separator, at the end of a document where most of the stream's shards have it."""
    after, before = names_by_position(shards_read(settings, ledger.shards), facts)
    return facts.separator._replace(is_before=len(before) > len(after))


def _rewritten(before: Ledger, ledger: Ledger) -> dict[int, int]:
    """For each shard that joins under a name that the epoch has had, the last entry of that name."""
    joined = range(len(before.shards), len(ledger.shards))
    if not joined:
        return {}
    names = ledger.table.names
    last_entry = {names[at]: at for at in range(len(before.shards)) if not ledger.live[at]}
    return {at: last_entry[names[at]] for at in joined if names[at] in last_entry}


def _agreed(own: Separator, host: Host) -> Separator:
    """A reload may come between two ranks' first batches."""
    word = host.agree({"separator": True}, lambda: f"{own.token}:{own.is_before:d}")
    token, is_before = map(int, word.split(":"))
    return Separator(token, bool(is_before))


def _unseparated(
    settings: TokenSettings, ledger: Ledger, unseparated: frozenset[str]
) -> tuple[str, ...]:
    names = ledger.table.names
    places = [
        place
        for place, name in enumerate(names)
        if name in unseparated and not ledger.shards[place].is_held_out_whole
    ]
    if settings.mix:
        sources = sources_of(names, settings.sources)
        places = [place for place in places if sources[place] < len(settings.sources)]
    if not places:
        return ()
    return (
        f"documents=True goes by separators, and {listed([names[place] for place in places])} has an "
        "index but no shards.separator. So its documents are not kept apart. Check that key, or "
        "tokenize again with a separator after each document (Megatron's --append-eod).",
    )
