"""The ledger with which a round begins: the last round's, once the snapshot has joined it and been cut."""

from dataclasses import replace
from typing import NamedTuple

from shardfeed.daemon.corpus.holdouts import HeldOutDocuments
from shardfeed.daemon.feeder.resumable import Work
from shardfeed.daemon.feeder.segments.interface import Host
from shardfeed.daemon.feeder.segments.tokens.admission import duplicates_among, with_indexes
from shardfeed.daemon.feeder.segments.tokens.cutting import with_rows_cut
from shardfeed.daemon.feeder.segments.tokens.files import FileGrowth, read_corpus, validation_in
from shardfeed.daemon.feeder.segments.tokens.join import join, rewritten, with_counts_of
from shardfeed.daemon.feeder.segments.tokens.sources import require_sources, source_warnings
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.tokens.ledger import Ledger, served_by_plain_stream
from shardfeed.protocol.streams.tokens.mixture import Mixture
from shardfeed.protocol.streams.tokens.settings import TokenSettings, sources_of


class RoundLedger(NamedTuple):
    ledger: Ledger
    warnings: tuple[str, ...]


def ledger_for_round(
    settings: TokenSettings, cursor: Cursor, before: Ledger, snapshot: str, host: Host
) -> Work[RoundLedger]:
    """Return the round's ledger and its warnings. Raise if a mixture lacks a source that it needs."""
    shared: list[RoundLedger] = host.cached(("ledger of", cursor.segment_key, snapshot), list)
    if not shared:
        shared.append((yield from _work_out(settings, cursor, before, snapshot, host)))
    return shared[0]


def _work_out(
    settings: TokenSettings, cursor: Cursor, before: Ledger, snapshot: str, host: Host
) -> Work[RoundLedger]:
    corpus, growth = read_corpus(host, snapshot), FileGrowth(settings, host)
    shards, begins_epoch = corpus.shards, cursor.round == 0
    facts = None if corpus.is_indexed else host.facts()
    if facts and facts.is_index_on and begins_epoch:
        shards = with_indexes(shards, facts, host)
    if duplicates := duplicates_among(settings, shards, before):
        shards = [shard for shard in shards if shard.name not in duplicates]

    continues_passes = settings.mix and begins_epoch and before.shards
    ledger, changes = join(
        settings, before.for_next_epoch() if continues_passes else before, shards, growth
    )
    if continues_passes:
        ledger = with_counts_of(settings, before, ledger, growth)
    elif settings.mix and (replaced := rewritten(before, ledger)):
        ledger = Mixture(settings, ledger).with_rewritten(replaced)
    changes.lost = [name for name in changes.lost if name not in duplicates]

    held_out = None
    if facts is None:
        held_out = HeldOutDocuments.of_snapshot(validation_in(host, snapshot), corpus)
    elif facts.is_index_on and any(shard.index_version for shard in ledger.shards):
        held_out = HeldOutDocuments.at_heads_of(ledger.shards)
    ledger, changes.stale = yield from with_rows_cut(
        settings, ledger, held_out, host, begins_epoch=begins_epoch
    )
    if not settings.mix:
        return RoundLedger(_with_plain_counts(settings, cursor, before, ledger), changes.warnings())
    if continues_passes:
        ledger = Mixture(settings, ledger).with_passes_continued()
    ledger = _with_mixtures_counts(settings, before, ledger)
    warnings = changes.of_concern(settings, ledger).warnings(is_mixture=True)
    return RoundLedger(ledger, (*warnings, *_check_sources(settings, cursor, ledger)))


def _with_plain_counts(
    settings: TokenSettings, cursor: Cursor, before: Ledger, ledger: Ledger
) -> Ledger:
    # A shard that is now held out whole has lost its count, which `progress` still needs.
    lost = before.served() - ledger.served()[: len(before.shards)]
    ledger = replace(ledger, history=ledger.history.plus(before.table.names, lost.tolist()))
    if cursor.ledger:
        return ledger
    # Any epochs that a new stream skipped are taken to be as long as this one.
    return replace(ledger, rows=cursor.epoch * sum(ledger.table.windows(settings.seq_len).tolist()))


def _with_mixtures_counts(settings: TokenSettings, before: Ledger, ledger: Ledger) -> Ledger:
    if not before.shards:  # rows from before the mixture can only now be divided among shards
        assert ledger.mixture is not None
        given = served_by_plain_stream(ledger, settings.seq_len)
        ledger = replace(ledger, mixture=ledger.mixture._replace(given=given))
    # A shard may have been renamed out of every source.
    source_of = sources_of(ledger.table.names, settings.sources)
    carry = [slot for slot in ledger.carry if source_of[slot[0]] < len(settings.sources)]
    return replace(ledger, carry=carry)


def _check_sources(settings: TokenSettings, cursor: Cursor, ledger: Ledger) -> list[str]:
    """Raise if the mixture lacks a source that it needs, and else return the warnings about its sources."""
    require_sources(settings, mixture := Mixture(settings, ledger))
    warnings = source_warnings(settings, mixture)
    if cursor.epoch and not cursor.ledger and len(settings.mix or ()) > 1:
        warnings.append(
            f"This stream starts at epoch {cursor.epoch} with no count of the job's tokens, so "
            "the stages of mix count from 0 again. If it takes over from an earlier stream, "
            "subtract that one's tokens from each stage's count."
        )
    return warnings
