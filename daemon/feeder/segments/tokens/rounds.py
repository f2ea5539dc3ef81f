"""Starting a round, or resuming within one."""

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

from shardfeed.daemon.corpus.objections import (
    names_by_position,
    objections_to_stream,
    shard_warnings,
)
from shardfeed.daemon.corpus.snapshot import CorpusFacts
from shardfeed.daemon.feeder.segments.interface import Segment, Segments, SnapshotWanted
from shardfeed.daemon.feeder.segments.tokens.choice import SnapshotChooser
from shardfeed.daemon.feeder.segments.tokens.cutter import Cutter, entries_that_lack_files
from shardfeed.daemon.feeder.segments.tokens.files import (
    FileGrowth,
    edited_among,
    read_corpus,
    require_only_shards,
)
from shardfeed.daemon.feeder.segments.tokens.join import join
from shardfeed.daemon.feeder.segments.tokens.new_stream import check_given_snapshot
from shardfeed.daemon.feeder.segments.tokens.round_ledger import ledger_for_round
from shardfeed.daemon.feeder.segments.tokens.validation_pin import validation_warnings
from shardfeed.daemon.store.pins import Pin
from shardfeed.protocol.errors import NotReadyError, UsageError
from shardfeed.protocol.objects import versions_in
from shardfeed.protocol.records import MAX_ITEMS
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.interface import Location
from shardfeed.protocol.streams.paged_ledger import MAX_LEDGER_BYTES, PagedLedger
from shardfeed.protocol.streams.tokens.ledger import Ledger, read_ledger
from shardfeed.protocol.streams.tokens.plan import RoundPlan, plan_round
from shardfeed.protocol.streams.tokens.reader import location_of
from shardfeed.protocol.streams.tokens.settings import TokenSettings, shards_read
from shardfeed.protocol.streams.tokens.shard import Shard, folder_at, shard_lost
from shardfeed.protocol.text import listed

_MOST_JOINED_BYTES = MAX_LEDGER_BYTES - (16 << 20)  # the counts and the carry grow in the round
_ENDS, _GOES_ON = "ends", "goes-on"


class _Start(NamedTuple):
    ledger: Ledger
    """Holding this also keeps its `ShardTable` available to the round's readers."""
    paged: PagedLedger
    warnings: tuple[str, ...]


class TokenSegments(Segments[TokenSettings]):
    """Chooses and starts the rounds of one token stream."""

    def choose_snapshot(self, wanted: SnapshotWanted) -> Pin:
        return Pin(SnapshotChooser(self.settings, self.host, wanted).choose())

    def check_first_snapshot(self, snapshot: str, *, is_pinned: bool) -> None:
        self.host.follow_config()
        check_given_snapshot(self.settings, self.host, snapshot, is_pinned=is_pinned)

    def start(self, cursor: Cursor, snapshot: str, *, may_end_early: bool = False) -> Segment:
        host, key = self.host, cursor.segment_key
        location = location_of(host.shards_dir, host.store_dir)
        warnings: tuple[str, ...] = ()
        ledger = host.cached(("ledger", key), lambda: self._checked_ledger(cursor))
        if cursor.snapshot is None:
            begin = partial(self._begin, cursor, ledger, snapshot)
            ledger, paged, warnings = host.cached(("begin", key, snapshot), begin)
            cursor, may_end_early = cursor._replace(snapshot=snapshot, ledger=paged), False
        edited = host.cached(
            ("edited", cursor.segment_key, repr(location)),
            lambda: edited_among(self.settings, compress(ledger.shards, ledger.live), host),
        )
        if may_end_early and (
            ended := self._ended_if_shard_is_lost(cursor, ledger, edited, location)
        ):
            return ended
        for shard in edited.intersection(self._still_read(cursor, ledger)) if edited else ():
            raise shard_lost(shard, "has changed")
        if lacking := entries_that_lack_files(ledger, host.store_dir):
            make = partial(Cutter(self.settings, host).make_again, ledger, lacking)
            host.resumable(("files", cursor.segment_key), make)
        return Segment(cursor, location, warnings)

    def warnings_about_newest_data(self, cursor: Cursor) -> list[str]:
        """Warn if the newest corpus holds out more, and of any objection to it."""
        settings, host = self.settings, self.host
        newest, facts = host.newest(), host.facts()
        corpus = read_corpus(host, newest).shards

        def compare() -> list[str]:
            warnings = validation_warnings(cursor, corpus, host) if cursor.round == 0 else []
            if newest not in versions_in(cursor.snapshot or ""):
                ledger = read_ledger(settings, cursor)
                ledger, changes = join(settings, ledger, corpus, FileGrowth(settings, host))
                changes = changes.of_concern(settings, ledger)
                changes.lost = []  # a loss is reported by the round in which it takes effect
                warnings += changes.warnings()
            return warnings

        return [
            *host.cached(("compare", cursor.segment_key, newest), compare),
            *(objection.warning for objection in objections_to_stream(settings, corpus, facts)),
            *shard_warnings(settings, facts),
        ]

    def steps_to_epochs_end(self, cursor: Cursor, world_size: int) -> int:
        ledger = read_ledger(self.settings, cursor)
        slots = plan_round(self.settings, cursor.epoch, cursor.round, ledger).slots_to_epochs_end()
        return self.settings.steps_in(slots, self.settings.batch_size * world_size)

    def _checked_ledger(self, cursor: Cursor) -> Ledger:
        ledger = read_ledger(self.settings, cursor)
        require_only_shards(ledger, cursor.snapshot, self.host)
        return ledger

    def _begin(self, cursor: Cursor, before: Ledger, snapshot: str) -> _Start:
        work = partial(ledger_for_round, self.settings, cursor, before, snapshot, self.host)
        ledger, warnings = self.host.resumable(("join", cursor.segment_key, snapshot), work)
        if self.settings.has_positions and ledger.separator is None:
            ledger = replace(ledger, separator=self._choose_separator(ledger, self.host.facts()))
        paged = ledger.paged()
        shards = len(ledger.shards) + len(ledger.earlier)
        if paged.nbytes > _MOST_JOINED_BYTES or shards > MAX_ITEMS:
            raise UsageError(
                "So many shards have come and gone that this stream's record of them passes the limit "
                f"of {_MOST_JOINED_BYTES >> 20} MiB or {MAX_ITEMS:,} shards. Open a new stream, and "
                "call skip_to_epoch with the next epoch in place of loading the state."
            )
        return _Start(ledger, paged, warnings)

    def _choose_separator(self, ledger: Ledger, facts: CorpusFacts) -> Separator:
        """Return the configured separator, at the end of a document where most shards have it.

        The first rank decides, because a reload may come between two ranks' first batches.
        """
        after, before = names_by_position(shards_read(self.settings, ledger.shards), facts)
        proposed = f"{facts.separator.token}:{len(before) > len(after):d}"
        token, is_before = self.host.decide_once({"separator": True}, lambda: proposed).split(":")
        return Separator(int(token), is_before == "1")

    def _plan(self, cursor: Cursor, ledger: Ledger) -> RoundPlan:
        plan = partial(plan_round, self.settings, cursor.epoch, cursor.round, ledger)
        return self.host.cached(("plan", cursor.segment_key), plan)

    def _still_read(self, cursor: Cursor, ledger: Ledger) -> list[Shard]:
        plan = self._plan(cursor, ledger)
        return [ledger.shards[at] for at in plan.shards_still_read(min(cursor.offset, plan.slots))]

    def _ended_if_shard_is_lost(
        self, cursor: Cursor, ledger: Ledger, edited: set[Shard], location: Location
    ) -> Segment | None:
        """Return the cursor's round as one that ends at once, if it still needs a shard that is gone."""
        host, key, plan = self.host, cursor.segment_key, self._plan(cursor, ledger)
        folder, offset = folder_at(host.shards_dir), min(cursor.offset, plan.slots)
        lost: list[str] = []

        def propose() -> str:
            needed = self._still_read(cursor, ledger)
            missing = {one.name: one for one in needed if one in edited or not folder.holds(one)}
            lost.extend(missing)
            if not missing:
                return _GOES_ON
            for shard in read_corpus(host, host.newest()).shards:
                if shard.name in missing and shard.reads_like(missing[shard.name]):
                    raise NotReadyError(
                        f"The daemon has yet to notice the change to {listed(lost)}."
                    )
            return _ENDS

        if (
            host.decide_once({"round_at": [cursor.epoch, cursor.round, offset]}, propose)
            == _GOES_ON
        ):
            return None
        warning = (
            f"The state's round has lost {listed(lost) or 'a shard'}. That round ends here, "
            "and the stream goes on from the newest snapshot."
        )
        rest = host.cached(("rest", key, offset), lambda: plan.cut_short(offset).paged())
        following = Cursor(cursor.epoch, cursor.round + 1, cursor.step, ledger=rest)
        return Segment(cursor, location, (warning,), skip_to=following)
