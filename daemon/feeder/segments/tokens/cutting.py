"""Which of a ledger's entries are cut into rows as a round begins.

An entry's count of rows must not change within a pass, or its permutation would, and rows would repeat. So
an entry is cut once, as it joins. It becomes **stale** if it has a copy of a document that is held out now,
and was not then. A stale entry is cut again as soon as that repeats nothing:

- at once, if its pass has drawn nothing from it;
- as its source's pass ends, in a mixture that repeats, for which the round is made to end there;
- as an epoch begins. If its source is in mid-pass then, the entry sits out the rest of that pass.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardfeed.daemon.corpus.hashes import Hashes, are_among
from shardfeed.daemon.corpus.holdouts import HeldOutDocuments
from shardfeed.daemon.feeder.resumable import HowFar, Work
from shardfeed.daemon.feeder.segments.interface import Host
from shardfeed.daemon.feeder.segments.tokens.cutter import Cutter, as_text, hashes_in, how_far
from shardfeed.protocol.errors import RejectedInputError
from shardfeed.protocol.objects import digest_of
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.mixture import Mixture
from shardfeed.protocol.streams.tokens.settings import TokenSettings, names_read
from shardfeed.protocol.streams.tokens.shard_table import Span
from shardfeed.protocol.text import listed

MAX_COPIED_DOCUMENTS = 1 << 21
"""The most held-out documents that have copies. How many copies each has does not matter."""


def with_rows_cut(
    settings: TokenSettings,
    ledger: Ledger,
    held_out: HeldOutDocuments | None,
    host: Host,
    *,
    begins_epoch: bool,
) -> Work[tuple[Ledger, list[str]]]:
    """Return the ledger with its new and stale entries cut, and the names of those that stay stale.

    `held_out` is None if the shards are not indexed.
    """
    record, table = ledger.by_content, ledger.table
    is_checked = held_out is None or record.checked == held_out.id
    if is_checked and not record.uncut:
        return ledger, []
    read = names_read(settings, table.names)
    entries = [
        entry
        for entry in (record.uncut if is_checked else range(len(table)))
        if ledger.live[entry] and table.names[entry] in read and not table[entry].is_held_out_whole
    ]
    indexed = [entry for entry in entries if table[entry].index_version] if held_out else []
    if settings.pack and len(indexed) < len(entries):
        raise no_index_error([table.names[entry] for entry in sorted({*entries} - {*indexed})])
    uncut, waiting = set(record.uncut), []
    if held_out and indexed:
        cutter = Cutter(settings, host)
        copies = yield from _copies_to_leave_out(settings, ledger, indexed, held_out, cutter, host)
        waiting = _must_wait(settings, ledger, sorted(copies.keys() - uncut), begins_epoch)
        for entry in waiting:
            del copies[entry]
        ledger = yield from _cut(settings, ledger, copies, cutter)

    unread = [entry for entry in sorted(uncut - {*entries}) if not table[entry].is_held_out_whole]
    record = ledger.by_content._replace(uncut=unread, pausing=())
    if held_out:
        is_done = not waiting and len(indexed) == len(entries)
        record = record._replace(
            validation=held_out.validation, checked=held_out.id if is_done else ""
        )
    if waiting and settings.may_repeat:
        sources = Mixture(settings, ledger).source_of[waiting]
        record = record._replace(pausing=np.unique(sources).tolist())
    return replace(ledger, by_content=record), sorted({table.names[entry] for entry in waiting})


def no_index_error(names: Sequence[str] = ()) -> RejectedInputError:
    lacking = f", and there is none of {listed(names)} as this snapshot has it" if names else ""
    return RejectedInputError(
        f"pack=True needs the daemon's index of each shard{lacking}. Take `index = false` out of "
        "[shards] in shardfeed.toml and reload the daemon, and use no run or snapshot= from before."
    )


def _copies_to_leave_out(
    settings: TokenSettings,
    ledger: Ledger,
    entries: list[int],
    held_out: HeldOutDocuments,
    cutter: Cutter,
    host: Host,
) -> Work[dict[int, str]]:
    """Return the hashes of the copies in each of these entries that is new or stale."""
    record, table = ledger.by_content, ledger.table
    hashes, hashes_id = held_out.hashes(host.store_dir), held_out.id
    # A span leaves out all of the ledger's list up to some point, so what is on it stays held out.
    on_list = hashes_in(record.copies)
    if len(earlier := np.sort(on_list[~are_among(on_list, hashes)])):
        hashes, hashes_id = np.union1d(hashes, earlier), digest_of(earlier.tobytes()) + hashes_id
    order, uncut, copies = np.argsort(on_list), set(record.uncut), {}
    in_order = on_list[order]

    def is_left_out(own: Hashes, span: Span) -> bool:
        """Return whether all these hashes are on the part of the list that the span leaves out."""
        if not are_among(own, in_order).all():
            return False
        return bool(order[in_order.searchsorted(own)].max() < span.copies)

    for done, entry in enumerate(entries):
        searched = f"The daemon has searched {done:,} of {len(entries):,} shards for copies."
        cutter.how_far = HowFar(searched, done / len(entries))
        span = table.span_of(entry, settings.seq_len)
        found = yield from cutter.copies(table[entry], span, hashes, hashes_id)
        if entry in uncut or (found and not is_left_out(hashes_in(found), span)):
            copies[entry] = found
    return copies


def _must_wait(
    settings: TokenSettings, ledger: Ledger, stale: list[int], begins_epoch: bool
) -> list[int]:
    """Return those of the stale entries that cannot be cut again yet."""
    if begins_epoch or not stale:
        return []
    has_given = (np.array(ledger.taken) > 0) | (ledger.carried() > 0)
    if settings.may_repeat:
        mixture = Mixture(settings, ledger)
        has_given &= np.append(mixture.counts.left, 0)[mixture.source_of] > 0
    elif ledger.mixture:
        has_given |= np.array(ledger.mixture.in_epoch) > 0
    return [entry for entry in stale if has_given[entry]]


def _cut(
    settings: TokenSettings, ledger: Ledger, copies: dict[int, str], cutter: Cutter
) -> Work[Ledger]:
    """Cut these entries. One that has given rows in its pass gives no more in it."""
    if not copies:
        return ledger
    table, on_list = ledger.table, ledger.by_content.copies
    on_list += as_text(np.setdiff1d(hashes_in("".join(set(copies.values()))), hashes_in(on_list)))
    if (count := len(on_list) // 16) > MAX_COPIED_DOCUMENTS:
        raise RejectedInputError(
            f"{count:,} held-out documents have copies in the shards that this stream reads, and the "
            f"limit is {MAX_COPIED_DOCUMENTS:,}. Narrow val.reserved, or take the shards that repeat "
            "the reserved ones out with shards.exclude."
        )
    spans, taken = dict(table.spans), list(ledger.taken)
    in_epoch = list(ledger.mixture.in_epoch) if ledger.mixture else []
    for done, (entry, own) in enumerate(copies.items()):
        cutter.how_far = how_far(done, len(copies))
        shard = table[entry]
        span = yield from cutter.cut(shard, table.span_of(entry, settings.seq_len), own)
        spans[entry] = span._replace(copies=count) if own else span
        if spans[entry] == Span.of_windows(shard.held_out, shard.tokens, settings.seq_len):
            del spans[entry]
        if taken[entry]:
            taken[entry] = span.rows
            if in_epoch:
                in_epoch[entry] = max(in_epoch[entry], span.rows)
    return replace(
        ledger,
        shards=table.changed(table, spans),
        taken=taken,
        carry=[slot for slot in ledger.carry if slot[0] not in copies],
        mixture=ledger.mixture and ledger.mixture._replace(in_epoch=in_epoch),
        by_content=ledger.by_content._replace(copies=on_list),
    )
