"""How a list of shards joins a ledger. There is no I/O here, other than through `Growth`.

These rules always hold:

- Within an epoch an entry keeps its span, its count of rows taken and the order of its rows, whatever its
  shard is renamed to.
- What is added to a shard becomes an entry of its own. All the entries of a shard hold that shard as it
  is now, and their spans follow each other in the order of the entries.
- A shard that is gone or changed stays in the ledger, so nothing repeats if it comes back. So a
  mixture's ledger has two entries with one name once a rewritten shard has joined again.
- A new entry is listed as uncut. Until `cutting` has dealt with it, its count of rows is an estimate.
- Hold-outs follow the rules in `daemon/corpus/holdouts.py`.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from shardfeed.daemon.corpus import holdouts
from shardfeed.daemon.corpus.identity import Growth, successors
from shardfeed.daemon.feeder.segments.tokens.shard_warnings import Changes
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.tokens.shard_table import ShardTable, Span


def join(
    settings: TokenSettings, ledger: Ledger, corpus: Sequence[Shard], growth: Growth
) -> tuple[Ledger, Changes]:
    """Return the ledger with its shards brought up to date and the new ones added, and what changed.

    A shard that was rewritten may still hold rows that were served. So in a plain stream it waits for the
    next epoch. A mixture takes it in, and `rewritten` then finds it.
    """
    found, changes = successors(ledger.shards, corpus, growth), Changes()
    updated, tails = _brought_up_to_date(settings, ledger, found, corpus, changes)
    followed = partial(zip, ledger.shards, found, strict=True)  # a list would be slow to make
    known = {(now or shard).name for shard, now in followed() if now or not settings.mix}
    arrivals, earlier = [shard for shard in corpus if shard.name not in known], ledger.earlier
    if arrivals and (ledger.shards or earlier):
        returning = list(zip(earlier, successors(earlier, arrivals, growth), strict=True))
        earlier = [shard for shard, now in returning if now is None]
        for shard, now in returning:
            if now and now != shard:
                changes.note(shard, now)
        arrivals = holdouts.with_remembered(chain(followed(), returning), arrivals)
    return _with_new_entries(
        replace(updated, earlier=earlier), tails, arrivals
    ), changes.each_once()


def _brought_up_to_date(
    settings: TokenSettings,
    ledger: Ledger,
    found: Sequence[Shard | None],
    corpus: Sequence[Shard],
    changes: Changes,
) -> tuple[Ledger, dict[Shard, Span]]:
    """Return the ledger with each entry's shard as it was `found`, and the spans that have been added."""
    table, live = ledger.table, [now is not None for now in found]
    shards, spans, tails = list(table), dict(table.spans), {}
    taken, first_names = list(ledger.taken), dict(ledger.first_names)
    for index, (shard, now) in enumerate(zip(table, found, strict=True)):
        if now == shard:
            continue
        if now is None:
            if ledger.live[index]:
                changes.lost.append(shard.name)
            continue
        if now.name != shard.name:
            first_names.setdefault(index, shard.name)
        if holdouts.is_finished_copy(shard, now, corpus):
            live[index], shards[index] = False, shard._replace(name=now.name)
            changes.copies.append(now.name)
            continue
        changes.note(shard, now)
        shards[index] = holdouts.within_epoch(shard, now)
        if now.is_held_out_whole:
            taken[index] = 0
            spans.pop(index, None)
        elif now.tokens > shard.tokens:
            spans[index] = table.span_of(index, settings.seq_len)
            tails[shards[index]] = _span_after(spans[index], now, settings)
    carry = [
        (index, window)
        for index, window in ledger.carry
        if live[index] and not shards[index].is_held_out_whole
    ]
    # An entry that comes back was not checked against the hold-outs while it was away. And growth may
    # have completed an entry's last document, and shown it to be a copy.
    needs_check = tails or any(map(operator.gt, live, ledger.live))
    updated = replace(
        ledger,
        shards=table.changed(shards, spans),
        taken=taken,
        live=live,
        carry=carry,
        first_names=first_names,
        by_content=ledger.by_content._replace(checked="") if needs_check else ledger.by_content,
    )
    return updated, tails


def _with_new_entries(
    ledger: Ledger, tails: dict[Shard, Span], arrivals: Sequence[Shard]
) -> Ledger:
    table, record = ledger.table, ledger.mixture
    if not (new := range(len(table), len(table) + len(tails) + len(arrivals))):
        return ledger
    zeros, spans = [0] * len(new), {**table.spans, **dict(enumerate(tails.values(), len(table)))}
    if record:
        record = record._replace(given=[*record.given, *zeros], in_epoch=[*record.in_epoch, *zeros])
    return replace(
        ledger,
        shards=ShardTable([*table, *tails, *arrivals], spans),
        taken=[*ledger.taken, *zeros],
        live=[*ledger.live, *[True] * len(new)],
        passes=[*ledger.passes, *zeros],
        mixture=record,
        by_content=ledger.by_content._replace(uncut=[*ledger.by_content.uncut, *new]),
    )


def rewritten(before: Ledger, ledger: Ledger) -> dict[int, int]:
    """Map the index of each shard that joins under a gone shard's name to that gone shard's index."""
    joined = [
        new
        for new in range(len(before.shards), len(ledger.shards))
        if new not in ledger.table.spans
    ]
    if not joined:
        return {}
    names = ledger.table.names
    last_entry = {names[old]: old for old in range(len(before.shards)) if not ledger.live[old]}
    return {new: last_entry[names[new]] for new in joined if names[new] in last_entry}


def _span_after(last: Span, now: Shard, settings: TokenSettings) -> Span:
    """Return the span of what has been added to a shard. Windows go on at the stride that they had."""
    windows = Span.of_windows(last.first, last.stop, settings.seq_len).rows
    first = last.stop if settings.pack else last.first + windows * settings.seq_len
    return Span.of_windows(max(first, now.held_out), now.tokens, settings.seq_len)


class _Entry(NamedTuple):
    shard: Shard
    span: Span | None = None
    taken: int = 0
    passes: int = 0
    given: int = 0
    first_name: str = ""
    old: int | None = None
    """The index that the entry had in the last epoch, if it keeps its rows."""


def with_counts_of(
    settings: TokenSettings, before: Ledger, fresh: Ledger, growth: Growth
) -> Ledger:
    """Return a mixture's ledger for a new epoch: the `fresh` shards, each where `before` left it."""
    assert before.mixture is not None
    given, carried = before.mixture.given, before.carried().tolist()
    parts: dict[str, list[int]] = {}
    replaced, retired = {}, [0] * len(before.shards)
    for old, now in enumerate(successors(before.shards, fresh.shards, growth)):
        if now:
            parts.setdefault(now.name, []).append(old)
            continue
        retired[old] = given[old]
        if before.taken[old]:
            replaced[before.table.names[old]] = old

    entries: list[_Entry] = []
    for now in fresh.shards:
        olds = parts.get(now.name, [])
        is_begun = any(before.taken[old] or carried[old] for old in olds)
        if is_begun and before.shards[olds[0]].held_out == now.held_out:
            entries += _continued(settings, before, olds, now)
            continue
        # A shard that is cut anew may hold rows that its pass has served, so it waits for the next pass.
        counted = olds or ([replaced[now.name]] if now.name in replaced else [])
        waits = any(before.taken[old] for old in counted)
        entry = _Entry(now, None, now.windows(settings.seq_len) if waits else 0)
        if counted:
            entry = entry._replace(passes=max(before.passes[old] for old in counted))
        if olds:
            name, rows = _first_name(before, olds[0]), sum([given[old] for old in olds])
            entry = entry._replace(given=rows, first_name=name)
        entries.append(entry)
    return _ledger_of(entries, before, fresh, retired)


def _continued(
    settings: TokenSettings, before: Ledger, olds: list[int], now: Shard
) -> list[_Entry]:
    """Return the entries of a shard whose pass goes on, with one more if it has grown."""
    assert before.mixture is not None
    table, shard = before.table, holdouts.within_epoch(before.shards[olds[0]], now)
    has_grown = now.tokens > table[olds[0]].tokens
    entries = [
        _Entry(
            shard,
            table.span_of(old, settings.seq_len) if has_grown else table.spans.get(old),
            before.taken[old],
            before.passes[old],
            before.mixture.given[old],
            _first_name(before, old),
            old,
        )
        for old in olds
    ]
    if has_grown:
        entries.append(
            _Entry(shard, _span_after(table.span_of(olds[-1], settings.seq_len), now, settings))
        )
    return entries


def _first_name(ledger: Ledger, index: int) -> str:
    return ledger.first_names.get(index, ledger.table.names[index])


def _ledger_of(entries: list[_Entry], before: Ledger, fresh: Ledger, retired: list[int]) -> Ledger:
    assert before.mixture is not None
    numbered, uncut = list(enumerate(entries)), set(before.by_content.uncut)
    kept = {one.old: index for index, one in numbered if one.old is not None}
    spans = {index: one.span for index, one in numbered if one.span}
    taken = [one.taken for one in entries]
    by_content = before.by_content._replace(
        checked="",
        copies=before.by_content.copies if any(one.copies for one in spans.values()) else "",
        uncut=[index for index, one in numbered if one.old is None or one.old in uncut],
    )
    return replace(
        fresh,
        shards=ShardTable([one.shard for one in entries], spans),
        taken=taken,
        live=[True] * len(entries),
        passes=[one.passes for one in entries],
        carry=[(kept[old], window) for old, window in before.carry if old in kept],
        first_names={
            at: one.first_name for at, one in numbered if one.first_name not in ("", one.shard.name)
        },
        rows=before.rows,
        first_epoch=before.first_epoch,
        mixture=before.mixture._replace(given=[one.given for one in entries], in_epoch=taken),
        history=before.history.plus(before.table.names, retired),
        by_content=by_content,
    )
