"""Starting and opening a round of a token stream."""

from dataclasses import replace
from functools import partial

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import NotReadyError, ProtocolError
from shardfeed.protocol.pages import PagedLedger
from shardfeed.protocol.streams.interface import (
    Host,
    Location,
    Segment,
    SegmentWanted,
    Shared,
    StreamKind,
)
from shardfeed.protocol.streams.tokens.beginning import begin_round
from shardfeed.protocol.streams.tokens.choosing import (
    check_start,
    choose_snapshot,
    unchecked_validation,
)
from shardfeed.protocol.streams.tokens.corpus import read_corpus
from shardfeed.protocol.streams.tokens.growth import FileGrowth
from shardfeed.protocol.streams.tokens.joining import join
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.matching import may_match
from shardfeed.protocol.streams.tokens.mixture import Mixture, as_mixture, for_another_mix
from shardfeed.protocol.streams.tokens.mixture_plan import plan_round
from shardfeed.protocol.streams.tokens.names import MAX_NAME_LENGTH, is_shard_name, is_visible
from shardfeed.protocol.streams.tokens.objections import (
    names_read,
    objections_to_stream,
    shard_warnings,
)
from shardfeed.protocol.streams.tokens.reader import TokenReader
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import folder_at
from shardfeed.protocol.text import listed

_ENDS, _GOES_ON = "ends", "goes-on"


def start_segment(settings: TokenSettings, wanted: SegmentWanted, host: Host) -> Segment:
    cursor, location = wanted.cursor, {"folder": host.shards_dir}
    before = _checked_ledger(settings, cursor, host)
    if cursor.snapshot is None:
        beginning = host.shared(
            ("begin", cursor.segment_key, wanted.snapshot),
            lambda: begin_round(settings, cursor, before, wanted.snapshot, host),
        )
        opened = cursor._replace(snapshot=wanted.snapshot, ledger=beginning.paged)
        return Segment(opened, location, beginning.warnings)
    if wanted.recover:
        return _recovered(settings, cursor, before, location, host)
    return Segment(cursor, location)


def open_reader(
    settings: TokenSettings, cursor: Cursor, location: Location, shared: Shared
) -> TokenReader:
    ledger = Ledger.read(cursor.ledger, settings.seq_len)
    return TokenReader(settings, folder_at(location["folder"]), ledger, shared)


def review(settings: TokenSettings, cursor: Cursor, host: Host) -> list[str]:
    """Warnings about today's shards and `[val]`, which a round that was pinned earlier does not show."""
    newest, facts = host.newest(), host.facts()

    def find() -> list[str]:
        warnings = []
        if cursor.round == 0:
            warnings += unchecked_validation(read_corpus(host, newest), host)
        if newest != cursor.snapshot:
            ledger = Ledger.read(cursor.ledger, settings.seq_len)
            ledger, changes = join(ledger, read_corpus(host, newest), FileGrowth(settings, host))
            if settings.mix:
                ledger = as_mixture(settings, cursor.epoch, ledger)
            changes = changes.among(partial(names_read, settings), ledger)
            changes.lost = []  # that is told when it takes effect
            warnings += changes.warnings(cursor.epoch)
        return warnings

    objections = objections_to_stream(settings, read_corpus(host, newest), facts)
    return [
        *host.shared(("review", cursor.segment_key, newest), find),
        *(objection.warning for objection in objections),
        *shard_warnings(settings, facts),
    ]


def ledger_after_epoch(settings: TokenSettings, cursor: Cursor) -> PagedLedger | None:
    if not cursor.ledger:
        return None
    if not settings.mix:
        ledger = _between_rounds(settings, cursor)
        return ledger.for_next_epoch(ledger.rows_before(cursor.epoch, settings.seq_len)).paged()
    ledger = as_mixture(settings, cursor.epoch, _between_rounds(settings, cursor))
    return Mixture(settings, ledger).with_passes_given_up().paged()


def cursor_after_change(before: TokenSettings, now: TokenSettings, cursor: Cursor) -> Cursor:
    """No plan depends on the batch size. Another mix ends the round where it stands."""
    if (before.mix, before.exhausted) == (now.mix, now.exhausted) or not cursor.ledger:
        return cursor
    ledger = _between_rounds(before, cursor)
    ledger = replace(ledger, rows=ledger.rows_before(cursor.epoch, now.seq_len))
    round_ = cursor.round + 1 if cursor.snapshot else cursor.round
    if before.mix and round_ == 0 and not (now.mix and now.exhausted == "repeat"):
        ledger = as_mixture(before, cursor.epoch, ledger)
        if now.mix:
            # Rows that were carried out of a finished pass are let go, so that it stays finished.
            carry = [slot for slot in ledger.carry if ledger.taken[slot[0]]]
            ledger = replace(ledger, carry=carry)
        else:  # a plain stream's epoch takes its shards afresh
            return Cursor(
                cursor.epoch, 0, cursor.step, ledger=ledger.for_next_epoch(ledger.rows).paged()
            )
    ledger = for_another_mix(before, now, cursor.epoch, ledger)
    return Cursor(cursor.epoch, round_, cursor.step, ledger=ledger.paged())


def steps_in_rounds(settings: TokenSettings, cursor: Cursor, world_size: int) -> int:
    ledger = Ledger.read(cursor.ledger, settings.seq_len)
    slots = plan_round(settings, cursor.epoch, cursor.round, ledger).slots_to_epochs_end()
    return slots // (settings.batch_size * world_size)


def _between_rounds(settings: TokenSettings, cursor: Cursor) -> Ledger:
    """The ledger, were the cursor's round to end where it stands."""
    ledger = Ledger.read(cursor.ledger, settings.seq_len)
    if cursor.snapshot is None:
        return ledger
    return plan_round(settings, cursor.epoch, cursor.round, ledger).cut_short(cursor.offset)


def _checked_ledger(settings: TokenSettings, cursor: Cursor, host: Host) -> Ledger:
    def read() -> Ledger:
        ledger = Ledger.read(cursor.ledger, settings.seq_len)
        _check_names(ledger, cursor.snapshot, host)
        return ledger

    return host.shared(("ledger", cursor.segment_key), read)


def _check_names(ledger: Ledger, snapshot: str | None, host: Host) -> None:
    """A ledger comes from a client, so it may lead only to files that are shards, or were."""
    names = [shard.name for shard in ledger.shards]
    unusual = {name for name in names if len(name) > MAX_NAME_LENGTH or not is_shard_name(name)}
    if not all(map(is_visible, unusual)):
        raise ProtocolError("The ledger names a file that cannot be a shard.")
    unusual = {name for name in unusual if not may_match(name, host.shards_include)}
    # A round that has yet to start opens only what its snapshot lists.
    if unusual and snapshot is not None:
        places = {place for place, _ in ledger.carry}
        places.update(place for place, is_live in enumerate(ledger.live) if is_live)
        unusual &= {ledger.shards[place].name for place in places}
        if unusual and unusual - {shard.name for shard in read_corpus(host, snapshot)}:
            raise ProtocolError("The ledger names a file that cannot be a shard.")


def _recovered(
    settings: TokenSettings, cursor: Cursor, ledger: Ledger, location: Location, host: Host
) -> Segment:
    """The cursor's round, which ends at once if it has lost a shard that it needs."""
    folder, key = folder_at(host.shards_dir), cursor.segment_key
    plan = host.shared(
        ("plan", key), lambda: plan_round(settings, cursor.epoch, cursor.round, ledger)
    )
    offset = min(cursor.offset, plan.slots)
    lost: list[str] = []

    def propose() -> str:
        wanted = (ledger.shards[place] for place in plan.wanted(offset))
        missing = {shard.name: shard for shard in wanted if not folder.holds(shard)}
        lost.extend(missing)
        if not missing:
            return _GOES_ON
        for shard in read_corpus(host, host.newest()):
            if shard.name in missing and shard.reads_like(missing[shard.name]):
                raise NotReadyError(f"The daemon has yet to notice the change to {listed(lost)}.")
        return _ENDS

    if host.agree({"round_at": [cursor.epoch, cursor.round, offset]}, propose) == _GOES_ON:
        return Segment(cursor, location)
    warning = (
        f"The state's round has lost {listed(lost) or 'a shard'}. That round ends here, "
        "and the stream goes on from the newest snapshot."
    )
    rest = host.shared(("rest", key, offset), lambda: plan.cut_short(offset).paged())
    following = Cursor(cursor.epoch, cursor.round + 1, cursor.step, ledger=rest)
    return Segment(cursor, location, (warning,), skip_to=following)


KIND = StreamKind(
    TokenSettings,
    "corpus",
    start_segment,
    open_reader,
    choose_snapshot=choose_snapshot,
    check_start=check_start,
    review=review,
    can_end_early=True,
    ledger_after_epoch=ledger_after_epoch,
    cursor_after_change=cursor_after_change,
    steps_in_rounds=steps_in_rounds,
)
