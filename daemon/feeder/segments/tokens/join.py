"""How a round's snapshot joins the ledger, and what the trainer is told about that.

These rules always hold:

- Within an epoch a shard keeps its size, its count of windows taken and the order of its windows,
  whatever it is renamed to.
- A shard that is gone or changed stays in the ledger, so nothing repeats if it comes back. So a
  mixture's ledger has two entries with one name once a rewritten shard has joined again.
- Hold-outs follow the rules in `daemon/corpus/holdouts.py`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from shardfeed.daemon.corpus import holdouts
from shardfeed.daemon.corpus.identity import Growth, successors
from shardfeed.daemon.feeder.segments.interface import Host
from shardfeed.daemon.feeder.segments.tokens.files import FileGrowth, read_corpus
from shardfeed.daemon.feeder.segments.tokens.shard_warnings import Changes
from shardfeed.daemon.feeder.segments.tokens.sources import require_sources, source_warnings
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.tokens.ledger import Ledger, served_by_plain_stream
from shardfeed.protocol.streams.tokens.mixture import Mixture
from shardfeed.protocol.streams.tokens.settings import TokenSettings, sources_of
from shardfeed.protocol.streams.tokens.shard import Shard


def ledger_for_round(
    settings: TokenSettings, cursor: Cursor, before: Ledger, snapshot: str, host: Host
) -> tuple[Ledger, tuple[str, ...]]:
    """Return the ledger once the snapshot has joined it, and the round's warnings.

    Raise if a mixture lacks a source that it needs.
    """

    def compute() -> tuple[Ledger, tuple[str, ...]]:
        join_kind = _join_mixture if settings.mix else _join_plain_stream
        corpus, growth = read_corpus(host, snapshot), FileGrowth(settings, host)
        ledger, warnings = join_kind(settings, cursor, before, corpus, growth)
        return ledger, tuple(warnings)

    return host.cached(("join", cursor.segment_key, snapshot), compute)


def _join_plain_stream(
    settings: TokenSettings, cursor: Cursor, before: Ledger, corpus: Sequence[Shard], growth: Growth
) -> tuple[Ledger, list[str]]:
    ledger, changes = join(before, corpus, growth)
    # A shard that is now held out whole has lost its count, which `progress` still needs.
    lost = before.served() - ledger.served()[: len(before.shards)]
    ledger = replace(ledger, history=ledger.history.plus(before.table.names, lost.tolist()))
    if not cursor.ledger:
        # Any epochs that a new stream skipped are taken to be as long as this one.
        windows = sum(ledger.table.windows(settings.seq_len).tolist())
        ledger = replace(ledger, rows=cursor.epoch * windows)
    return ledger, changes.warnings(cursor.epoch)


def _join_mixture(
    settings: TokenSettings, cursor: Cursor, before: Ledger, corpus: Sequence[Shard], growth: Growth
) -> tuple[Ledger, list[str]]:
    if cursor.round == 0 and before.shards:
        fresh, changes = join(before.for_next_epoch(), corpus, growth)
        ledger = _with_counts_of(settings, before, fresh, growth)
    else:
        ledger, changes = join(before, corpus, growth, takes_rewritten=True)
    if not before.shards:  # rows from before the mixture can only now be divided among shards
        assert ledger.mixture is not None
        given = served_by_plain_stream(ledger, settings.seq_len)
        ledger = replace(ledger, mixture=ledger.mixture._replace(given=given))
    # A shard may have been renamed out of every source.
    source_of = sources_of(ledger.table.names, settings.sources)
    carry = [slot for slot in ledger.carry if source_of[slot[0]] < len(settings.sources)]
    ledger = replace(ledger, carry=carry)
    warnings = changes.of_concern(settings, ledger).warnings(cursor.epoch, is_mixture=True)
    if cursor.round and (replaced := _rewritten(before, ledger)):
        ledger = Mixture(settings, ledger).with_rewritten(replaced)
    require_sources(settings, mixture := Mixture(settings, ledger))
    warnings += source_warnings(settings, mixture)
    if cursor.epoch and not cursor.ledger and len(settings.mix or ()) > 1:
        warnings.append(
            f"This stream starts at epoch {cursor.epoch} with no count of the job's tokens, so "
            "the stages of mix count from 0 again. If it takes over from an earlier stream, "
            "subtract that one's tokens from each stage's count."
        )
    return ledger, warnings


def join(
    ledger: Ledger, corpus: Sequence[Shard], growth: Growth, *, takes_rewritten: bool = False
) -> tuple[Ledger, Changes]:
    """Return the ledger with its shards brought up to date and the new ones added, and what changed.

    A shard that was rewritten may still hold windows that were served. So it waits for the next
    epoch, unless the caller `takes_rewritten` shards and deals with that itself.
    """
    changes = Changes()
    found = successors(ledger.shards, corpus, growth)
    followed = partial(zip, ledger.shards, found, strict=True)  # a list would be slow to make
    live = [now is not None for now in found]
    shards, taken, first_names = list(ledger.shards), list(ledger.taken), dict(ledger.first_names)
    for index, (shard, now) in enumerate(followed()):
        if now == shard:
            continue
        if now is None:
            if ledger.live[index]:
                changes.lost.append(shard.name)
            continue
        if holdouts.is_finished_copy(shard, now, corpus):
            live[index] = False
            changes.copies.append(now.name)
        else:
            changes.note(shard, now, in_this_epoch=True)
        shards[index] = holdouts.within_epoch(shard, now)
        if now.name != shard.name:
            first_names.setdefault(index, shard.name)
        if now.is_held_out_whole:
            taken[index] = 0
    carry = [
        (index, window)
        for index, window in ledger.carry
        if live[index] and not shards[index].is_held_out_whole
    ]

    known = {(now or shard).name for shard, now in followed() if now or not takes_rewritten}
    arrivals, earlier = [shard for shard in corpus if shard.name not in known], ledger.earlier
    if arrivals and (ledger.shards or earlier):
        returning = list(zip(earlier, successors(earlier, arrivals, growth), strict=True))
        earlier = [shard for shard, now in returning if now is None]
        for shard, now in returning:
            if now and now != shard:
                changes.note(shard, now, in_this_epoch=False)
        arrivals = holdouts.with_remembered(chain(followed(), returning), arrivals)

    shards += arrivals
    zeros, record = [0] * len(arrivals), ledger.mixture
    if record:
        record = record._replace(given=[*record.given, *zeros], in_epoch=[*record.in_epoch, *zeros])
    joined = replace(
        ledger,
        shards=ledger.shards if ledger.shards == shards else shards,  # keeps the table's pages
        taken=[*taken, *zeros],
        live=[*live, *[True] * len(arrivals)],
        passes=[*ledger.passes, *zeros],
        carry=carry,
        first_names=first_names,
        earlier=earlier,
        mixture=record,
    )
    return joined, changes


def _with_counts_of(
    settings: TokenSettings, before: Ledger, fresh: Ledger, growth: Growth
) -> Ledger:
    """Return a mixture's ledger for a new epoch: the `fresh` shards, each where `before` left it."""
    old, count = Mixture(settings, before), len(fresh.shards)
    taken, passes, given = [0] * count, [0] * count, [0] * count
    retired, first_names, kept = [0] * len(before.shards), {}, {}
    rewritten: dict[int, int] = {}
    index_of = {name: index for index, name in enumerate(fresh.table.names)}
    found = successors(before.shards, fresh.shards, growth)
    for old_index, now in enumerate(found):
        if now is None:
            retired[old_index] = old.record.given[old_index]
            if (name := before.shards[old_index].name) in index_of and before.taken[old_index]:
                rewritten[index_of[name]] = old_index
            continue
        shard, index = before.shards[old_index], index_of[now.name]
        passes[index], given[index] = before.passes[old_index], old.record.given[old_index]
        if (first_name := before.first_names.get(old_index, shard.name)) != now.name:
            first_names[index] = first_name
        if (shard.tokens, shard.held_out) == (now.tokens, now.held_out):
            taken[index], kept[old_index] = before.taken[old_index], index
        elif before.taken[old_index]:
            # The shard is cut into other windows now, so it waits for the next pass.
            taken[index] = now.windows(settings.seq_len)
    followed = {index_of[now.name] for now in found if now}
    for index in rewritten.keys() - followed:  # it may hold windows that this pass has served
        taken[index] = fresh.shards[index].windows(settings.seq_len)
        passes[index] = before.passes[rewritten[index]]
    ledger = replace(
        fresh,
        taken=taken,
        carry=[
            (kept[old_index], window) for old_index, window in before.carry if old_index in kept
        ],
        first_names=first_names,
        rows=before.rows,
        first_epoch=before.first_epoch,
        passes=passes,
        mixture=old.record._replace(given=given, in_epoch=taken),
        history=before.history.plus(before.table.names, retired),
    )
    return Mixture(settings, ledger).with_passes_continued()


def _rewritten(before: Ledger, ledger: Ledger) -> dict[int, int]:
    """Map the index of each shard that joins under a gone shard's name to that gone shard's index."""
    joined = range(len(before.shards), len(ledger.shards))
    if not joined:
        return {}
    names = ledger.table.names
    last_entry = {names[old]: old for old in range(len(before.shards)) if not ledger.live[old]}
    return {new: last_entry[names[new]] for new in joined if names[new] in last_entry}
