"""Starting and opening a round of a token stream."""

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import NotReadyError, ProtocolError
from shardfeed.protocol.streams.interface import (
    Host,
    Location,
    Plain,
    Segment,
    SegmentWanted,
    StreamKind,
)
from shardfeed.protocol.streams.tokens.choosing import choose_snapshot, unchecked_validation
from shardfeed.protocol.streams.tokens.corpus import read_corpus
from shardfeed.protocol.streams.tokens.identity import with_largest_holdouts
from shardfeed.protocol.streams.tokens.joining import join
from shardfeed.protocol.streams.tokens.ledger import HOLDOUTS, RENAMES, Ledger, names_in
from shardfeed.protocol.streams.tokens.matching import may_match
from shardfeed.protocol.streams.tokens.names import MAX_NAME_LENGTH, is_shard_name, is_visible
from shardfeed.protocol.streams.tokens.plan import RoundPlan
from shardfeed.protocol.streams.tokens.reader import TokenReader, next_round
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import folder_at
from shardfeed.protocol.text import listed

_ENDS, _GOES_ON = "ends", "goes-on"


def start_segment(settings: TokenSettings, wanted: SegmentWanted, host: Host) -> Segment:
    cursor, location = wanted.cursor, {"folder": host.shards_dir}
    _check_names(settings, cursor, host)
    if cursor.snapshot is None:
        before = Ledger.from_plain(cursor.ledger, settings.seq_len)
        snapshot = read_corpus(host, wanted.snapshot)
        ledger, changes = join(before, snapshot, folder_at(host.shards_dir).has_grown)
        opened = cursor._replace(snapshot=wanted.snapshot, ledger=ledger.to_plain())
        return Segment(opened, location, tuple(changes.warnings(cursor.epoch)))
    if wanted.recover:
        return _recovered(settings, cursor, location, host)
    return Segment(cursor, location)


def open_reader(settings: TokenSettings, cursor: Cursor, location: Location) -> TokenReader:
    ledger = Ledger.from_plain(cursor.ledger, settings.seq_len)
    return TokenReader(settings, folder_at(location["folder"]), ledger)


def review(settings: TokenSettings, cursor: Cursor, host: Host) -> list[str]:
    """A pinned round does not show what `[val]` asks for now, and the last round has no next."""
    newest, warnings = host.newest(), []
    if cursor.round == 0:
        warnings += unchecked_validation(read_corpus(host, newest), host)
    if newest != cursor.snapshot:
        ledger = Ledger.from_plain(cursor.ledger, settings.seq_len)
        _, changes = join(ledger, read_corpus(host, newest), folder_at(host.shards_dir).has_grown)
        changes.lost = []  # that is told when it takes effect
        warnings += changes.warnings(cursor.epoch)
    return warnings


def ledger_after_epoch(settings: TokenSettings, cursor: Cursor) -> Plain | None:
    if not cursor.ledger:
        return None
    return Ledger.from_plain(cursor.ledger, settings.seq_len).for_next_epoch().to_plain()


def features_used(settings: TokenSettings, cursor: Cursor, opened: Cursor) -> list[str]:
    """A daemon that ignores `earlier` does no harm, unless that lets a hold-out shrink."""
    if cursor.snapshot or not cursor.ledger:
        return cursor.features
    before, after = (Ledger.from_plain(one.ledger, settings.seq_len) for one in (cursor, opened))
    arrivals = list(after.shards[len(before.shards) :])
    shrinks = with_largest_holdouts(arrivals, before.earlier) != with_largest_holdouts(arrivals)
    return [*cursor.features, HOLDOUTS] if shrinks else cursor.features


def _check_names(settings: TokenSettings, cursor: Cursor, host: Host) -> None:
    """A ledger comes from a client, so it may lead only to files that are shards, or were."""
    names = names_in(cursor.ledger)
    unusual = {name for name in names if len(name) > MAX_NAME_LENGTH or not is_shard_name(name)}
    if not all(map(is_visible, unusual)):
        raise ProtocolError("The ledger names a file that cannot be a shard.")
    unusual = {name for name in unusual if not may_match(name, host.shards_include)}
    # A round that has yet to start opens only what its snapshot lists.
    if unusual and cursor.snapshot is not None:
        ledger = Ledger.from_plain(cursor.ledger, settings.seq_len)
        places = {place for place, _ in ledger.carry}
        places.update(place for place, is_live in enumerate(ledger.live) if is_live)
        unusual &= {ledger.shards[place].name for place in places}
        if unusual and unusual - {shard.name for shard in read_corpus(host, cursor.snapshot)}:
            raise ProtocolError("The ledger names a file that cannot be a shard.")


def _recovered(settings: TokenSettings, cursor: Cursor, location: Location, host: Host) -> Segment:
    """The cursor's round, which ends at once if it has lost a shard that it needs."""
    folder, ledger = folder_at(host.shards_dir), Ledger.from_plain(cursor.ledger, settings.seq_len)
    plan = RoundPlan(settings, cursor.epoch, cursor.round, ledger)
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
    following = next_round(cursor, cursor.step, plan.cut_short(offset))
    return Segment(cursor, location, (warning,), skip_to=following)


KIND = StreamKind(
    TokenSettings,
    "corpus",
    start_segment,
    open_reader,
    has_shortcut=True,
    features=frozenset({RENAMES, HOLDOUTS}),
    choose_snapshot=choose_snapshot,
    review=review,
    can_end_early=True,
    ledger_after_epoch=ledger_after_epoch,
    features_used=features_used,
)
