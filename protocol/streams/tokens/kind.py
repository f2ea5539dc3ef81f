"""Starting and opening a round of a token stream."""

import functools

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import NotReadyError, ProtocolError
from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.interface import Host, Location, Segment, StreamKind
from shardfeed.protocol.streams.tokens.corpus import unpack_corpus
from shardfeed.protocol.streams.tokens.ledger import Ledger, names_in
from shardfeed.protocol.streams.tokens.names import is_shard_name
from shardfeed.protocol.streams.tokens.plan import RoundPlan
from shardfeed.protocol.streams.tokens.reader import TokenReader, next_round
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard, ShardFolder
from shardfeed.protocol.text import listed

_MAX_NAME_LENGTH = 4096
# Rounds and streams share a folder, and with it what is known of the files that were verified.
_folder_at = functools.lru_cache(maxsize=4)(ShardFolder)


def start_segment(
    settings: TokenSettings, cursor: Cursor, snapshot: str, recover: bool, host: Host
) -> Segment:
    names = names_in(cursor.ledger)
    if not all(len(name) <= _MAX_NAME_LENGTH and is_shard_name(name) for name in names):
        raise ProtocolError("The ledger names a file that cannot be a shard.")
    folder, location = _folder_at(host.shards_dir), {"folder": host.shards_dir}
    if cursor.snapshot is None:
        before = Ledger.from_plain(cursor.ledger, settings.seq_len)
        ledger, warnings = before.join(_corpus(host, snapshot), folder.has_grown)
        opened = cursor._replace(snapshot=snapshot, ledger=ledger.to_plain())
        return Segment(opened, location, tuple(warnings))
    if recover:
        return _recovered(settings, cursor, location, host)
    return Segment(cursor, location)


def open_reader(settings: TokenSettings, cursor: Cursor, location: Location) -> TokenReader:
    ledger = Ledger.from_plain(cursor.ledger, settings.seq_len)
    return TokenReader(settings, _folder_at(location["folder"]), ledger)


def _corpus(host: Host, snapshot: str) -> list[Shard]:
    (stored,) = host.locate(snapshot)
    return unpack_corpus(read_object(host.store_dir, stored.key))


def _recovered(settings: TokenSettings, cursor: Cursor, location: Location, host: Host) -> Segment:
    """The cursor's round, which ends at once if it has lost a shard that it needs."""
    folder, ledger = _folder_at(host.shards_dir), Ledger.from_plain(cursor.ledger, settings.seq_len)
    plan = RoundPlan(settings, cursor.epoch, cursor.round, ledger)
    wanted = (ledger.shards[place] for place in plan.wanted(min(cursor.offset, plan.slots)))
    lost = {shard.name: shard for shard in wanted if not folder.holds(shard)}
    if not lost:
        return Segment(cursor, location)
    for shard in _corpus(host, host.newest()):
        if shard.name in lost and shard.same_content(lost[shard.name]):
            raise NotReadyError(f"The daemon has yet to notice the change to {listed(lost)}.")
    warning = (
        f"The state's round has lost {listed(lost)}. That round ends here, "
        "and the stream goes on from the newest snapshot."
    )
    following = next_round(cursor, cursor.step, plan.cut_short(cursor.offset))
    return Segment(cursor, location, (warning,), skip_to=following)


KIND = StreamKind(TokenSettings, "corpus", start_segment, open_reader, has_shortcut=True)
