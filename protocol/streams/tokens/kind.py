"""The kind `tokens`, and how a client converts its cursor when it skips an epoch or changes the mix."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.interface import Cache, Location, StreamKind
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.tokens.ledger import Ledger, MixtureRecord, read_ledger
from shardfeed.protocol.streams.tokens.mixture import Mixture
from shardfeed.protocol.streams.tokens.plan import plan_round
from shardfeed.protocol.streams.tokens.reader import TokenReader
from shardfeed.protocol.streams.tokens.settings import TokenSettings


def open_reader(
    settings: TokenSettings, cursor: Cursor, location: Location, cache: Cache
) -> TokenReader:
    return TokenReader(settings, location, read_ledger(settings, cursor), cache)


def ledger_after_epoch(settings: TokenSettings, cursor: Cursor) -> PagedLedger | None:
    if not cursor.ledger:
        return None
    ledger = _ledger_if_round_ends(settings, cursor)
    if settings.mix:
        return Mixture(settings, ledger).with_passes_given_up().paged()
    return ledger.for_next_epoch().paged()


def cursor_after_change(before: TokenSettings, now: TokenSettings, cursor: Cursor) -> Cursor:
    """End the current round if the mix has changed. No plan depends on the batch size."""
    if (before.mix, before.exhausted) == (now.mix, now.exhausted) or not cursor.ledger:
        return cursor
    ledger = _ledger_if_round_ends(before, cursor)
    round_ = cursor.round + 1 if cursor.snapshot else cursor.round
    is_between_epochs = round_ == 0
    if not before.mix:
        # The carry goes back to its shards. `read_ledger` then starts the mixture's record.
        ledger = replace(ledger, taken=ledger.served().tolist(), carry=())
    elif now.mix:
        if is_between_epochs and now.exhausted != "repeat":
            # Rows that were carried out of a finished pass are let go, so that it stays finished.
            ledger = replace(ledger, carry=[slot for slot in ledger.carry if ledger.taken[slot[0]]])
        ledger = _for_another_mix(before, now, ledger)
    elif is_between_epochs:
        ledger = ledger.for_next_epoch()
    else:
        ledger = _for_no_mix(before, ledger)
    # The stream may read other sources now, so the next round's start checks all the entries again.
    ledger = replace(ledger, by_content=ledger.by_content._replace(checked="", pausing=()))
    return Cursor(cursor.epoch, round_, cursor.step, ledger=ledger.paged())


def _ledger_if_round_ends(settings: TokenSettings, cursor: Cursor) -> Ledger:
    ledger = read_ledger(settings, cursor)
    if cursor.snapshot is None:
        return ledger
    return plan_round(settings, cursor.epoch, cursor.round, ledger).cut_short(cursor.offset)


def _for_another_mix(before: TokenSettings, now: TokenSettings, ledger: Ledger) -> Ledger:
    """Each shard keeps its counts, and so does each source whose key is in both mixes."""
    ledger = Mixture(before, ledger).without_carry()
    if (may_repeat := now.exhausted == "repeat") != (before.exhausted == "repeat"):
        ledger = Mixture(before, ledger).for_other_rule(may_repeat=may_repeat)
    old = ledger.mixture
    assert old is not None

    def by_key(values: Sequence[int]) -> list[int]:
        known = dict(zip(before.sources, values, strict=True))
        return [known.get(key, 0) for key in now.sources]

    record = MixtureRecord.empty(len(now.sources))._replace(
        given=old.given,
        in_epoch=old.in_epoch,
        retired=by_key(old.retired),
        repeats=by_key(old.repeats),
    )
    return replace(ledger, mixture=record)


def _for_no_mix(before: TokenSettings, ledger: Ledger) -> Ledger:
    """The rest of the epoch repeats nothing. Rows that `taken` does not count go to the history."""
    ledger = Mixture(before, ledger).without_carry()
    ledger = Mixture(before, ledger).for_other_rule(may_repeat=False)
    uncounted = (ledger.served() - np.array(ledger.taken, np.int64)).tolist()
    return replace(ledger, mixture=None, history=ledger.history.plus(ledger.table.names, uncounted))


KIND = StreamKind(
    TokenSettings,
    "corpus",
    open_reader,
    also_reads=("val",),
    ledger_after_epoch=ledger_after_epoch,
    cursor_after_change=cursor_after_change,
    can_end_early=True,
    may_refuse_snapshot=True,
)
